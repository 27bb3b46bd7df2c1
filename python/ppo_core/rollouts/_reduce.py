"""Reduces the query's rows to a few numbers each, as they stream by.

Ids and texts become 64-bit hashes. The text itself is kept only for the prompts and a sample of the groups.
`src/rollouts/reduce.rs` does the work, and leaves the interpreter free meanwhile.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import _KeptTexts, _RowStream
from ._database import Database
from ._labels import Arrays, Labels
from ._score_column import Scores
from ._sources import Source

_MOST_EXPECTED_ROWS = 1 << 23


def reduce_rows(
    query: str,
    sources: Sequence[Source],
    database: Database,
    has_sessions: bool,
    kept: _KeptTexts | None,
    first_row: int,
) -> tuple[Labels, Arrays, list[Scores], list[int]]:
    """The query's labels, its other columns and its scores in these files, and each file's number of rows."""
    with (
        database.streaming(query) as (batches, pause),
        closing(_RowStream(batches, has_sessions, len(sources), first_row, kept)) as stream,
    ):
        # Room that is never written to takes no memory, and it saves a copy.
        room = min(2 * sum(source.expected_rows for source in sources), _MOST_EXPECTED_ROWS)
        outputs = {name: np.zeros(room, dtype) for name, dtype, _ in stream.outputs()}
        while (needed := stream.read([one.view(np.uint8) for one in outputs.values()], room)) is not None:
            if needed > room:
                room = 2 * needed
                for name, _, length in stream.outputs():
                    outputs[name] = _with_room(outputs[name][:length], room)
            pause()
    columns = {name: outputs[name][:length] for name, _, length in stream.outputs()}
    labels, codes = _taken(columns, "label_"), _taken(columns, "codes_")
    scores = [Scores(columns.pop(name), own if len(own) else None) for name, own in codes.items()]
    counts = stream.counts()
    return Labels(sum(counts), labels.pop("start"), labels), columns, scores, counts


def _taken(columns: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): columns.pop(name) for name in list(columns) if name.startswith(prefix)}


def _with_room(values: NDArray[Any], room: int) -> NDArray[Any]:
    larger = np.zeros(room, values.dtype)
    larger[: len(values)] = values
    return larger
