"""Another thread writes to each input in turn while calls run. A crash or a panic ends this process."""

import collections
import itertools
import sys
import threading
from contextlib import contextmanager

import numpy as np
import ppo_core
import samples
from functions import FUNCTIONS, variants

SHAPE = (96, 70)  # enough for a call to let go of the GIL
WILD = {"f": [np.nan, np.inf, 3e38], "i": [-1, 2**62, -(2**63)], "b": [0, 1, 255]}


@contextmanager
def scribbling(rng, x):
    """`x` keeps changing between itself, a shuffle of itself, and itself with a wild element."""
    wild, x = WILD[x.dtype.kind], x.view(np.uint8) if x.dtype == bool else x
    own, states, stop = x.copy(), [], threading.Event()
    for value in wild:
        spoiled = own.copy()
        spoiled.flat[rng.integers(x.size, size=3)] = value
        states += [spoiled, own, rng.permutation(own), own]

    def write():
        for state in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(states)):
            x[...] = state

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()
        x[...] = own


def race(calls_each, shape=SHAPE):
    """Returns how many calls gave a result, and how many were refused."""
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    sys.setswitchinterval(1e-5)
    for name, function in FUNCTIONS.items():
        for _, call in variants(name, rng, shape):
            for x in samples.arrays(call).values():
                with scribbling(rng, x), np.errstate(all="ignore"):
                    for _ in range(calls_each):
                        try:
                            function.run(**call)
                            outcomes["results"] += 1
                        except ValueError:
                            outcomes["refusals"] += 1
    return outcomes["results"], outcomes["refusals"]


def main():
    small = race(40)
    ppo_core.set_num_threads(3)
    results, refusals = np.add(small, race(1, (1030, 256)))
    return (
        f"{results + refusals:,} calls during writes: {results:,} results, {refusals:,} ValueErrors, no crash"
    )
