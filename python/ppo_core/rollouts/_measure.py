"""What each group teaches, added up for each step. `src/rollouts/measure` does the arithmetic."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._choices import Missing
from ._groups import starts_of_runs
from ._labels import Indices, Labels, Values
from ._layout import means_correct
from ._notes import Notes
from ._run import Run
from ._score_column import Scores

Key = str | tuple[str, str | int]
"""A quantity, perhaps with the grader or the k that it is for."""

_OF_TEXT = "length", "flat_length", "correlated", "correlation", "correlation_squared", "repeats"


@dataclass(frozen=True)
class Solved:
    """What it means that a response is right."""

    column: str | None
    """None is the reward."""
    at_least: float
    wrong_at_most: float


@dataclass
class Measures:
    steps: Values
    sums: dict[Key, Values]
    """For each step."""
    marks: NDArray[np.uint32]
    """For each group, a bit for each of `_GROUP_MARKS`."""
    judged: NDArray[np.uint32]
    """For each group, the responses that are right or wrong."""
    right: NDArray[np.uint32]
    rewards: Scores
    """Of each response."""
    options: dict[str, Any]
    """Those of `grader_advantages`."""
    ks: list[int]

    def marks_of(self, groups: Indices) -> dict[str, NDArray[np.bool_]]:
        marks = self.marks[groups]
        return {name: marks & (1 << bit) > 0 for bit, name in enumerate(_native._GROUP_MARKS)}


def measure(run: Run, missing: Missing, tolerance: float, solved_at: float | None, notes: Notes) -> Measures:
    responses, rows, scoring = run.responses, run.rows, run.scoring
    steps, step_of_group = _numbered(responses.steps)
    usual = responses.usual_size()
    ks = sorted({usual, *(1 << power for power in range(usual.bit_length()))})
    rewards = _rewards(run, missing)
    solved = _choose_solved(run, rewards, solved_at, notes)
    names = {*scoring.terms, *scoring.graders, *filter(None, [solved.column])}
    columns = {name: rows.numbers[name].only(responses.last_rows).only(responses.members) for name in names}
    texts = [responses.summed(rows.columns[name]) for name in ("length", "response") if name in rows.columns]
    kinds = step_of_group * (responses.sizes.max() + 1) + responses.sizes
    order = slice(None) if (kinds[1:] >= kinds[:-1]).all() else np.argsort(kinds, kind="stable")
    table = np.column_stack([responses.starts, responses.sizes, step_of_group])[order]
    given = {
        "groups": table.view(np.uint64),
        "steps": len(steps),
        "terms": [(columns[name], weight) for name, weight in scoring.terms.items()],
        "is_float32": scoring.is_float32,
        "missing": missing,
        "normalize": scoring.normalize,
        "tolerance": tolerance,
        "rewards": (by_group := rewards.only(responses.members)),
        "verdicts": by_group if solved.column is None else columns[solved.column],
        "right_at_least": solved.at_least,
        "wrong_at_most": solved.wrong_at_most,
        "graders": [(columns[name], weight) for name, weight in scoring.graders.items()],
        "texts": tuple(values[responses.members] for values in texts) or None,
        "ks": ks,
    }
    outcomes = np.empty(table.shape, np.uint32)
    found = _native._measure_groups(given, list(scoring.graders), outcomes)
    sums = {key: values for key, values in found.items() if texts or key not in _OF_TEXT}
    sums["rows"] = _rows_by_step(rows.labels, steps)

    if not isinstance(order, slice):
        outcomes[order] = outcomes.copy()
    marks, judged, right = outcomes.T
    options = scoring.options() | {"missing": missing, "tolerance": tolerance}
    return Measures(steps, sums, marks, judged, right, rewards, options, ks)


def _numbered(values: Values) -> tuple[Values, Indices]:
    """`np.unique` and its inverse, for values that come in long runs."""
    starts = starts_of_runs(values)
    distinct, inverse = np.unique(values[starts], return_inverse=True)
    return distinct, np.repeat(inverse, np.diff(starts, append=len(values)))


def _rows_by_step(labels: Labels, steps: Values) -> Values:
    runs = starts_of_runs(labels.values["step"])
    step = np.searchsorted(steps, labels.values["step"][runs]).clip(max=len(steps) - 1)
    sizes = np.diff(labels.starts[runs], append=labels.rows)
    return np.bincount(step, sizes, len(steps)).astype(np.float64)


def _rewards(run: Run, missing: Missing) -> Scores:
    """In float64, whatever precision ties are judged in."""
    responses, weights = run.responses, list(run.scoring.terms.values())
    if weights == [1] and missing != "group_mean":
        column = run.rows.numbers[next(iter(run.scoring.terms))]
        return column if responses.of_row is None else Scores(column.at(responses.last_rows))
    scores = run.scoring.scores(run.rows.numbers, responses).astype(np.float64, copy=False)
    groups = responses.grouping() if missing == "group_mean" else {}
    rewards = _native.combine_rewards(scores, **groups, weights=weights, missing=missing)
    return Scores(rewards.astype(np.float64, copy=False))


def _choose_solved(run: Run, rewards: Scores, at_least: float | None, notes: Notes) -> Solved:
    column, numbers = run.layout.solved_by, run.rows.numbers
    if column is None and at_least is None:
        named = (name for name in (*run.scoring.graders, *run.layout.candidates) if means_correct(name))
        column = next((name for name in named if np.isfinite(np.fmax.reduce(numbers[name].values))), None)
    values = (rewards if column is None else numbers[column]).values
    lowest, highest = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    if np.isnan(highest):
        raise ValueError("no response has all its scores, so --missing skip leaves none")
    if at_least is None:
        at_least = highest if highest >= 2 else 1.0
    what = "its reward" if column is None else repr(column)
    notes.choices.append(
        f"A response is right if {what} is at least {at_least:g} (see --solved-by and --solved-at)."
    )
    # A sum of float32 scores that should be 1 may be just under it.
    at_least -= 1e-6 * abs(at_least)
    return Solved(column, at_least, max(0.0, lowest))
