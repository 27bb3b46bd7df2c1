"""Runs functions with too little memory, on Linux, and prints each call that does not end in order.

A call gets a growing allowance of address space until it succeeds, so that each of its large allocations
is, in turn, the first to fail. Each runs in a child, as a failed allocation in Rust ends the process.
"""

import json
import os
import resource
import signal
import sys
import traceback

import numpy as np
from functions import FUNCTIONS, NEED_A_COLUMN

from .constant import constant_variants

SIZE = 1 << 19
# Bytes an element. Large allocations are whole multiples of SIZE, so the half is left for small ones.
ALLOWANCES = [step + 0.5 for step in (1, 4, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256, 1024)]
# What glibc frees must leave the address space.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536", "PPO_CORE_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}


def allow(size):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + int(size), resource.getrlimit(resource.RLIMIT_AS)[1]))


def starve(run, call):
    """Whether it succeeded in the end."""
    for allowance in ALLOWANCES:
        allow(allowance * SIZE)
        try:
            run(**call)
            return True
        except MemoryError:
            pass
    return False


def in_child(run, call, must_succeed):
    """What went wrong, if anything."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.dup2(write, 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_VIRTUAL, 20 if must_succeed else 0.5)  # ends a loop over empty rows
        try:
            if not starve(run, call) and must_succeed:
                os.write(2, b"no allowance was enough")
        except ValueError as error:
            if must_succeed:
                os.write(2, str(error).encode())
        except BaseException:
            os.write(2, traceback.format_exc(0).encode())
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as errors:
        message = errors.read().partition("\n")[0]
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"{signal.Signals(-code).name} {message}" if code else message


def faults(name):
    shapes = [(SIZE // 2, 2), (1, SIZE), (0, 1 << 40), *([] if name in NEED_A_COLUMN else [(1 << 40, 0)])]
    if name == "batch_compute_gae":  # a row is a Python object, so many are as large as they look
        shapes = [(2, SIZE // 2), (1, 1 << 40)]
    for shape in shapes:
        for label, call in constant_variants(name, shape):
            fits = shape[0] * shape[1] == SIZE
            if fits and "groups" in call:
                call["groups"] = np.arange(len(call["groups"])) // shape[1]
            if fits and "rollouts" in call:
                call["rollouts"] = np.arange(SIZE)
            if fault := in_child(FUNCTIONS[name].run, call, must_succeed=fits):
                yield f"{label} {shape}: {fault}"


if __name__ == "__main__":
    for name in sys.argv[1:] or FUNCTIONS:
        print(json.dumps([name, list(faults(name))]), flush=True)
