"""Which columns make the reward, and with what weights."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _weights
from ._groups import Responses, advantages, by_step, flat_groups
from ._labels import Indices
from ._layout import Layout
from ._names import column_named, plain
from ._notes import Notes, count, listed, quoted
from ._options import Columns
from ._read import Rows
from ._score_column import Scores

_FITTED_RESPONSES = 50_000


@dataclass(frozen=True)
class Scoring:
    terms: dict[str, float]
    """The columns whose weighted sum is the reward."""
    graders: dict[str, float | None] = field(default_factory=dict)
    """What the report tells apart, with weights if they are known."""
    normalize: str = "sum"
    is_float32: bool = False
    """Whether the scores were computed in float32, whose rounding must not break a tie."""

    def scores(
        self,
        numbers: dict[str, Scores],
        responses: Responses,
        chosen: Indices | slice = slice(None),
    ) -> NDArray[Any]:
        """Those of the chosen responses, as `[B, K]`."""
        rows = chosen if isinstance(responses.last_rows, slice) else responses.last_rows[chosen]
        columns = [numbers[name].at(rows) for name in self.terms]
        if len(columns) == 1:
            return columns[0][:, None]
        return np.stack(columns, 1, dtype=np.float32 if self.is_float32 else np.float64)

    def options(self) -> dict[str, Any]:
        return {"weights": list(self.terms.values()), "normalize": self.normalize}

    def unscored_rows(self, numbers: dict[str, Scores], responses: Responses) -> Indices:
        """The last rows of the responses that have no score at all."""
        is_unscored = reduce(np.logical_and, (numbers[name].marked(np.isnan) for name in self.terms))
        if isinstance(responses.last_rows, slice):
            return np.flatnonzero(is_unscored)
        return np.compress(is_unscored[responses.last_rows], responses.last_rows)

    def apply(
        self,
        numbers: dict[str, Scores],
        responses: Responses,
        options: dict[str, Any],
        drop_flat: bool,
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
        """Each row's advantage, whether the row is to be kept, and whether each group is flat."""
        scores, options = self.scores(numbers, responses), options | self.options()
        found = responses.on_rows(advantages(scores, responses, **options))
        flat = flat_groups(scores, responses, **options)
        keep = responses.on_rows(~flat[responses.group]) if drop_flat else np.ones(len(found), bool)
        return found, keep, flat


def choose_scoring(
    rows: Rows,
    responses: Responses,
    layout: Layout,
    asked: Columns,
    missing: str,
    normalize: str | None,
    notes: Notes,
) -> Scoring:
    for name in layout.required_numbers():
        if _is_all_missing(rows.numbers[name].values):
            raise ValueError(
                f"no row has a value for {name!r}. The columns of {rows.sources[0].file} are "
                f"{quoted(rows.sources[0].columns, 30)}"
            )
    candidates = [name for name in layout.candidates if _holds_scores(rows, name)]
    sample = _Sample(rows, responses)
    total = layout.reward
    if layout.writer == "trl" and not total and (summed := column_named("reward", candidates)):
        # In TRL's older logs this is the sum. In newer ones it would be a reward function.
        others = [one for one in candidates if one != summed]
        if others and all(plain(one).startswith("reward_") for one in others):
            total, candidates = summed, others
    if total:
        scoring = _from_total(
            sample, total, candidates, (missing, normalize or "sum") != ("zero", "sum"), notes
        )
    else:
        scoring = _from_graders(rows, responses, sample, layout, asked.graders, candidates, notes)
    if normalize:
        scoring = replace(scoring, normalize=normalize)
    stored = {source.columns.get(name) for source in rows.sources for name in scoring.terms}
    if len(scoring.terms) > 1 and ("FLOAT" in stored or layout.writer == "trl"):
        with np.errstate(over="ignore"):
            columns = [rows.numbers[name].values for name in scoring.terms]
            is_exact = all(np.array_equal(one.astype(np.float32), one, equal_nan=True) for one in columns)
        scoring = replace(scoring, is_float32=is_exact)
    return scoring


def _holds_scores(rows: Rows, name: str) -> bool:
    """A column that is always missing is a grader only if its type says so."""
    values = rows.numbers[name].values
    is_typed = any(source.columns.get(name) in ("DOUBLE", "FLOAT") for source in rows.sources)
    return not np.isinf(values).any() and (is_typed or not _is_all_missing(values))


def _is_all_missing(values: NDArray[np.float64]) -> bool:
    return bool(np.isnan(values[:1]).all() and np.isnan(values).all())


