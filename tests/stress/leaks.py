"""A million small calls, refused ones among them, and the memory and references that they leave."""

import gc
import itertools
import resource
import sys
from contextlib import suppress

import numpy as np
import samples
from functions import FUNCTIONS, variants

CALLS = 1_000_000
# Each function has about 20,000 of the calls, so this is less than a leak of the smallest block in one.
ALLOWED_GROWTH = 256 * 1024


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def main():
    rng, calls = np.random.default_rng(0), []
    for name, function in FUNCTIONS.items():
        first = next(variants(name, rng, (6, 4)))[1]
        spoiled = samples.each_array(lambda x: np.full(x.shape, np.inf), first)
        forms = [first, samples.each_array(np.ndarray.tolist, first), spoiled]
        calls += [(function.run, call) for call in forms + [one for _, one in variants(name, rng, (6, 4))]]

    def run(count):
        for function, call in itertools.islice(itertools.cycle(calls), count):
            with suppress(ValueError, TypeError):
                function(**call)
        gc.collect()  # a traceback may hold arguments in a cycle
        return resident(), [sys.getrefcount(x) for _, call in calls for x in samples.arrays(call).values()]

    (before, references), (after, later) = run(CALLS // 20), run(CALLS)
    report = f"{CALLS:,} calls of {len(FUNCTIONS)} functions: resident memory {before // 1024:,} KiB before, "
    report += f"{after // 1024:,} KiB after"
    assert after - before <= ALLOWED_GROWTH, report
    assert references == later, "an input's count of references changed"
    return report
