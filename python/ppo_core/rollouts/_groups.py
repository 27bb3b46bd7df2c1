"""From rows to responses in groups, and from their scores to advantages."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._results import GroupStats
from ._labels import Arrays, Indices, Labels, scrambled
from ._query import Flag


@dataclass
class Responses:
    """Most rows are a response. verl may split one over several rows, and adds rows that are none."""

    scattered: Indices | None
    """The group of each response, unless each group's responses are consecutive."""
    sizes: Indices
    """Of each group."""
    steps: NDArray[np.float64]
    """Of each group."""
    last_rows: Indices | slice
    """The row that carries each response's reward."""
    first_rows: Indices | slice
    of_row: Indices | None
    """The response that each row belongs to, or -1. None if each row is a response."""

    def __len__(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def group(self) -> Indices:
        """The group of each response. Groups are numbered as they first appear."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes) if self.scattered is None else self.scattered

    @cached_property
    def members(self) -> Indices | slice:
        """The responses, ordered by group."""
        return slice(None) if self.scattered is None else np.argsort(self.scattered, kind="stable")

    @cached_property
    def starts(self) -> Indices:
        """Where each group starts among the members."""
        return np.cumsum(self.sizes) - self.sizes

    def first_of(self, groups: Indices | slice) -> Indices:
        return self._at(self.starts[groups])

    def of_groups(self, groups: Indices) -> Indices:
        """The responses of these groups, group after group."""
        sizes = self.sizes[groups]
        shifts = self.starts[groups] - (np.cumsum(sizes) - sizes)
        return self._at(np.arange(sizes.sum()) + np.repeat(shifts, sizes))

    def _at(self, positions: Indices) -> Indices:
        return positions if isinstance(self.members, slice) else self.members[positions]

    def groups_of(self, responses: Indices) -> Indices:
        if self.scattered is None:
            return np.searchsorted(self.starts, responses, side="right") - 1
        return self.scattered[responses]

    def grouping(self) -> dict[str, Any]:
        """The kernels' arguments for these groups."""
        if self.scattered is None and not np.ptp(self.sizes):
            return {"group_size": int(self.sizes[0])}
        return _grouping(self.group)

    def on_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each response's value on all of its rows, and 0 on padding."""
        if self.of_row is None:
            return values
        return np.append(values, np.zeros(1, values.dtype))[self.of_row]

    def summed(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum over each response's rows."""
        if self.of_row is None:
            return values
        sums = np.zeros(len(self) + 1, values.dtype)
        np.add.at(sums, self.of_row, values)
        return sums[:-1]

    def row(self, response: int) -> int:
        return response if isinstance(self.last_rows, slice) else int(self.last_rows[response])

    def usual_size(self) -> int:
        """That of the groups which hold most responses."""
        groups = np.bincount(self.sizes)
        return int(np.argmax(groups * np.arange(len(groups))))


def stats_by(keys: NDArray[np.uint64], values: NDArray[Any]) -> GroupStats:
    """`group_stats`, without its warning about ids that all differ."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return _native.group_stats(values.astype(np.float64, copy=False), keys.view(np.int64), nan="skip")


def _grouping(group: Indices) -> dict[str, Any]:
    """The kernels' arguments for these groups, which must be numbered without gaps."""
    return {"group_size": 1} if np.ptp(group) + 1 == len(group) else {"groups": group}


def count_padding(columns: Arrays) -> int:
    return int(np.count_nonzero(columns["flags"] & Flag.PADDING.value)) if columns["flags"].any() else 0


def find_responses(labels: Labels, columns: Arrays, place: Callable[[int], str]) -> Responses:
    """`place` names a row's file and line."""
    # Only the first row of each run of equal keys needs to be looked up, and only if a key comes back.
    changes = starts_of_runs(run_keys := labels.keys())
    runs = slice(None) if len(changes) == len(run_keys) else changes
    starts, keys, steps = labels.starts[runs], run_keys[runs], labels.values["step"][runs]
    is_adjacent, total = _all_differ(keys), labels.rows
    last_rows: Indices | slice = slice(None)
    first_rows, of_row = last_rows, None
    if "session" in columns and not (is_adjacent and _are_whole_rollouts(columns, starts)):
        first_rows, last_rows, of_row = _join_pieces(columns, keys := labels.on_rows(run_keys), place)
        starts, total = starts_of_runs(keys[last_rows]), len(last_rows)
        keys, steps = keys[last_rows[starts]], labels.at("step", last_rows[starts])
    lengths = np.diff(starts, append=total)
    if is_adjacent or not len(starts):
        return Responses(None, lengths, steps, last_rows, first_rows, of_row)
    stats = stats_by(keys, steps)
    group, sizes = np.repeat(stats.index, lengths), np.bincount(stats.index, lengths).astype(np.int64)
    return Responses(group, sizes, stats.max.astype(np.float64), last_rows, first_rows, of_row)


def starts_of_runs(values: NDArray[Any]) -> Indices:
    """Where each run of equal values starts."""
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return np.flatnonzero(is_first)


def _all_differ(keys: NDArray[np.uint64]) -> bool:
    ordered = np.sort(keys)
    return bool((ordered[1:] != ordered[:-1]).all())


def _are_whole_rollouts(columns: Arrays, group_starts: Indices) -> bool:
    """Whether no row is padding and each group's sessions rise, so that no rollout has two rows."""
    rises = np.append(False, columns["session"][1:] > columns["session"][:-1])
    rises[group_starts] = True
    return bool(rises.all() and not count_padding(columns))


def _join_pieces(
    columns: Arrays, keys: NDArray[np.uint64], place: Callable[[int], str]
) -> tuple[Indices, Indices, Indices]:
    """The first row and the last row of each of verl's rollouts, and the rollout of each row."""
    pieces, is_real = columns["piece"], columns["flags"] & Flag.PADDING.value == 0
    sessions = np.where(columns["session"] < 0, -1 - np.arange(len(keys)), columns["session"])
    rollouts = scrambled(keys) + sessions.astype(np.uint64)
    if not _all_differ(uids := scrambled(rollouts) + pieces.astype(np.uint64)):
        seen = stats_by(uids, pieces)
        first, second = np.flatnonzero(seen.index == np.argmax(seen.count > 1))[:2]
        raise ValueError(
            f"{place(second)} has the same step and uid as {place(first)}, so one rollout would count "
            "twice. Is one file a copy of another?"
        )
    stats = stats_by(rollouts, pieces)
    last_rows = np.flatnonzero((pieces == stats.max[stats.index]) & is_real)
    response = np.full(len(stats.count), -1)
    response[stats.index[last_rows]] = np.arange(len(last_rows))
    of_row = response[stats.index]
    firsts = np.flatnonzero((pieces == stats.min[stats.index]) & is_real)
    first_rows = np.empty_like(last_rows)
    first_rows[of_row[firsts]] = firsts
    return first_rows, last_rows, of_row


def by_step(steps: NDArray[np.float64]) -> Iterator[Indices]:
    """The positions of each step, in order."""
    order = np.argsort(steps, kind="stable")
    return iter(np.split(order, np.flatnonzero(np.diff(steps[order])) + 1))


def advantages(scores: NDArray[Any], responses: Responses, **options: Any) -> NDArray[np.float64]:
    """`grader_advantages` of `[B, K]` scores, where a batch is a step."""
    found = np.zeros(len(scores))
    if not len(scores):
        return found
    if options.get("scale") != "batch":
        return _native.grader_advantages(scores, **responses.grouping(), **options).astype(
            np.float64, copy=False
        )
    for step in by_step(responses.steps[responses.group]):
        within = np.unique(responses.group[step], return_inverse=True)[1]
        found[step] = _native.grader_advantages(scores[step], **_grouping(within), **options)
    return found


def flat_groups(scores: NDArray[Any], responses: Responses, **options: Any) -> NDArray[np.bool_]:
    """Those in which no response is better than another, whatever the baseline."""
    scale = "group" if options.get("normalize") == "each" else "none"
    centred = advantages(scores, responses, **(options | {"baseline": "mean", "scale": scale}))
    return np.logical_not(np.bincount(responses.group[centred != 0], minlength=len(responses.sizes)))
