"""The text that the report shows: prompts that are never or always solved, and some whole groups."""

import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ._labels import Indices
from ._measure import Measures
from ._notes import shortened
from ._run import Run
from ._sources import Source
from ._summary import step_number

KEPT_GROUP_BYTES = 16 << 20
"""An input of up to this size keeps the text of all its groups, and a larger one about this much."""
KEPT_PROMPT_BYTES = 32 << 20
"""Distinct prompts of up to this size are all kept. Of more, a random choice is."""
LISTED_PROMPTS = 1000
GROUPS_OF_A_KIND = 5
SHOWN_RESPONSES = 16
SHOWN_CHARACTERS = 6000
"""Of a longer text, the report shows the start and the end."""
_LISTED_CHARACTERS = 500
_ID_CHARACTERS = 300


class Texts(NamedTuple):
    """Those of one row."""

    id: str | None
    prompt: str | None
    response: str | None


def texts_to_keep(sources: Sequence[Source], group_size: int | None) -> _native._KeptTexts:
    """Reading the files fills it."""
    size = sum(source.size for source in sources)
    return _native._KeptTexts(
        size, KEPT_GROUP_BYTES, KEPT_PROMPT_BYTES, group_size and min(group_size, sys.maxsize)
    )


class Samples:
    def __init__(self, run: Run, measures: Measures, kept: _native._KeptTexts) -> None:
        self._run, self._measures, self._kept = run, measures, kept
        responses = run.responses
        first = responses.first_of(slice(None))
        self._first_rows = first if isinstance(responses.first_rows, slice) else responses.first_rows[first]
        self._text_rows, self._prompt_rows = kept.rows()
        known = self._text_rows if responses.of_row is None else np.unique(responses.of_row[self._text_rows])
        counts = np.bincount(responses.groups_of(known[known >= 0]), minlength=len(first))
        self._with_text = np.flatnonzero(counts == responses.sizes)

    def _texts(self, row: int) -> Texts:
        found = {}
        for name, text in self._kept.texts(row):
            found[name.removesuffix("_json")] = _readable(text) if name.endswith("_json") else text
        ids = [text for name, text in found.items() if name.startswith("id")]
        id_ = shortened(", ".join(ids), _ID_CHARACTERS) if ids else None
        return Texts(id_, found.get("prompt"), found.get("response"))

    def prompts(self) -> dict[str, Any]:
        """A prompt is known across steps by its text, or else by its id."""
        run, measures = self._run, self._measures
        known_by = "prompt" if run.layout.prompt else "id" if run.layout.group else None
        first_rows = self._first_rows
        of_group, rows = self._numbered(known_by) if known_by else (np.arange(len(first_rows)), first_rows)
        judged, right = (
            np.bincount(of_group, one).astype(np.int64) for one in (measures.judged, measures.right)
        )
        draws = np.bincount(of_group)
        found: dict[str, Any] = {"count": len(judged), "judged": int((judged > 0).sum())}
        for name, chosen in {"never_solved": right == 0, "always_solved": right == judged}.items():
            found[name] = int((chosen & (judged > 0)).sum())
            shown = np.flatnonzero(chosen & (judged > 0) & (rows >= 0))
            found[f"{name}_list"] = [
                self._label(int(rows[prompt]))
                | {"groups": int(draws[prompt]), "responses": int(judged[prompt])}
                for prompt in shown[np.argsort(-judged[shown], kind="stable")][:LISTED_PROMPTS]
            ]
        return found

    def _numbered(self, label: str) -> tuple[Indices, Indices]:
        """The number of each group's prompt or id, and for each number the row whose text was kept, or -1."""
        keys = [self._run.rows.labels.at(label, rows) for rows in (self._first_rows, self._prompt_rows)]
        numbers = _native._number_keys(np.concatenate(keys))
        of_group, of_kept = np.split(numbers, [len(self._first_rows)])
        rows = np.full(numbers.max() + 1, -1)
        rows[of_kept] = self._prompt_rows
        return of_group, rows[: of_group.max() + 1]

    def _label(self, row: int) -> dict[str, Any]:
        layout = self._run.layout
        texts = self._texts(row) if layout.prompt or layout.group else Texts(None, None, None)
        has_own_id = not layout.has_sessions and layout.group != (layout.prompt,)
        source, within = self._run.rows.locate(row)
        return {
            "id": texts.id if has_own_id else None,
            "prompt": texts.prompt and _ends_of(texts.prompt, _LISTED_CHARACTERS),
            "file": str(source.file),
            "row": within + 1,
        }

    def groups(self) -> dict[str, list[dict[str, Any]]]:
        """A few of each kind, spread over the steps."""
        marks = self._measures.marks_of(self._with_text)
        kinds = {
            "A missing score is the only signal": marks["only_missing"],
            "The graders disagree": marks["disagreed"],
            "Rewards differ": ~marks["flat"],
            "Flat: all wrong": marks["all_wrong"],
            "Flat: all right": marks["all_right"],
            "Flat: otherwise tied": marks["flat"] & ~marks["all_right"] & ~marks["all_wrong"],
            "A response is repeated": marks["has_repeat"],
        }
        steps = self._run.responses.steps[self._with_text]
        left, found = np.ones(len(steps), bool), {}
        for kind, is_kind in kinds.items():
            if len(chosen := np.flatnonzero(is_kind & left)):
                chosen = _spread(chosen[np.argsort(steps[chosen], kind="stable")], GROUPS_OF_A_KIND)
                left[chosen] = False
                found[kind] = [self._group(group) for group in self._with_text[chosen].tolist()]
        return found

    def _group(self, group: int) -> dict[str, Any]:
        run, measures = self._run, self._measures
        size = int(run.responses.sizes[group])
        members = run.responses.of_groups(np.array([group]))
        scores = run.scoring.scores(run.rows.numbers, run.responses, members)
        advantages = _native.grader_advantages(scores, group_size=size, **measures.options)
        shown = _spread(np.argsort(-advantages, kind="stable"), SHOWN_RESPONSES)
        prompt = self._texts(row := int(self._first_rows[group])).prompt
        return self._label(row) | {
            "step": step_number(run.responses.steps[group]) if run.layout.step else None,
            "prompt": prompt and _ends_of(prompt),
            "size": size,
            "responses": [self._response(int(members[one]), float(advantages[one])) for one in shown],
        }

    def _response(self, response: int, advantage: float) -> dict[str, Any]:
        rows, responses = self._run.rows, self._run.responses
        pieces = [last := responses.row(response)]
        if responses.of_row is not None:
            pieces = self._text_rows[responses.of_row[self._text_rows] == response].tolist()
            pieces.sort(key=rows.columns["piece"].__getitem__)
        texts = [self._texts(row).response for row in pieces]
        return {
            "reward": self._measures.rewards.of_row(response),
            "advantage": advantage,
            "scores": {name: rows.numbers[name].of_row(last) for name in self._run.scoring.graders},
            "text": None if texts[0] is None else _ends_of("\n\n[next turn]\n".join(map(str, texts))),
        }


def _spread(items: Indices, most: int) -> Indices:
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(np.int64)]


def _ends_of(text: str, most: int = SHOWN_CHARACTERS) -> str:
    """A prompt's question, like a response's answer, is often at its end."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"


def _readable(document: str) -> str:
    """Chat messages, or any other JSON, as text."""
    value = json.loads(document)
    if isinstance(value, list) and value and all(isinstance(one, dict) and "role" in one for one in value):
        has_roles = len(value) > 1
        return "\n".join(f"{one['role']}: " * has_roles + _message(one) for one in value)
    return _as_text(value)


def _message(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(
            _as_text(part.get("text") or f"[{part.get('type')}]" if isinstance(part, dict) else part)
            for part in content
        )
    parts = message.get("reasoning_content"), content, message.get("tool_calls")
    return "\n".join(_as_text(part) for part in parts if part)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
