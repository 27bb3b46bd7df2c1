"""The interface of stateset-rl-core 0.1.1: `import ppo_core.compat.stateset as stateset_rl_core`.

Names, arguments, defaults and results are that package's, and results are float64. Where it cuts or
pads unequal arrays, drops a strided view, takes an unknown baseline for the mean or passes NaN on,
these functions give the right result or a `ValueError`.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native
from .._convert import as_numbers
from .._native import compute_gae
from .._results import Floats

__version__ = "0.1.1"

__all__ = [
    "__version__",
    "apply_gspo_clipping",
    "batch_compute_gae",
    "clip_rewards_py",
    "compute_gae",
    "compute_group_advantages",
    "compute_gspo_importance_ratios",
    "compute_ppo_surrogate",
    "compute_reward_statistics",
    "normalize_rewards",
]

_Result = TypeVar("_Result")
_BASELINES = ("mean", "median", "min")
# It is added to a group's std, and a group with a std of at most this is not normalised.
_GROUP_EPS = 1e-8


def _doubles(name: str, value: Any, ndim: int = 1) -> NDArray[np.float64]:
    array = value if type(value) is np.ndarray and value.dtype == np.float64 else as_numbers(name, value)
    if array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D, but has shape {array.shape}")
    return array.astype(np.float64, copy=False)


def _renaming(call: Callable[[], _Result], **names: str) -> _Result:
    """Calls a kernel. Its errors use this module's names for the arguments."""
    try:
        return call()
    except (ValueError, TypeError) as error:
        raise type(error)(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))) from None


def compute_group_advantages(rewards: ArrayLike, baseline_type: str, normalize: bool) -> Floats:
    """The advantages of `[G, K]` rewards, as one flat array.

    `normalize` centres each group again, so that the baseline no longer matters, and divides by its std.
    """
    if baseline_type not in _BASELINES:
        raise ValueError(
            f"baseline_type must be one of {', '.join(map(repr, _BASELINES))}, not {baseline_type!r}"
        )
    table = _doubles("rewards", rewards, 2)
    baseline: Any = baseline_type
    size = 1 if table.shape[1] == 1 else None
    if not normalize:
        return _native.group_advantages(table, group_size=size, baseline=baseline, scale="none").ravel()
    advantages = _native.group_advantages(table, group_size=size, eps=_GROUP_EPS, ddof=0)
    # These have a root mean square of std / (std + eps), so one half tells whether std <= eps.
    squares = np.einsum("gk,gk->g", advantages, advantages)
    faint = (squares > 0) & (squares <= table.shape[1] / 4)
    if faint.any():
        advantages[faint] = _native.group_advantages(table[faint], baseline=baseline, scale="none")
    return advantages.ravel()


