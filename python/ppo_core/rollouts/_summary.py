"""The report's numbers, in the stored format. docs/rollouts.md says what each means."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._labels import Values
from ._measure import Key, Measures
from ._run import Run

FORMAT = 1
"""Keys may be added. One that changes its meaning, or goes, needs a new version."""


def step_number(step: float) -> int | float:
    return int(step) if step == int(step) else float(step)


def summarize(run: Run, measures: Measures) -> dict[str, Any]:
    totals = {key: np.array([math.fsum(values.tolist())]) for key, values in measures.sums.items()}
    summary = {"format": FORMAT, "layout": run.layout.writer, "files": len(run.rows.sources)}
    numbers = [step_number(step) if run.layout.step else None for step in measures.steps.tolist()]
    steps = _rows({"step": numbers} | _figures(measures.sums, run, measures.ks))
    return summary | _rows(_figures(totals, run, measures.ks))[0] | {"steps": steps}


def binned(run: Run, measures: Measures, most: int) -> list[dict[str, Any]]:
    """Like the summary's steps, but with neighbours taken together where there are more than `most`."""
    starts = np.arange(0, len(measures.steps), -(-len(measures.steps) // most))
    sums = {key: np.add.reduceat(values, starts) for key, values in measures.sums.items()}
    middles = np.add.reduceat(measures.steps, starts) / np.diff(starts, append=len(measures.steps))
    return _rows({"step": middles.tolist()} | _figures(sums, run, measures.ks))


def _rows(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _figures(sums: Mapping[Key, Values], run: Run, ks: list[int]) -> dict[str, list[Any]]:
    """Each figure in each of some steps, or in the whole run. One that the files cannot give is None."""
    unknown = [None] * len(sums["rows"])

    def whole(values: Values) -> list[int]:
        return list(map(int, values.tolist()))

    def ratio(part: Key, total: Key) -> list[Any]:
        if part not in sums:
            return unknown
        with np.errstate(all="ignore"):
            found = sums[part] / sums[total]
        return [one if math.isfinite(one) else None for one in found.tolist()]

    def at_k(name: str) -> list[dict[str, Any]]:
        return _rows({str(k): ratio((name, k), (f"{name}_groups", k)) for k in ks})

    def grader(name: str, weight: float | None) -> dict[str, list[Any]]:
        def share(key: str) -> list[Any]:
            return unknown if weight is None else ratio((key, name), "power")

        return {
            "weight": [weight] * len(unknown),
            "missing": ratio(("missing", name), "responses"),
            "partly_missing_groups": whole(sums["partly_missing", name]),
            "separates": ratio(("separates", name), "groups"),
            "advantage_share": share("share"),
            "advantage_share_from_missing": share("share_by_missing"),
            "sole_signal_groups": whole(sums["sole", name]),
            "sole_signal_groups_from_missing": whole(sums["sole_by_missing", name]),
            "compared_groups": whole(sums["compared", name]),
            "disagrees": ratio(("disagrees", name), ("compared", name)),
        }

    graders = {name: _rows(grader(name, weight)) for name, weight in run.scoring.graders.items()}
    return {
        "rows": whole(sums["rows"]),
        "responses": whole(sums["responses"]),
        "unscored_responses": whole(sums["responses"] - sums["scored"]),
        "groups": whole(sums["groups"]),
        "flat_groups": whole(sums["flat"]),
        "all_right_groups": whole(sums["all_right"]),
        "all_wrong_groups": whole(sums["all_wrong"]),
        "tied_groups": whole(sums["flat"] - sums["all_right"] - sums["all_wrong"]),
        "mean_reward": ratio("reward", "scored"),
        "pass_at_k": at_k("pass"),
        "best_at_k": at_k("best"),
        "mean_length": ratio("length", "responses"),
        "wasted_text": ratio("flat_length", "length"),
        "length_correlation": ratio("correlation", "correlated"),
        "repeated_responses": ratio("repeats", "responses"),
        "graders": _rows(graders) if graders else [{} for _ in unknown],
    }
