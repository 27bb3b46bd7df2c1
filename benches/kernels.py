"""Time ppo_core's kernels beside other libraries', and check that their numbers agree.

Every time is a median, taken through the Python API with validation on and outputs allocated.
A disagreement fails the run. A target that falls short is reported and does not.
"""

import os

# Some machines set these to hold OpenBLAS to an older processor. It reads them as NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import importlib.metadata
import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import ppo_core
import torch

from benches import advantage_rows, loss_rows, reward_rows, timing, verl_rows  # noqa: F401 (they register)
from benches.row import ROWS, Array, Peer, Row

PACKAGES = ("numpy", "numba", "torch", "torchrl", "stable-baselines3", "verl", "rlox", "stateset-rl-core")
TOLERANCE = 1e-3  # of a result's largest magnitude: torch's float32 sums over a vocabulary lose 1e-4
COLUMNS = "  {:<16}{:<9}{:>9}{:>9}  {:<13}{:>10}  {}"


class Outcome(NamedTuple):
    """What went against us in one row."""

    short: list[str]  # targets
    faster: list[str]  # shipped peers
    disagree: list[str]  # peers


def run(row: Row, rounds: int) -> Outcome:
    """Check, time and print one row."""
    contest = row.build(np.random.default_rng(0))
    peers, ours = contest.peers, as_arrays(contest.read(contest.call()))
    differences = [difference(ours, as_arrays(peer.read(peer.call()))) for peer in peers]
    stream = timing.stream(sum(x.nbytes for x in (*contest.inputs, *ours) if x is not None))
    our_time, *times, stream_time = timing.medians([contest.call, *(p.call for p in peers), stream], rounds)
    targets = {rival(key, peers, times): wanted for key, wanted in row.targets.items()}

    outcome = Outcome([], [], [])
    print(f"\n{row.title}")
    print_line("ppo_core", "", duration(our_time))
    for index, (peer, seconds, error) in enumerate(zip(peers, times, differences, strict=True)):
        ratio, verdict, label = seconds / our_time, "", f"{row.title}: {peer.name}"
        if (wanted := targets.get(index)) is not None:
            verdict = f"{wanted:g}x {'met' if ratio >= wanted else 'SHORT'}"
            if ratio < wanted:
                outcome.short.append(f"{label}, {ratio:.2f}x of {wanted:g}x")
        if peer.kind == "shipped" and ratio < 1:
            outcome.faster.append(f"{label}, {ratio:.2f}x")
        if not error <= TOLERANCE:
            outcome.disagree.append(f"{label}, by {error:.1e}")
        print_line(
            peer.name, peer.kind, duration(seconds), f"{ratio:.2f}x", verdict, f"{error:.0e}", peer.note
        )
    print_line("np.copyto", "stream", duration(stream_time), f"{stream_time / our_time:.2f}x")
    return outcome


def rival(key: str, peers: list[Peer], times: list[float]) -> int:
    """The index of the peer that a target is about: the fastest with that name or of that kind."""
    return min((i for i, peer in enumerate(peers) if key in (peer.name, peer.kind)), key=times.__getitem__)


def as_arrays(result: Any) -> list[Array | None]:
    parts = result if isinstance(result, tuple | list) else [result]
    return [None if part is None else np.asarray(part) for part in parts]


def difference(ours: list[Any], theirs: list[Any]) -> float:
    """The largest difference in what both computed, as a share of our result's largest magnitude."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=False) if b is not None]
    if any(a.shape != b.shape for a, b in pairs):
        return np.inf
    return float(np.max([np.abs(a - b).max() / np.abs(a).max() for a, b in pairs]))


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def print_line(*cells: str) -> None:
    print(COLUMNS.format(*cells, *[""] * 7).rstrip(), flush=True)


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def print_setting(rounds: int) -> None:
    info = ppo_core.info()
    print(f"Hardware: {processor()}, {os.cpu_count()} logical cores, {info['simd']}, {platform.system()}")
    threads = info["threads"], torch.get_num_threads(), numba.get_num_threads()
    print("Threads: ppo_core {}, torch {}, Numba {}".format(*threads))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    print(f"Versions: ppo_core {info['version']}, Python {platform.python_version()}, {versions}")
    print(f"Medians of {rounds} interleaved rounds ({timing.MIN_ROUNDS} or more in slow rows).")
    print("Arrays are float32 unless marked. Ratio: their time over ours.")
    print("Difference: from our result, as a share of its largest magnitude.\n")
    print_line("", "", "time", "ratio", "target", "difference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows whose title contains one of these")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each function gets (default 15)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = [row for row in ROWS if not args.words or any(word in row.title for word in args.words)]
    if not rows:
        parser.error("no row matches. The rows are:\n  " + "\n  ".join(row.title for row in ROWS))

    timing.settle_allocator()
    print_setting(args.rounds)
    outcomes = [run(row, args.rounds) for row in rows]

    short, faster, disagree = (
        [item for part in parts for item in part] for parts in zip(*outcomes, strict=True)
    )
    targets = sum(len(row.targets) for row in rows)
    print(f"\n{targets - len(short)} of {targets} targets met.")
    for heading, items in ("Short:", short), ("Shipped peers that were faster:", faster):
        if items:
            print(heading, *items, sep="\n  ")
    if disagree:
        sys.exit("\n  ".join(["Results disagree:", *disagree]))
    print("Every peer's numbers agree with ours.")


if __name__ == "__main__":
    main()
