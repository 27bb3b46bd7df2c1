"""Statistics that are kept from call to call."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _combine, _native
from ._tensors import to_device, to_host


def combine_stats(results: Iterable[Any]) -> Any:
    """`ppo_core.combine_stats` for results whose loss is a tensor. Its own `loss` is a number, for logs."""
    if isinstance(results, Iterable):
        results = [
            dataclasses.replace(part, loss=part.loss.item())
            if isinstance(getattr(part, "loss", None), Tensor)
            else part
            for part in results
        ]
    return _combine.combine_stats(results)


class RunningStats:
    """`ppo_core.RunningStats` for tensors. `mean` and `var` are float64 tensors on the CPU."""

    __module__ = "ppo_core.torch"

    def __init__(self, shape: int | Sequence[int] = ()) -> None:
        self._stats = _native.RunningStats(shape)

    @classmethod
    def from_moments(cls, mean: Any, var: Any, count: int) -> RunningStats:
        """The statistics of `count` samples with this mean and variance."""
        host, _ = to_host("from_moments", {"mean": mean, "var": var, "count": count})
        made = cls()
        made._stats = _native.RunningStats.from_moments(**host)
        return made

    def update(self, batch: Any, mask: Any = None) -> None:
        """Take in a batch. One that is refused changes nothing."""
        self._stats.update(**to_host("update", {"batch": batch, "mask": mask})[0])

    def merge(self, other: RunningStats | _native.RunningStats) -> None:
        """Take in what `other` has seen."""
        self._stats.merge(other._stats if isinstance(other, RunningStats) else other)

    def normalize(self, x: Any, *, center: bool = True, clip: float | None = None, eps: float = 1e-8) -> Any:
        """`(x - mean) / sqrt(var + eps)`, on the device of `x`."""
        host, device = to_host("normalize", {"x": x, "center": center, "clip": clip, "eps": eps})
        return to_device(self._stats.normalize(**host), device)

    def __copy__(self) -> RunningStats:
        return self.from_moments(self._stats.mean, self._stats.var, self.count)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stats.shape

    @property
    def mean(self) -> Tensor:
        return torch.tensor(self._stats.mean, dtype=torch.float64, device="cpu")

    @property
    def var(self) -> Tensor:
        return torch.tensor(self._stats.var, dtype=torch.float64, device="cpu")

    @property
    def count(self) -> int:
        return self._stats.count
