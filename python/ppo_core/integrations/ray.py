"""Group advantages and reward statistics of a Ray Dataset, whose groups may span files and machines.

The trainer's side of Ray is `PPO(..., worker_backend="ray")`.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._native import RunningStats
from ..train._extras import require

if TYPE_CHECKING:
    from ray.data import Dataset

_data, _arrow, _pandas = (require(name, __name__, "ray") for name in ("ray.data", "pyarrow", "pandas"))

__all__ = ["group_advantages", "reward_stats"]

_BUCKET = "__ppo_core_bucket"
_PARTITION_BYTES = 128 << 20


def reward_stats(
    dataset: Dataset, *, rewards: str = "reward", nan: Literal["raise", "skip"] = "raise"
) -> RunningStats:
    """The count, mean and variance of the column `rewards`, in one pass and with no shuffle.

    `nan="skip"` leaves out rewards that are NaN or null.
    """
    _check(dataset, {"nan": nan}, rewards=rewards)
    return _survey(dataset, rewards, nan)


def group_advantages(
    dataset: Dataset,
    groups: str,
    *,
    rewards: str = "reward",
    output: str = "advantage",
    baseline: Literal["mean", "median", "min", "leave_one_out"] = "mean",
    scale: Literal["group", "batch", "none"] = "group",
    eps: float = 1e-6,
    ddof: int = 1,
    nan: Literal["raise", "skip"] = "raise",
) -> Dataset:
    """The dataset's rows, in another order, with their advantages in the new float64 column `output`.

    Rows with equal values in the column `groups` are a group. The options are those of
    `ppo_core.group_advantages`, and the batch is the whole dataset. The input is computed once and
    checked by this call; the shuffle runs when the result is used.
    """
    options: dict[str, Any] = {"baseline": baseline, "scale": scale, "eps": eps, "ddof": ddof, "nan": nan}
    _check(dataset, options, groups=groups, rewards=rewards, output=output)
    # Run twice, a dataset that samples its rollouts would give other rewards than were surveyed.
    dataset = dataset.materialize()
    if not dataset.count():  # Ray's shuffle fails on no rows.
        return dataset
    moments, divisor = _survey(dataset, rewards, nan, groups, output), 1.0
    if scale == "batch":
        options["scale"] = "none"
        if moments.var > 0:
            divisor = math.sqrt(moments.var * (moments.count / (moments.count - ddof))) + eps
    # Groups are shuffled in buckets, so that Python runs once a bucket and not once a group. Ray hashes
    # buckets into partitions, which come out even if each has several.
    partitions = max(dataset.num_blocks(), dataset.size_bytes() // _PARTITION_BYTES + 1)
    buckets = 8 * partitions

    def add_buckets(block: Any) -> Iterator[Any]:
        if block.num_rows:
            ids = _ids(block, groups)
            hashes = _pandas.util.hash_array(ids.to_numpy(zero_copy_only=False))
            # Files differ in the types that they store, and blocks must agree to be shuffled.
            for name, column in (groups, ids), (rewards, _rewards(block, rewards)):
                block = block.set_column(block.column_names.index(name), name, column)
            yield block.append_column(_BUCKET, [(hashes % buckets).astype(np.int32)])

    def add_advantages(bucket: Any) -> Any:
        ids = bucket[groups].combine_chunks().dictionary_encode().indices.to_numpy()
        advantages = _native.group_advantages(bucket[rewards].to_numpy(), ids, **options)
        return bucket.drop_columns(_BUCKET).append_column(output, [advantages / divisor])

    bucketed = dataset.map_batches(add_buckets, batch_size=None, batch_format="pyarrow")
    return bucketed.groupby(_BUCKET, partitions).map_groups(add_advantages, batch_format="pyarrow")


def _check(dataset: object, options: dict[str, Any], **columns: object) -> None:
    if not isinstance(dataset, _data.Dataset):
        raise TypeError(f"dataset must be a ray.data.Dataset, not {type(dataset).__name__}")
    for argument, name in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be a column's name, not {type(name).__name__}")
    if len(set(columns.values())) < len(columns):
        raise ValueError(f"{', '.join(columns)} must be different columns, not {list(columns.values())}")
    _native.group_advantages(np.zeros((1, 2)), **options)


def _survey(
    dataset: Dataset, rewards: str, nan: str, groups: str | None = None, output: str | None = None
) -> RunningStats:
    """Check every block and merge their moments. A fault comes back as data, to be raised here unwrapped."""

    def inspect(block: Any) -> tuple[RunningStats, str]:
        if output in block.column_names:
            raise ValueError(f"output is {output!r}, a column that the dataset has already")
        ids = None if groups is None else _ids(block, groups)
        values: NDArray[np.float64] = _rewards(block, rewards).to_numpy()
        counted = ~np.isnan(values) if nan == "skip" else np.ones(len(values), bool)
        if (bad := counted & ~np.isfinite(values)).any():
            row = int(bad.argmax())
            value = block[rewards][row].as_py()
            raise ValueError(
                f"rewards: column {rewards!r} holds {'null' if value is None else value}"
                + ("" if ids is None else f" where {groups} is {ids[row].as_py()!r}")
                + ", but must be finite"
                + (' (nan="skip" leaves out a failed grader\'s NaN or null)' if np.isnan(values[row]) else "")
            )
        moments = RunningStats()
        moments.update(values[counted])
        return moments, "" if ids is None else str(ids.type)

    def report(block: Any) -> Iterator[Any]:
        if block.num_rows:
            try:
                found: object = inspect(block)
            except (TypeError, ValueError) as error:
                found = error
            yield _arrow.table({"found": [pickle.dumps(found)]})

    parts = []
    for row in dataset.map_batches(report, batch_size=None, batch_format="pyarrow").take_all():
        if isinstance(found := pickle.loads(row["found"]), Exception):
            raise found
        parts.append(found)
    if len(kinds := sorted({kind for _, kind in parts})) > 1:
        raise TypeError(f"groups: column {groups!r} is {' in some files and '.join(kinds)} in others")
    total = RunningStats()
    # In a fixed order, so that the order in which the blocks finish cannot change the bits.
    for moments, _ in sorted(parts, key=lambda part: (part[0].count, part[0].mean, part[0].var)):
        total.merge(moments)
    return total


def _column(block: Any, argument: str, name: str) -> Any:
    if name not in block.column_names:
        raise ValueError(f"{argument} is {name!r}, but some rows have only the columns {block.column_names}")
    column = block[name]
    return column.cast(column.type.value_type) if _arrow.types.is_dictionary(column.type) else column


def _rewards(block: Any, name: str) -> Any:
    """As float64. A null becomes NaN in NumPy."""
    column, types = _column(block, "rewards", name), _arrow.types
    numeric = types.is_floating, types.is_integer, types.is_decimal, types.is_boolean, types.is_null
    if not any(is_kind(column.type) for is_kind in numeric):
        raise TypeError(f"rewards: column {name!r} must hold one number a row, not {column.type}")
    return column.cast("float64", safe=False)


def _ids(block: Any, name: str) -> Any:
    """In one type for each kind of id, whatever width the file stores."""
    column, types = _column(block, "groups", name), _arrow.types
    if column.null_count:
        raise ValueError(f"groups: column {name!r} holds null, but every row needs an id")
    if types.is_integer(kind := column.type):
        return column if types.is_uint64(kind) else column.cast("int64")
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return column.cast("string")
    if kind == _arrow.uuid():
        return column.cast(kind.storage_type).cast("binary")
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return column.cast("binary")
    raise TypeError(f"groups: column {name!r} must hold integers, strings, bytes or UUIDs, not {kind}")
