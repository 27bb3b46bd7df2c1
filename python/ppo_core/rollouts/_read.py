"""Reads the files into arrays, and refuses a bad row by its file and line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import _KeptTexts
from ._database import Database, QueryError
from ._labels import Arrays, Labels, concatenated
from ._layout import Layout
from ._names import field_named
from ._notes import Notes, listed, quoted, shortened
from ._query import Flag, Query
from ._reduce import reduce_rows
from ._score_column import Scores
from ._sources import Source, batches, prepare, read_or_repair
from ._text_files import TOO_LARGE


@dataclass
class Rows:
    """The rows of some files, in order."""

    sources: Sequence[Source]
    labels: Labels
    columns: Arrays
    """`flags`, and as the layout has them `session`, `piece`, `length` and the hash of the `response`."""
    numbers: dict[str, Scores]
    """The columns of scores, by name."""

    def __len__(self) -> int:
        return self.labels.rows

    def locate(self, row: int) -> tuple[Source, int]:
        for source in self.sources:
            if row < source.rows:
                return source, row
            row -= source.rows
        raise IndexError(row)

    def place(self, row: int) -> str:
        source, row = self.locate(int(row))
        return source.place(row)


def read_rows(
    sources: Sequence[Source],
    layout: Layout,
    database: Database,
    notes: Notes,
    kept: _KeptTexts | None = None,
) -> Rows:
    """The texts are read only for a report, which gives `kept`."""
    for source in sources:
        prepare(source, database, notes)
    size = sum(source.size for source in sources)
    first_row = 0

    def scan(batch: Sequence[Source], as_text: bool) -> Rows:
        query = Query(batch, layout, as_text).select(for_report=kept is not None)
        labels, columns, scores, counts = reduce_rows(
            query, batch, database, layout.has_sessions, kept, first_row
        )
        for source, count in zip(batch, counts, strict=True):
            source.rows = count
        return Rows(batch, labels, columns, dict(zip(layout.numbers(), scores, strict=True)))

    def read(batch: Sequence[Source]) -> Rows:
        nonlocal first_row
        with database.advancing(sum(source.size for source in batch)):
            try:
                rows = scan(batch, as_text=False)
            except QueryError as error:
                if "transform error" not in str(error):
                    raise
                rows = scan(batch, as_text=True)
        _check(rows, layout, database)
        first_row += len(rows)
        return rows

    with database.progress_bar("reading", size):
        parts = [part for batch in batches(sources) for part in read_or_repair(batch, read, database, notes)]
    if empty := [source.file for source in sources if not source.rows]:
        notes.warn(f"There are no rows in {listed(empty, 5)}.")
    return _joined(sources, parts)


def _joined(sources: Sequence[Source], parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    labels = Labels.joined([part.labels for part in parts])
    numbers = {
        name: Scores(np.concatenate([part.numbers.pop(name).at() for part in parts]))
        for name in list(parts[0].numbers)
    }
    return Rows(sources, labels, concatenated([part.columns for part in parts]), numbers)


def _check(rows: Rows, layout: Layout, database: Database) -> None:
    flags = rows.columns["flags"]

    def cell(name: str, row: int) -> str | None:
        source, row = rows.locate(row)
        value: str | None = database.rows(Query([source], layout, as_text=True).value(name, row))[0][0]
        return value

    def refuse(row: int, name: str, rule: str) -> ValueError:
        if (value := cell(name, row)) is not None:
            return ValueError(f"{rows.place(row)}: {name!r} is {shortened(value, 60)!r}, but {rule}")
        columns = rows.locate(row)[0].columns
        others = "" if field_named(name, columns) else f". The file's columns are {quoted(columns, 30)}"
        return ValueError(f"{rows.place(row)}: {name!r} has no value, but {rule}{others}")

    if (row := _first(flags & Flag.TOO_LARGE.value)) is not None:
        raise ValueError(f"{rows.place(row)}: {TOO_LARGE}")
    if (row := _first(flags & Flag.NO_ID.value)) is not None:
        name = next(one for one in layout.group if (cell(one, row) or "nan").lower() == "nan")
        raise refuse(row, name, "every row needs its group's id")
    for source, end in zip(rows.sources, accumulate(source.rows for source in rows.sources), strict=True):
        if np.flatnonzero(flags[end - source.rows : end] & Flag.TOTAL.value).tolist() == [source.rows - 1]:
            raise refuse(end - 1, layout.group[0], "a row of totals is not a response. Delete it")
    steps = rows.labels.values["step"]
    if layout.step and (run := _first(~((steps >= -(2**53)) & (steps <= 2**53)))) is not None:
        rule = (
            "a step must be a number of at most 2^53. If the steps have names, add their column to "
            "--group and give --step ''"
        )
        raise refuse(int(rows.labels.starts[run]), layout.step, rule)
    for name in layout.required_numbers():
        if (row := _first(rows.numbers[name].marked(np.isinf))) is not None:
            raise refuse(row, name, "a score must be a finite number, or be missing")
    if layout.writer == "trl" and layout.logged:
        # Its floats are reward functions, unless they were saved as text, where any column might be one.
        for name in layout.candidates:
            is_bad = rows.numbers[name].marked(np.isinf)
            if (row := _first(is_bad)) is not None and is_bad.mean() < 0.5:
                raise refuse(
                    row, name, "a score must be a finite number. If this column is no grader, give --graders"
                )
    if (row := _first_unclear_number(rows)) is not None:
        for name in filter(None, [*layout.numbers(), layout.step]):
            if found := re.fullmatch(r"\W*([1-9]\d{0,2})[.,](\d{3})\s*", cell(name, row) or ""):
                whole, fraction = found[1] + found[2], f"{found[1]}.{found[2]}"
                rule = f"in this file that could mean {whole} or {fraction}. Write {whole} or {fraction}0"
                raise refuse(row, name, rule)


def _first_unclear_number(rows: Rows) -> int | None:
    """1,234 is a fraction only in a file that plainly has decimal commas, and 1.234 only in the others."""
    start = 0
    for source in rows.sources:
        flags = rows.columns["flags"][start : start + source.rows]
        seen = Flag(int(np.bitwise_or.reduce(flags, initial=0)))
        unclear = Flag.UNCLEAR_POINT if Flag.DECIMAL_COMMA in seen else Flag.UNCLEAR_COMMA
        if Flag.DECIMAL_POINT in seen:
            unclear |= Flag.UNCLEAR_COMMA
        if seen & unclear:
            return start + int(np.argmax(flags & unclear.value > 0))
        start += source.rows
    return None


def _first(marks: NDArray[Any]) -> int | None:
    return int(np.argmax(marks != 0)) if marks.any() else None
