"""Rollout buffers for Stable-Baselines3's `rollout_buffer_class`, whose GAE is ppo_core's."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from torch import Tensor

from .._native import gae

__all__ = ["DictRolloutBuffer", "RolloutBuffer"]


def _estimate(buffer: Any, last_values: Tensor, dones: NDArray[Any]) -> None:
    # A truncated episode's bootstrap is in its last reward already, so every ending is a termination.
    buffer.advantages, buffer.returns = gae(
        buffer.rewards,
        buffer.values,
        terminated=np.concatenate([buffer.episode_starts[1:], np.reshape(dones, (1, -1))]),
        last_value=last_values.detach().cpu().float().numpy().ravel(),
        gamma=buffer.gamma,
        gae_lambda=buffer.gae_lambda,
    )


class RolloutBuffer(buffers.RolloutBuffer):  # type: ignore[misc, unused-ignore]
    """For every observation space but `Dict`."""

    def reset(self) -> None:
        if isinstance(self.observation_space, spaces.Dict):
            raise TypeError("Dict observations need ppo_core.integrations.sb3.DictRolloutBuffer")
        super().reset()

    def compute_returns_and_advantage(self, last_values: Tensor, dones: NDArray[Any]) -> None:
        _estimate(self, last_values, dones)


class DictRolloutBuffer(buffers.DictRolloutBuffer):  # type: ignore[misc, unused-ignore]
    """For `Dict` observations."""

    def compute_returns_and_advantage(self, last_values: Tensor, dones: NDArray[Any]) -> None:
        _estimate(self, last_values, dones)
