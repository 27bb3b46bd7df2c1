"""Takes a call's tensors to the host, and its results back to their device."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_host(
    function: str, arguments: Mapping[str, Any], differentiable: Collection[str] = ()
) -> tuple[dict[str, Any], torch.device]:
    """The arguments as a kernel takes them, and the device that its results belong on.

    A CPU tensor keeps its memory, whatever its strides and dtype.
    """
    host, device, owner = dict(arguments), torch.device("cpu"), None
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            continue
        # Detaching it here would drop a part of the caller's gradient without a word.
        if value.requires_grad and name not in differentiable and torch.is_grad_enabled():
            raise TypeError(
                f"{name} requires grad, but {function} gives it no gradient: pass {name}.detach()"
            )
        if value.is_meta:
            raise TypeError(f"{name} is on the meta device, and holds no numbers")
        if not value.is_cpu:
            if owner is not None and value.device != device:
                raise ValueError(f"{name} is on {value.device}, but {owner} is on {device}")
            device, owner = value.device, name
        host[name] = value.detach().cpu()
    return host, device


def to_device(result: Any, device: torch.device) -> Any:
    """The result with a tensor for each array. On the CPU, the tensor takes over the array's memory."""
    if isinstance(result, np.ndarray):
        return torch.from_numpy(result).to(device)
    if hasattr(result, "_make"):
        return result._make(to_device(part, device) for part in result)
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        return type(result)(**{name: to_device(value, device) for name, value in fields.items()})
    return result
