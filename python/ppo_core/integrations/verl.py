"""verl's GAE and GRPO advantage steps, computed by ppo_core. Importing this module changes nothing.

verl's `compute_advantage` skips its estimator registry for these two, and looks them up in `core_algos` at
each call. So `enable` replaces them there, and in the registry for trainers that do use it.
"""

import functools
import inspect
import logging
import math
import os
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .. import torch as kernels

__all__ = [
    "compute_gae_advantage_return",
    "compute_grpo_outcome_advantage",
    "disable",
    "enable",
    "is_enabled",
]

_VARIABLE, _PLUGIN = "VERL_USE_EXTERNAL_MODULES", "ppo_core.integrations.verl_plugin"
_WHITENING_EPS = 1e-8

_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)  # verl holds the root logger at WARNING
_originals: dict[str, Callable[..., Any]] = {}
_announced: set[str] = set()


def compute_gae_advantage_return(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: Any, lam: Any
) -> tuple[Tensor, Tensor]:
    """verl's function of this name: whitened advantages, and returns. Both are 0 where masked."""
    _announce("gae")
    with torch.no_grad():
        advantages, returns = kernels.token_gae(
            token_level_rewards, values, response_mask, gamma=gamma, gae_lambda=lam
        )
        live, moments = response_mask.bool(), kernels.RunningStats()
        moments.update(advantages, live)
        if moments.count < 2:
            raise ValueError(f"response_mask keeps {moments.count} tokens, but whitening needs at least 2")
        # verl divides by sqrt(var + 1e-8), and `whiten` by std + eps.
        var = moments.var.item() * moments.count / (moments.count - 1)
        eps = _WHITENING_EPS / (math.sqrt(var + _WHITENING_EPS) + math.sqrt(var))
        dtype = _result_type(token_level_rewards, values, response_mask)
        return kernels.whiten(advantages, live, eps=eps).to(dtype), returns.to(dtype)


def compute_grpo_outcome_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = 1e-6,
    norm_adv_by_std_in_grpo: bool = True,
    config: Any = None,
) -> tuple[Tensor, Tensor]:
    """verl's function of this name: each response's advantage on each of its tokens, twice."""
    _announce("grpo")
    if token_level_rewards.ndim != 2 or response_mask.shape != token_level_rewards.shape:
        raise ValueError(
            f"token_level_rewards has shape {tuple(token_level_rewards.shape)} and response_mask "
            f"{tuple(response_mask.shape)}, but both must have the same [B, T]"
        )
    with torch.no_grad():
        scores = token_level_rewards.sum(
            -1, dtype=torch.promote_types(token_level_rewards.dtype, torch.float32)
        )
        groups = kernels.group_stats(scores, index)
        options: dict[str, Any] = {"eps": epsilon} if norm_adv_by_std_in_grpo else {"scale": "none"}
        advantages = kernels.group_advantages(scores, groups.index, **options)
        # verl gives a group of one response a mean of 0 and a std of 1.
        alone = scores / (1 + epsilon) if norm_adv_by_std_in_grpo else scores
        advantages = torch.where(groups.count[groups.index] == 1, alone, advantages)
        advantages = advantages.to(_result_type(token_level_rewards, response_mask))[:, None] * response_mask
        return advantages, advantages


_OURS: dict[str, Callable[..., Any]] = {
    "gae": compute_gae_advantage_return,
    "grpo": compute_grpo_outcome_advantage,
}


def enable() -> None:
    """Make verl use these functions: in this process, and in the Ray job that its launcher starts next.

    verl's trainer runs in a Ray actor, so call this before `run_ppo`, or else inside that actor.
    """
    import ray

    _replace()
    if ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE:
        warnings.warn(
            "Ray is running already, so enable() reaches this process but not verl's trainer in its actor. "
            f"Call it before Ray starts, or give ray.init {_VARIABLE}={_PLUGIN} in runtime_env['env_vars']",
            RuntimeWarning,
            stacklevel=2,
        )
    # verl's launcher leaves a variable out of the job's environment if its own process has it.
    variables = os.environ if _VARIABLE in os.environ else _job_variables()
    variables[_VARIABLE] = ",".join([*_other_modules(variables), _PLUGIN])


def disable() -> None:
    """Give verl its own functions back: in this process, and in the jobs that it starts from now on."""
    _install(_originals)
    _originals.clear()
    _announced.clear()
    for variables in os.environ, _job_variables():
        if others := _other_modules(variables):
            variables[_VARIABLE] = ",".join(others)
        else:
            variables.pop(_VARIABLE, None)


def is_enabled() -> bool:
    """Whether verl uses these functions in this process."""
    return bool(_originals)


def _replace() -> None:
    from verl.trainer.ppo import core_algos

    if _originals:
        return
    theirs = {name: getattr(core_algos, ours.__name__) for name, ours in _OURS.items()}
    for name, ours in _OURS.items():
        # Older versions lack the last arguments. One that we do not know might change the result.
        found, known = (list(inspect.signature(function).parameters) for function in (theirs[name], ours))
        if found != known[: len(found)]:
            raise RuntimeError(f"this verl's {ours.__name__} takes {found}, but ppo_core's takes {known}")
    _install(_OURS)
    _originals.update(theirs)


def _install(functions: dict[str, Callable[..., Any]]) -> None:
    from verl.trainer.ppo import core_algos

    for name, function in functions.items():
        setattr(core_algos, _OURS[name].__name__, function)
        core_algos.ADV_ESTIMATOR_REGISTRY[name] = function


def _job_variables() -> MutableMapping[str, str]:
    """The environment variables that verl's launcher gives every actor of its job, on any node."""
    from verl.trainer.constants_ppo import PPO_RAY_RUNTIME_ENV

    variables: MutableMapping[str, str] = PPO_RAY_RUNTIME_ENV["env_vars"]
    return variables


def _other_modules(variables: MutableMapping[str, str]) -> list[str]:
    return [module for module in variables.get(_VARIABLE, "").split(",") if module not in ("", _PLUGIN)]


def _announce(name: str) -> None:
    """One line in the trainer's log, as the proof that the opt-in reached it."""
    if _originals and name not in _announced:
        _announced.add(name)
        _log.info("ppo_core computes verl's %s advantages", name.upper())


def _result_type(*tensors: Tensor) -> Any:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return dtype if dtype.is_floating_point else torch.float32
