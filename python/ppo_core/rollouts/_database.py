"""An embedded DuckDB, and the quoting that keeps a name or a path text in its queries."""

import glob
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._extras import require
from .._native import get_num_threads

_BATCH_ROWS = 2048
_BUFFERED_BYTES = 64 << 20
"""A thread that is ahead of the others waits once this much of a result has not been taken."""


def library(module: str) -> ModuleType:
    return require(module, "reading rollout files", "rewards")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def file_list(paths: Iterable[Path]) -> str:
    """DuckDB takes every path for a pattern, and a relative one perhaps for a URL or a home folder."""
    return "[" + ", ".join(literal(glob.escape(str(path.absolute()))) for path in paths) + "]"


class QueryError(ValueError):
    """DuckDB could not read or write something."""


def _translated(error: Exception) -> Exception:
    cause = str(error).partition("\n")[0].removeprefix("IOError: ")
    return MemoryError(cause) if cause.startswith("Out of Memory") else QueryError(cause)


def _keep_freed_memory() -> None:
    """Arrow's batches come from `malloc`, which would hand each one's pages back to the system.

    glibc keeps twice the size of the largest block that has been freed, if that block was under 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


class Database:
    """A connection, with a scratch folder and a spare thread that last as long."""

    def __init__(self, scratch: Path, pool: ThreadPoolExecutor, threads: int, progress: bool) -> None:
        self._duckdb, self.scratch = library("duckdb"), scratch
        self.version = int(self._duckdb.__version__.partition(".")[0])
        config = {
            "threads": threads,
            # The others have to wait while the thread that takes the rows is reading some, so it only takes
            # them. Before version 2, such a thread would spin.
            "external_threads": int(threads == 1 or self.version < 2),
            "temp_directory": str(scratch / "spill"),
            "enable_external_file_cache": False,
            "autoinstall_known_extensions": False,
            "arrow_large_buffer_size": True,
            # This one makes a join of a long IN list, and a join does not keep the order of the rows.
            "disabled_optimizers": "in_clause",
        }
        # Connecting leaves the interpreter free for the import.
        self._pool, connecting = pool, pool.submit(self._duckdb.connect, config=config)
        library("pyarrow")
        self._connection = connecting.result()
        self._progress, self._bytes = progress, 0
        self._bar: Any = None
        self._closing: Future[None] | None = None
        self._waiting_tasks: list[Callable[[], object]] = []
        self._connection.execute(f"SET streaming_buffer_size = '{_BUFFERED_BYTES}B'")
        self._connection.execute(
            f"SET enable_progress_bar = {progress}; SET enable_progress_bar_print = false"
            + "; SET progress_bar_time = 0" * progress
        )

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        """The query runs in a thread, so that this one can show its progress and hear Ctrl-C."""
        start = self._shown_bytes()
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(lambda: self._connection.execute(query).fetchall())
            try:
                while not wait([result], timeout=0.1).done:
                    self._show_progress(start, self._connection.query_progress())
            except BaseException:
                self._connection.interrupt()
                raise
        self._show_progress(start, 0 if result.exception() else 100)
        try:
            return list(result.result())
        except self._duckdb.Error as error:
            raise _translated(error) from error

    def meanwhile(self, task: Callable[[], object]) -> None:
        """Run it in the spare thread once a stream flows and the interpreter is free. It may never run."""
        self._waiting_tasks.append(task)

    @contextmanager
    def streaming(self, query: str) -> Iterator[tuple[object, Callable[[], None]]]:
        """The query's rows in order, as a capsule with an Arrow stream, and what to call in each pause."""
        _keep_freed_memory()
        start = self._shown_bytes()

        def pause() -> None:
            self._show_progress(start, self._connection.query_progress())
            while self._waiting_tasks:
                self._pool.submit(self._waiting_tasks.pop())

        try:
            yield self._connection.sql(query).to_arrow_reader(_BATCH_ROWS).__arrow_c_stream__(), pause
        except (self._duckdb.Error, OSError) as error:  # Arrow passes on DuckDB's errors as OSError.
            self._show_progress(start, 0)
            raise _translated(error) from error
        self._show_progress(start, 100)

    def columns(self, query: str) -> dict[str, str]:
        """The name and type of each column of the query."""
        return {name: kind for name, kind, *_ in self.rows(f"DESCRIBE {query}")}

    def register(self, name: str, arrays: dict[str, NDArray[Any]]) -> None:
        self._connection.register(name, arrays)

    @contextmanager
    def progress_bar(self, task: str, total_bytes: int) -> Iterator[None]:
        tqdm = library("tqdm").tqdm if self._progress else None
        if tqdm:
            self._bar = tqdm(desc=task, total=total_bytes, unit="B", unit_scale=True, leave=False)
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    @contextmanager
    def advancing(self, size: int) -> Iterator[None]:
        """The queries in this block move the progress bar by `size` bytes."""
        self._bytes = size
        try:
            yield
        finally:
            self._bytes = 0

    def _shown_bytes(self) -> int:
        return 0 if self._bar is None else int(self._bar.n)

    def _show_progress(self, start: int, percent: float) -> None:
        if self._bar is not None and self._bytes and percent >= 0:
            self._bar.update(start + int(self._bytes * percent / 100) - self._bar.n)

    def start_closing(self) -> Future[None]:
        """Giving back the memory takes a while, so the spare thread does it."""
        self._closing = self._closing or self._pool.submit(self._connection.close)
        return self._closing


@contextmanager
def open_database(progress: bool | None = False, threads: int | None = None) -> Iterator[Database]:
    """`progress=None` shows bars where someone is watching."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with tempfile.TemporaryDirectory(prefix="ppo-core-") as scratch, ThreadPoolExecutor(1) as pool:
        database = Database(Path(scratch), pool, threads or get_num_threads(), progress)
        try:
            yield database
        finally:
            database.start_closing().result()
