"""`score` on Ray Data, with the same reader and arithmetic as on one machine.

Tasks read the files down to their ids and scores. Only those are shuffled: to their groups, which are
scored, and back to their files, which are read again and written as parts. The driver joins the parts.
"""

import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._extras import require
from ._all_columns import keeps_lines, write_scored
from ._database import Database, QueryError, file_list, open_database
from ._groups import count_padding, find_responses
from ._labels import Arrays, Labels
from ._layout import Layout
from ._notes import Notes
from ._options import Columns
from ._output import Output
from ._paths import File
from ._read import read_rows
from ._run import note_uncounted, number_groups, read_run
from ._score_column import Scores
from ._scoring import Scoring
from ._sources import Source

ray = require("ray", "--ray", "ray")

from ..integrations.ray._buckets import BUCKET, in_buckets  # noqa: E402
from ..integrations.ray._libraries import arrow, data  # noqa: E402

_SAMPLED_BYTES = 256 << 20
"""The driver finds the size of a group and the graders' weights from about this much of the input."""


def score_on_ray(
    sources: Sequence[Source],
    layout: Layout,
    asked: Columns,
    normalize: str | None,
    options: dict[str, Any],
    drop_flat: bool,
    output: Output,
    database: Database,
    notes: Notes,
) -> dict[str, int]:
    if not ray.is_initialized():
        if not os.environ.get("RAY_ADDRESS"):
            raise ConnectionError("--ray needs a cluster: set RAY_ADDRESS, or call ray.init() first")
        ray.init()
    # A worker has another working folder.
    sources = [replace(one, file=replace(one.file, path=one.file.path.absolute())) for one in sources]
    stride = -(-sum(source.size for source in sources) // _SAMPLED_BYTES)
    sampled = [replace(source) for source in sources[::stride]]
    run = read_run(sampled, layout, asked, options["missing"], normalize, database, notes)
    job = _Job(layout, asked, run.scoring, run.group_size, options, drop_flat)
    del run

    files = data.from_items([{"file": i, "source": pickle.dumps(one)} for i, one in enumerate(sources)])
    rows, read = _stage(files.map_batches, job.read, batch_size=1)
    sources = [outcome.sources[0] for outcome in read]
    shared = ray.put(sources)
    scored, groups = _stage(
        _shuffled(rows, "key").map_groups, lambda bucket: job.score(bucket, ray.get(shared))
    )
    del rows
    for warning in (warning for outcome in read for warning in outcome.warnings):
        notes.warn(warning)
    counts = sum((outcome.counts for outcome in groups), Counter[str]())
    file, row = min((one.first_unscored for one in groups if one.first_unscored), default=(0, 0))
    place = sources[file].place(row) if counts["unscored"] else ""
    note_uncounted(notes, counts["padding"], counts["pieces"], counts["unscored"], place)

    as_lines = keeps_lines(sources, output)
    with output.staged() as path, tempfile.TemporaryDirectory(prefix=".parts-", dir=path.parent) as folder:
        _stage(
            _shuffled(scored, "file").map_groups,
            lambda bucket: job.write(bucket, ray.get(shared), as_lines, Path(folder)),
        )
        parts = [_part(Path(folder), file) for file, source in enumerate(sources) if source.rows]
        if not all(part.exists() for part in parts):
            raise OSError(f"--ray needs {path.parent} to be on a file system that all the nodes share")
        try:
            output.write(_joined(parts, database), path, database)
        except QueryError as error:
            raise ValueError(f"the files' columns cannot be written to {output.file}: {error}") from None
    return {name: counts[name] for name in ("rows", "groups", "flat_groups", "rows_written")}


def _joined(parts: Sequence[Path], database: Database) -> str:
    """The parts' rows in order. A column that a file lacks is null there."""
    table = f"read_parquet({file_list(parts)}, union_by_name = true, hive_partitioning = false)"
    if "advantage" in database.columns(f"FROM {table}"):
        return f"SELECT * EXCLUDE (advantage), advantage FROM {table}"
    return f"FROM {table}"


@dataclass
class _Outcome:
    """What a task has to tell the driver."""

    order: int = 0
    error: Exception | None = None
    sources: list[Source] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    first_unscored: tuple[int, int] | None = None


def _stage(
    apply: Callable[..., Any], task: Callable[[Any], tuple[Arrays, _Outcome]], **options: Any
) -> tuple[Any, list[_Outcome]]:
    """Runs the tasks, and returns their packed rows and their outcomes. The first file's error is raised."""

    def run(block: Any) -> Any:
        try:
            rows, outcome = task(block)
        except (ValueError, OSError) as error:
            rows, outcome = {}, _Outcome(int(block["file"].to_numpy().min()), error)
        packed = {"rows": rows, "outcome": outcome}
        return arrow.table(
            {name: arrow.array([pickle.dumps(one)], arrow.large_binary()) for name, one in packed.items()}
        )

    done = apply(run, batch_format="pyarrow", **options).materialize()
    outcomes = [pickle.loads(row["outcome"]) for row in done.select_columns(["outcome"]).take_all()]
    outcomes.sort(key=lambda outcome: outcome.order)
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    return done, outcomes


def _shuffled(packed: Any, key: str) -> Any:
    """A stage's rows, in buckets that hold all the rows of some keys."""

    def unpack(block: Any) -> Iterator[Any]:
        for one in block["rows"].to_pylist():
            if (rows := pickle.loads(one)) and len(rows["file"]):
                yield arrow.table(rows)

    return in_buckets(packed.map_batches(unpack, batch_size=None, batch_format="pyarrow"), key, [], packed)


def _in_order(bucket: Any) -> Arrays:
    """In the files' order, so that sums have the bits that they have on one machine."""
    table = bucket.drop_columns(BUCKET).sort_by([("file", "ascending"), ("row", "ascending")])
    return {name: table[name].to_numpy() for name in table.column_names}


def _part(folder: Path, file: int) -> Path:
    return folder / f"{file}.parquet"


@dataclass(frozen=True)
class _Job:
    layout: Layout
    asked: Columns
    scoring: Scoring
    group_size: int | None
    options: dict[str, Any]
    drop_flat: bool

    def read(self, block: Any) -> tuple[Arrays, _Outcome]:
        """One file."""
        file, source, notes = block["file"][0].as_py(), pickle.loads(block["source"][0].as_py()), Notes()
        layout = replace(self.layout, graders=tuple(self.scoring.terms))
        with open_database(threads=1) as database:
            rows = read_rows([source], layout, database, notes)
        if self.group_size:
            number_groups(rows, layout, self.asked, self.group_size, notes)
            rows.labels.values["id"] += np.uint64(file << 40)
        labels = rows.labels.by_row()
        columns = {name: labels.values[name] for name in ("step", "id")} | rows.columns
        columns |= {f"score{i}": rows.numbers[name].at() for i, name in enumerate(self.scoring.terms)}
        # A batch's standard deviation needs its whole step in one place.
        key = columns["step"].view(np.uint64) if self.options["scale"] == "batch" else labels.keys()
        columns |= {"key": key.view(np.int64), "file": np.full(len(rows), file), "row": np.arange(len(rows))}
        return columns, _Outcome(file, sources=[source], warnings=notes.warnings)

    def score(self, bucket: Any, sources: Sequence[Source]) -> tuple[Arrays, _Outcome]:
        """Some whole groups."""
        columns = _in_order(bucket)
        files, rows = columns["file"], columns["row"]
        labels = Labels.of_rows({name: columns[name] for name in ("step", "id")})
        responses = find_responses(labels, columns, lambda row: sources[files[row]].place(int(rows[row])))
        numbers = {name: Scores(columns[f"score{i}"]) for i, name in enumerate(self.scoring.terms)}
        found, keep, flat = self.scoring.apply(numbers, responses, self.options, self.drop_flat)
        padding = count_padding(columns)
        unscored = self.scoring.unscored_rows(numbers, responses)
        counts = Counter(
            rows=len(rows),
            groups=len(flat),
            flat_groups=int(flat.sum()),
            rows_written=int(keep.sum()),
            padding=padding,
            pieces=len(rows) - padding - len(responses),
            unscored=len(unscored),
        )
        first = (int(files[unscored[0]]), int(rows[unscored[0]])) if len(unscored) else None
        scored = {"file": files, "row": rows, "advantage": found, "keep": keep}
        return scored, _Outcome(counts=counts, first_unscored=first)

    def write(
        self, bucket: Any, sources: Sequence[Source], as_lines: bool, folder: Path
    ) -> tuple[Arrays, _Outcome]:
        """Some whole files."""
        columns = _in_order(bucket)
        if not folder.is_dir():
            raise OSError(f"--ray needs {folder.parent} to be on a file system that all the nodes share")
        for file in np.unique(columns["file"]).tolist():
            own, source, part = columns["file"] == file, replace(sources[file]), _part(folder, file)
            with open_database(threads=1) as database:
                if source.copy:  # which is gone, as is the task that made it
                    source.make_copy(database, Notes(), source.rows)
                found, keep, output = (
                    columns["advantage"][own],
                    columns["keep"][own],
                    Output(File(part, "parquet", None)),
                )
                write_scored([source], self.layout, found, keep, output, as_lines, part, database)
        return {}, _Outcome()
