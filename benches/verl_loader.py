"""verl's own loss and advantage functions, and its trainer's module.

`import verl` pulls in Ray, transformers and Hydra, none of which the arithmetic uses. So `load` skips the
packages' `__init__` files, and the few names that the arithmetic's files import for annotations and
configuration get stand-ins. Every function that computes is verl's, unchanged, and is out of the reach of
`ppo_core.integrations.verl`. `load_trainer` is the plain import, with no stand-in.
"""

import importlib
import importlib.metadata
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


@dataclass
class ActorConfig:
    """Stands in for verl's class of this name, with the fields that its losses read."""

    clip_ratio: float = 0.2
    clip_ratio_low: float | None = None
    clip_ratio_high: float | None = None
    clip_ratio_c: float = 3.0
    global_batch_info: dict[str, Any] = field(default_factory=dict)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)


class Verl(NamedTuple):
    core_algos: ModuleType  # verl.trainer.ppo.core_algos
    torch_functional: ModuleType  # verl.utils.torch_functional


@cache
def load() -> Verl:
    """Import verl's arithmetic, leaving no stand-in behind in `sys.modules`."""
    root = Path(str(importlib.metadata.distribution("verl").locate_file("")))
    stand_ins: dict[str, dict[str, Any]] = {
        "omegaconf": {"DictConfig": dict},
        "transformers": {"PreTrainedTokenizer": object},
        "verl.utils.device": {"get_device_name": lambda: "cpu", "get_torch_device": None},
        "verl.workers.config": {"ActorConfig": ActorConfig},
    }
    for package in ("verl", "verl.trainer", "verl.trainer.ppo", "verl.utils", "verl.workers"):
        stand_ins[package] = {"__path__": [str(root.joinpath(*package.split(".")))]}

    # tensordict, which verl imports, must look for its own optional packages before the stand-ins exist.
    importlib.import_module("tensordict")
    displaced = _remove_modules()
    try:
        for name, attributes in stand_ins.items():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(attributes)
        groupwise = importlib.import_module("verl.utils.groupwise")
        vars(sys.modules["verl.utils"]).update(
            as_torch_index=groupwise.as_torch_index, group_mean_std=groupwise.group_mean_std
        )
        return Verl(
            importlib.import_module("verl.trainer.ppo.core_algos"),
            importlib.import_module("verl.utils.torch_functional"),
        )
    finally:
        _remove_modules()
        sys.modules.update(displaced)


def load_trainer() -> ModuleType:
    """`verl.trainer.ppo.ray_trainer`, which holds `compute_advantage`."""
    with quietly():
        return importlib.import_module("verl.trainer.ppo.ray_trainer")


@contextmanager
def quietly() -> Iterator[None]:
    """As it is imported, verl warns of each accelerator and GPU engine that it does not find."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _remove_modules() -> dict[str, ModuleType]:
    """Take out of `sys.modules`, and return, every module that `load` puts there."""
    names = [n for n in sys.modules if n in ("omegaconf", "transformers") or n.partition(".")[0] == "verl"]
    return {name: sys.modules.pop(name) for name in names}
