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
from ._sources import Source

_MOST_EXPECTED_ROWS = 1 << 23


def reduce_rows(
    query: str,
    sources: Sequence[Source],
    database: Database,
    has_sessions: bool,
    kept: _KeptTexts | None,
    first_row: int,
) -> tuple[Labels, Arrays, list[int]]:
    """The labels and the other columns of the query on these files, and how many rows each file has."""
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
                for name, length in _lengths(stream).items():
                    outputs[name] = _with_room(outputs[name][:length], room)
            pause()
    columns = {name: outputs[name][:length] for name, length in _lengths(stream).items()}
    labels = {name: columns.pop(name) for name, _, is_label in stream.outputs() if is_label}
    counts = stream.counts()[1]
    return Labels(sum(counts), labels.pop("start"), labels), columns, counts


def _lengths(stream: _RowStream) -> dict[str, int]:
    runs, counts = stream.counts()
    return {name: runs if is_label else sum(counts) for name, _, is_label in stream.outputs()}


def _with_room(values: NDArray[Any], room: int) -> NDArray[Any]:
    larger = np.zeros(room, values.dtype)
    larger[: len(values)] = values
    return larger
