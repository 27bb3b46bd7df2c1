"""Arrays that stay on the GPU, and the choice of adapter.

A `GpuArray` among a kernel's inputs keeps its array results on the device, and the call does not wait.

>>> from ppo_core import gpu, whiten
>>> if gpu.available():
...     advantages = whiten(gpu.array([1.0, 2.0, 3.0]))
...     assert advantages.numpy().round(3).tolist() == [-1.0, 0.0, 1.0]
"""

from typing import Any, TypedDict

from numpy.typing import ArrayLike

from . import _native
from ._native import GpuArray

__all__ = [
    "Adapter",
    "GpuArray",
    "Memory",
    "adapters",
    "array",
    "available",
    "empty_cache",
    "memory",
    "synchronize",
    "use",
]


class Adapter(TypedDict):
    """A GPU under one graphics API, or a driver that imitates one."""

    index: int
    name: str
    backend: str
    driver: str
    software: bool


class Memory(TypedDict):
    """Bytes on the device: held by arrays, and kept for the next ones."""

    in_use: int
    cached: int


def _key(adapter: Any) -> str:
    if isinstance(adapter, dict) and "index" in adapter:
        adapter = adapter["index"]
    if isinstance(adapter, bool) or not (isinstance(adapter, str) or hasattr(adapter, "__index__")):
        raise TypeError(f"adapter must be an index, a part of a name or one of adapters(), not {adapter!r}")
    return str(adapter)


def available() -> bool:
    """Whether this process can use a GPU adapter. If not, `ppo_core.info()` says why."""
    return _native._gpu_available()


def adapters() -> list[Adapter]:
    """This machine's adapters, hardware first. The first is used unless `use` or `PPO_CORE_GPU` picks one."""
    return _native._gpu_adapters()


def use(adapter: int | str | Adapter) -> Adapter:
    """Pick the adapter for `device="gpu"` and new arrays, in all threads: by index, or by a part of its name.

    Arrays that exist stay where they are, and calls on them run there.
    """
    return _native._gpu_use(_key(adapter))


def array(x: ArrayLike | GpuArray, *, adapter: int | str | Adapter | None = None) -> GpuArray:
    """Copy a float32, integer or boolean array to the adapter in use, or to `adapter`.

    Lists of floats and 16-bit floats become float32; a float64 array is a TypeError. Of a `GpuArray`, the
    copy is free unless `adapter` is given.
    """
    if isinstance(x, GpuArray):
        if adapter is None:
            return x.reshape(x.shape)
        x = x.numpy()
    return _native._gpu_array(x, None if adapter is None else _key(adapter))


def synchronize() -> None:
    """Wait for all recorded work. A bad value that this thread's calls met is a ValueError."""
    _native._gpu_synchronize()


def memory() -> Memory:
    """The memory of the adapter in use. At most 1 GiB is kept for reuse."""
    counters = _native._gpu_counters()
    return {"in_use": counters["in_use"], "cached": counters["cached"]}


def empty_cache() -> None:
    """Wait for all recorded work, and give the memory that is kept for reuse back to the driver."""
    _native._gpu_empty_cache()
