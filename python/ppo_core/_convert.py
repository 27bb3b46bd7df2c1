"""Turns whatever is not a plain NumPy array of numbers into one. The extension calls this."""

import numbers
import sys
import uuid
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._dlpack import from_dlpack, is_on_host
from ._native import _label_ids


class Converted(NamedTuple):
    array: NDArray[Any]
    weak: bool = False
    """Its dtype was NumPy's guess, and says nothing about the precision that the caller wants."""
    bfloat: bool = False
    """It holds the bits of bfloat16 numbers, as uint16."""


def _refuse_hidden_state(name: str, value: Any) -> None:
    """Refuse what NumPy would convert with a loss: a mask, a gradient, another device."""
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{name} is a NumPy masked array: pass its .data, and ~getmaskarray(...) as mask")
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} requires grad: pass {name}.detach(), and continue from the result's grad")
    if not is_on_host(value):
        raise TypeError(f"{name} is on another device: pass {name}.cpu()")


def _asarray(name: str, value: Any) -> Converted:
    _refuse_hidden_state(name, value)
    is_tensor = hasattr(value, "__dlpack__")
    try:
        if not is_tensor or hasattr(value, "__array__"):
            try:
                array = np.asarray(value)
            except TypeError:
                if not is_tensor:
                    raise
            else:
                return Converted(array, weak=isinstance(value, list | tuple | range | int | float))
        array, bfloat = from_dlpack(value)
        return Converted(array, bfloat=bfloat)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def as_array(name: str, value: Any) -> Converted:
    """`value` as an array of numbers, without a copy where it has memory of its own."""
    converted = _asarray(name, value)
    array = converted.array
    if converted.weak and array.ndim > 1:
        for row in value:
            if not isinstance(row, list | tuple):
                _refuse_hidden_state(name, row)
    if array.dtype.name == "bfloat16":
        return converted._replace(array=array.view(np.uint16), bfloat=True)
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, numbers.Real | np.bool_):
                raise TypeError(f"{name} must hold real numbers, not {type(item).__name__}")
        try:
            return Converted(array.astype(np.float64), weak=True)
        except OverflowError as error:
            raise ValueError(f"{name} holds a number that is too large for float64") from error
    return converted


def as_numbers(name: str, value: Any) -> NDArray[Any]:
    """`value` as an array that NumPy can compute with."""
    array, _, bfloat = as_array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold real numbers")
    return (array.astype(np.uint32) << np.uint32(16)).view(np.float32) if bfloat else array


def as_flags(name: str, array: NDArray[Any]) -> NDArray[np.bool_]:
    """A boolean copy of numbers that are all 0 or 1."""
    flags: NDArray[np.bool_] = np.asarray(array != 0)
    if array.dtype != bool and (bad := flags & (array != 1)).any():
        where = np.argwhere(bad)[0].tolist()
        raise ValueError(f"{name}{where or ''} is {array[tuple(where)]}, but must be 0 or 1")
    return flags


def as_ids(name: str, value: Any) -> Converted:
    """Integers, strings or UUIDs, as integers that are equal where the ids are."""
    # Left to guess, NumPy would turn [1, "1"] into two equal strings.
    ids = np.array(value, dtype=object) if isinstance(value, list | tuple) else _asarray(name, value).array
    if ids.ndim == 0:
        advice = ": for groups of one size, pass group_size" if name == "groups" else ""
        raise ValueError(f"{name} must have an id for each sample, but is the single {value!r}{advice}")
    if ids.dtype.kind in "biuf":
        return Converted(ids)
    try:
        labels, types = _label_ids(ids.ravel().tolist())
    except TypeError as error:
        raise TypeError(f"{name} must hold integers, strings or UUIDs: {error}") from error
    _check_kinds(name, types)
    return Converted(labels.reshape(ids.shape))


def _check_kinds(name: str, types: set[type]) -> None:
    kinds = [numbers.Integral, str, bytes, uuid.UUID]
    if any(all(issubclass(one, kind) for one in types) for kind in kinds):
        return
    found = " and ".join(sorted(one.__name__ for one in types))
    mixed = any(issubclass(one, tuple(kinds)) for one in types)
    raise (ValueError if mixed else TypeError)(
        f"{name} must be all integers, all strings or all UUIDs, not {found}"
    )
