"""Stable-Baselines3's `VecEnv` as a Gymnasium `VectorEnv`. It resets in the step that ends an episode."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv


class FromVecEnv(VectorEnv[Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._reset_infos: list[dict[str, Any]] = []

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.env.seed(seed)
        observations = self.env.reset()
        return observations, self._masks(self._note_resets())

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, dones, infos = self.env.step(actions)
        ended, starts = np.asarray(dones, bool), self._note_resets()
        truncated = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        finals = [info.get("terminal_observation") for info in infos]
        for i in np.flatnonzero(truncated):
            if finals[i] is None:
                raise ValueError(f"environment {i} was truncated, but its info has no 'terminal_observation'")
        # After an ending, `infos` is about the episode that is over.
        current = [start if done else info for start, done, info in zip(starts, ended, infos, strict=True)]
        return (
            observations,
            rewards,
            ended & ~truncated,
            truncated,
            {"final_obs": finals, **self._masks(current)},
        )

    def call(self, name: str, *args: Any) -> Any:
        return [self.env.has_attr(*args)] if name == "has_wrapper_attr" else self.env.env_method(name, *args)

    def was_reset_elsewhere(self) -> bool:
        """Whether another user, such as `evaluate_policy`, has reset it since our last call."""
        now = self.env.unwrapped.reset_infos
        return any(ours is not theirs for ours, theirs in zip(self._reset_infos, now, strict=False))

    def _note_resets(self) -> list[dict[str, Any]]:
        """The info of each environment's latest reset. Wrappers do not pass these on."""
        self._reset_infos = list(self.env.unwrapped.reset_infos)
        return self._reset_infos

    @staticmethod
    def _masks(infos: list[dict[str, Any]]) -> dict[str, Any]:
        masks = [info.get("action_mask") for info in infos]
        return {"action_mask": masks} if any(mask is not None for mask in masks) else {}
