"""Groups without ids: so many rows in a row, as TRL writes them.

These functions need labels in which each row is a run.
"""

from collections import Counter

import numpy as np

from ._groups import by_step
from ._labels import Indices
from ._layout import Layout
from ._notes import Notes, count, listed
from ._read import Rows


def number_runs(rows: Rows, layout: Layout, size: int, notes: Notes) -> None:
    """Give each `size` rows of a step an id."""
    ids = rows.labels.values["id"] = np.zeros(len(rows), np.uint64)
    steps = list(by_step(rows.labels.values["step"]))
    for step in steps if len(rows) else ():
        ids[step] = np.arange(len(step)) // size
        if left := len(step) % size:
            where = f"step {rows.labels.values['step'][step[0]]:.15g} has" if layout.step else "there are"
            text = (
                f"{where} {count(len(step), 'row')}, "
                f"so the group at {rows.place(step[-left])} has only {left}"
            )
            if not rows.locate(step[-1])[0].is_cut:
                raise ValueError(f"--group-size is {size}, but {text}")
            notes.warn(f"The last group is unfinished: {text}.")
    if layout.writer == "trl":
        prompts = rows.labels.values["prompt"]
        for step in steps if len(rows) else ():
            if (differs := prompts[step] != prompts[step[np.arange(len(step)) // size * size]]).any():
                notes.warn(
                    f"With --group-size {size}, a group has several prompts: "
                    f"see {rows.place(step[differs.argmax()])}."
                )
                break


def trl_group_size(rows: Rows, layout: Layout) -> int:
    """`num_generations`, as most steps show it."""
    sizes = [_sizes_that_fit(rows, layout, step) for step in by_step(rows.labels.values["step"])]
    votes = Counter(size for fitting in sizes for size in fitting)
    # A step whose advantages are all 0 fits several sizes, and so gives way to the others.
    size = max(votes, key=lambda size: (votes[size], _is_first(size, sizes)), default=1)
    if size == 1:
        raise ValueError(
            f"{rows.sources[0].file} has TRL's columns, but no runs of equal prompts, so its groups are "
            "unknown. If the rows were sorted or filtered, give --group. Otherwise, give --group-size"
        )
    return size


def _is_first(size: int, sizes: list[list[int]]) -> int:
    return sum(fitting[:1] == [size] for fitting in sizes)


def number_trl_runs(rows: Rows, layout: Layout, usual: int, notes: Notes) -> None:
    """An evaluation overwrites its step's file, and may have another number of generations."""
    ids = rows.labels.values["id"] = np.zeros(len(rows), np.uint64)
    odd = []
    for step in by_step(rows.labels.values["step"]) if len(rows) else ():
        fitting = _sizes_that_fit(rows, layout, step)
        if usual in fitting or rows.locate(step[-1])[0].is_cut:
            size = usual
        else:
            size = fitting[0] if fitting else _common_run(rows, step)
            if size == 1 and layout.logged and np.nan_to_num(rows.numbers[layout.logged].at(step)).any():
                raise ValueError(
                    f"{rows.place(step[0])}: this step's prompts do not come in runs of {usual}, as "
                    "those of the other steps do. If rows were sorted or removed, give --group"
                )
            if size != usual:
                odd.append(f"{size} in step {rows.labels.values['step'][step[0]]:.15g}")
        ids[step] = np.arange(len(step)) // size
    if odd:
        notes.warn(
            f"Groups usually have {usual} rows, but they have {listed(odd, 5)}. This happens when TRL "
            "writes an evaluation over its step's file."
        )


def _common_run(rows: Rows, step: Indices) -> int:
    prompts = rows.labels.values["prompt"][step]
    ends = np.flatnonzero(prompts[1:] != prompts[:-1]) + 1
    is_cut = len(ends) and rows.locate(step[-1])[0].is_cut
    return int(np.gcd.reduce(ends if is_cut else np.append(ends, len(step))))


def _sizes_that_fit(rows: Rows, layout: Layout, step: Indices) -> list[int]:
    """The likeliest first. A prompt may fill several groups, but each one's advantages add up to 0."""
    run = _common_run(rows, step)
    small = [size for size in range(1, int(run**0.5) + 1) if run % size == 0]
    divisors = sorted({*small, *(run // size for size in small)} - {1})
    logged = rows.numbers[layout.logged].at(step) if layout.logged else np.zeros(1)
    logged = np.where(np.isfinite(logged), logged, 0)
    if not logged.any():
        return divisors[::-1]
    whole = logged[: len(logged) // run * run]
    noise = 2e-3 * np.abs(logged).max()
    fitting = [size for size in divisors if np.abs(whole.reshape(-1, size).mean(1)).max() <= noise]
    return fitting or divisors[-1:]