class _Sample:
    """Whole steps from all over the run: enough to find weights from."""

    def __init__(self, rows: Rows, responses: Responses) -> None:
        self._rows, self._all, self.responses = rows, responses, responses
        self._chosen: Indices | slice = slice(None)
        if len(responses) > _FITTED_RESPONSES:
            stride = -(-len(responses) // _FITTED_RESPONSES)
            groups = np.sort(np.concatenate(list(by_step(responses.steps))[::stride]))[:_FITTED_RESPONSES]
            self._chosen = responses.of_groups(groups)
            self.responses = replace(
                responses, scattered=None, sizes=responses.sizes[groups], steps=responses.steps[groups]
            )

    def table(self, names: list[str]) -> NDArray[np.float64]:
        return np.column_stack(
            [self._rows.numbers[name].only(self._all.last_rows).at(self._chosen) for name in names]
        )


def _from_total(sample: _Sample, total: str, candidates: list[str], recombine: bool, notes: Notes) -> Scoring:
    if not candidates:
        notes.choices.append(f"The reward is {total!r}. It is not split into graders (see --graders).")
        return Scoring({total: 1.0})
    found = _weights.weights_of_sum(sample.table(candidates), sample.table([total])[:, 0])
    if found is None:
        notes.choices.append(
            f"The reward is {total!r}. It is not a weighted sum of {quoted(candidates)}, so their shares "
            "of the advantage are unknown. To score by them, give --graders."
        )
        return Scoring({total: 1.0}, dict.fromkeys(candidates))
    weights, constant = dict(zip(candidates, found[0].tolist(), strict=True)), found[1]
    graders = {name: None if np.isnan(weight) else weight for name, weight in weights.items() if weight}
    terms = {name: weight for name, weight in graders.items() if weight}
    formula = _formula(terms) + (f" {'+' if constant > 0 else '-'} {abs(constant):g}" if constant else "")
    formula = formula if terms else f"{constant:g}"
    unused = _unused([name for name in candidates if name not in graders])
    if recombine and terms and not constant:
        notes.choices.append(f"The reward is {formula}, which is how {total!r} was made.{unused}")
        return Scoring(terms, graders)
    notes.choices.append(f"The reward is {total!r}, which equals {formula}.{unused}")
    return Scoring({total: 1.0}, graders)


def _from_graders(
    rows: Rows,
    responses: Responses,
    sample: _Sample,
    layout: Layout,
    given: dict[str, float] | None,
    candidates: list[str],
    notes: Notes,
) -> Scoring:
    names = list(given or candidates)
    if not names:
        raise ValueError(
            f"{rows.sources[0].file} has no column of scores: give --reward or --graders. Its columns are "
            f"{quoted(rows.sources[0].columns, 30)}"
        )
    terms, fit = given or dict.fromkeys(names, 1.0), None
    has_log = layout.logged is not None and bool(np.isfinite(rows.numbers[layout.logged].values).all())
    if layout.logged and has_log:
        weights = np.array(list(given.values())) if given else None
        fit = _weights.fit_logged(
            sample.table(names), sample.table([layout.logged])[:, 0], sample.responses, weights
        )
    if not (fit and layout.logged):
        notes.choices.append(f"The reward is {_formula(terms)}.")
        if has_log and given:
            notes.choices.append("TRL's logged advantages came from other graders, weights or groups.")
        elif has_log:
            notes.warn(
                "No weights give TRL's logged advantages, so each grader has weight 1, which may not be what "
                "the run used. Give its reward_weights as --graders NAME=WEIGHT,..."
            )
        return Scoring(terms, dict(terms))
    terms = given or {
        name: weight for name, weight in zip(names, fit.weights.tolist(), strict=True) if weight
    }
    flags = f"--eps {_weights.TRL_EPS:g}" + f" --scale {fit.scale}" * (fit.scale != "group")
    how = (
        f"with {flags}"
        if fit.normalize == "sum"
        else "with --normalize each, once TRL has whitened each step"
    )
    origin = "" if given else "were found from the files, and "
    unused = _unused([name for name in names if name not in terms])
    notes.choices.append(
        f"The reward is {_formula(terms)}. These weights {origin}give TRL's logged advantages {how}.{unused}"
    )
    if sample.responses is not responses:
        scores = np.column_stack([rows.numbers[name].at() for name in names])
        errors = _weights.misfit(scores, rows.numbers[layout.logged].at(), responses, fit)
        if len(others := np.flatnonzero(~_weights.is_close(errors))):
            notes.warn(
                f"These weights do not give the logged advantage of {count(len(others), 'row')}, starting "
                f"at {rows.place(others[0])}. The run may have changed its weights."
            )
    return Scoring(terms, dict(terms), "sum" if given else fit.normalize)


def _formula(terms: dict[str, float]) -> str:
    parts = [
        f"{'-' if weight < 0 else '+'} {f'{abs(weight):g} * ' * (abs(weight) != 1)}{name!r}"
        for name, weight in terms.items()
    ]
    return " ".join(parts).removeprefix("+ ")


def _unused(names: list[str]) -> str:
    return f" {listed(map(repr, names))} had no part in it." if names else ""