def batch_compute_gae(
    all_rewards: Sequence[ArrayLike],
    all_values: Sequence[ArrayLike],
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> list[Floats]:
    """`compute_gae` of each episode. The threads share the episodes."""
    if len(all_rewards) != len(all_values):
        raise ValueError(f"all_values has {len(all_values)} episodes, but all_rewards has {len(all_rewards)}")
    compute_gae([], [], gamma, gae_lambda)  # checks the options, should there be no episode
    episodes = list(zip(all_rewards, all_values, strict=True))
    try:
        return _native._batch_gae(episodes, gamma, gae_lambda)
    except (ValueError, TypeError):
        for i, episode in enumerate(episodes):
            names = {"rewards": f"all_rewards[{i}]", "values": f"all_values[{i}]"}
            _renaming(partial(compute_gae, *episode, gamma, gae_lambda), **names)
        raise


def normalize_rewards(
    rewards: ArrayLike,
    running_mean: float = 0.0,
    running_var: float = 1.0,
    count: int = 0,
    epsilon: float = 1e-8,
) -> tuple[Floats, float, float, int]:
    """Add rewards to running statistics. Returns them normalised, and the new mean, variance and count."""
    batch = _doubles("rewards", rewards)

    def normalize() -> tuple[Floats, float, float, int]:
        stats = _native.RunningStats.from_moments(running_mean, running_var, count)
        stats.update(batch)
        return stats.normalize(batch, eps=epsilon), stats.mean, stats.var, stats.count

    return _renaming(
        normalize, batch="rewards", x="rewards", mean="running_mean", var="running_var", eps="epsilon"
    )


def clip_rewards_py(rewards: ArrayLike, min_val: float, max_val: float) -> Floats:
    """Clamp rewards to `[min_val, max_val]`. A bound may be infinite, and so may a reward that one clamps."""
    batch, largest = _doubles("rewards", rewards), float(np.finfo(np.float64).max)
    low = -largest if min_val == -math.inf else min_val
    high = largest if max_val == math.inf else max_val

    def clip() -> Floats:
        try:
            return _native.clip_rewards(batch, low=low, high=high)
        except ValueError:
            _native.clip_rewards([], low=low, high=high)
            return _native.clip_rewards(np.clip(batch, min_val, max_val), low=low, high=high)

    return _renaming(clip, low="min_val", high="max_val")


def compute_gspo_importance_ratios(
    log_probs_new: ArrayLike, log_probs_old: ArrayLike, sequence_lengths: ArrayLike
) -> Floats:
    """`exp((new - old) / length)` of summed log-probabilities, unclamped; 1 for a length of 0."""
    new, old = _doubles("log_probs_new", log_probs_new), _doubles("log_probs_old", log_probs_old)
    lengths = _doubles("sequence_lengths", sequence_lengths)
    if (bad := np.flatnonzero(~np.isfinite(lengths) | (lengths < 0) | (lengths != np.floor(lengths)))).size:
        raise ValueError(
            f"sequence_lengths[{bad[0]}] is {lengths[bad[0]]}, but must be an integer of at least 0"
        )
    gaps = _renaming(
        lambda: _native.kl_estimate(new, old, lengths > 0, kind="k1"),
        logp="log_probs_new",
        ref_logp="log_probs_old",
        mask="sequence_lengths",
    )
    with np.errstate(over="ignore", under="ignore"):
        ratios: Floats = np.exp(gaps / np.maximum(lengths, 1))
    if (bad := np.flatnonzero(np.isinf(ratios))).size:
        raise ValueError(f"the ratio of log_probs_new[{bad[0]}] to log_probs_old[{bad[0]}] overflows float64")
    return ratios


def apply_gspo_clipping(
    ratios: ArrayLike, advantages: ArrayLike, clip_left: float = 3e-4, clip_right: float = 4e-4
) -> Floats:
    """`min(ratio * A, clamp(ratio) * A)`, with the band `[1 - clip_left, 1 + clip_right]`."""
    arrays = _doubles("ratios", ratios), _doubles("advantages", advantages)
    return _renaming(
        lambda: _native.clipped_surrogate(*arrays, clip_low=clip_left, clip_high=clip_right),
        clip_low="clip_left",
        clip_high="clip_right",
    )


def compute_ppo_surrogate(ratios: ArrayLike, advantages: ArrayLike, clip_epsilon: float = 0.2) -> Floats:
    """`min(ratio * A, clamp(ratio) * A)`, with the band `1 ± clip_epsilon`."""
    arrays = _doubles("ratios", ratios), _doubles("advantages", advantages)
    return _renaming(lambda: _native.clipped_surrogate(*arrays, clip=clip_epsilon), clip="clip_epsilon")


def compute_reward_statistics(rewards: ArrayLike) -> dict[str, float]:
    """The mean, std (ddof 0), min, max, median and count. No rewards give zeros, and no count."""
    batch = _doubles("rewards", rewards)
    summary = _renaming(lambda: _native.summarize(batch, ddof=0), x="rewards")
    statistics = {name: getattr(summary, name) for name in ("mean", "std", "min", "max", "median")}
    return statistics | {"count": float(summary.count)} if summary.count else statistics
