"""Gymnasium environments behind one way of stepping, which writes into a `Rollout`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._extras import require
from ._rollout import Rollout
from ._spaces import Spaces


class Envs:
    """`count` environments, numbered from `first`."""

    def __init__(self, spaces: Spaces, count: int, first: int, use_masks: bool) -> None:
        self.spaces, self.count, self.first = spaces, count, first
        self.may_mask = use_masks and spaces.actions.choices is not None
        self.masked = False
        """Whether they offer action masks; known after `reset`."""
        self.steps = 0

    def reset(self, seed: int, rollout: Rollout) -> None:
        """Write the first row of `observations`, `masks` and `live`."""
        raise NotImplementedError

    def step(self, actions: NDArray[Any], rollout: Rollout, t: int) -> None:
        """Write step `t` and what follows it. The flags must be as `Rollout.carry_over` leaves them."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the environments that were made here."""

    def fault(self, env: int | None, cause: object, step: int | None = None) -> ValueError:
        step = self.steps if step is None else step
        who = "the vector environment" if env is None else f"environment {self.first + env}"
        return ValueError(f"{who}, at {f'step {step}' if step else 'its first reset'}: {cause}")

    def refuse_not_finite(self, rollout: Rollout, steps: int) -> None:
        """Name the first NaN or infinity in the rollout's latest `steps` steps, which are its first."""
        cut = rollout.truncated[:steps, :, None]
        arrays = [
            ("observation", 0, rollout.observations[: steps + 1]),
            ("reward", 1, rollout.rewards[:steps]),
            (
                "final observation",
                1,
                np.where(cut, rollout.final_observations[:steps], 0) if cut.any() else cut,
            ),
        ]
        found = []
        for name, lag, array in arrays:
            if not (finite := np.isfinite(array)).all():
                t, env, *rest = where = np.argwhere(~finite)[0].tolist()
                found.append(
                    (t + lag, env, f"{name}{rest or ''} is {array[tuple(where)]}, but must be finite")
                )
        if found:
            t, env, cause = min(found)
            raise self.fault(env, cause, self.steps - steps + t) from None

    def observe(self, observation: Any, out: NDArray[Any], env: int | None = None) -> None:
        try:
            self.spaces.observations.write(observation, out)
        except ValueError as error:
            raise self.fault(env, error) from None

    def write_mask(self, mask: Any, rollout: Rollout, t: int, env: int) -> None:
        if mask is None:
            raise self.fault(env, "it gave an action mask at its first reset, but none now")
        try:
            rollout.masks[t, env] = self.spaces.actions.read_masks(mask, (), "the action mask")
        except ValueError as error:
            raise self.fault(env, error) from None


class EnvList(Envs):
    """Single environments, stepped in turn and reset as soon as they end."""

    def __init__(self, envs: Sequence[Any], first: int, use_masks: bool) -> None:
        spaces = [Spaces.of(env.observation_space, env.action_space) for env in envs]
        for i, other in enumerate(spaces):
            spaces[0].refuse_other(other, f"environment {first + i}")
        super().__init__(spaces[0], len(envs), first, use_masks)
        self.envs, self.closing = envs, ExitStack()

    def reset(self, seed: int, rollout: Rollout) -> None:
        self.steps, rollout.live[0] = 0, True
        starts = [env.reset(seed=seed + self.first + i) for i, env in enumerate(self.envs)]
        if not all(
            isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict) for start in starts
        ):
            raise TypeError("the environment's reset must return (observation, info), as Gymnasium's does")
        masks = (self._mask(env, info) for env, (_, info) in zip(self.envs, starts, strict=True))
        self.masked = self.may_mask and any(mask is not None for mask in masks)
        for i, (observation, info) in enumerate(starts):
            self.observe(observation, rollout.observations[0, i], i)
            if self.masked:
                self.write_mask(self._mask(self.envs[i], info), rollout, 0, i)

    def step(self, actions: NDArray[Any], rollout: Rollout, t: int) -> None:
        self.steps += 1
        rewards, observations = rollout.rewards[t], rollout.observations[t + 1]
        # Environments check a Python integer much faster than a NumPy one.
        each = actions.tolist() if self.spaces.actions.kind == "Discrete" else actions
        for i, env in enumerate(self.envs):
            observation, reward, terminated, truncated, info = env.step(each[i])
            try:
                rewards[i] = reward
            except (TypeError, ValueError):
                raise self.fault(i, f"reward must be one number, not {reward!r}") from None
            if terminated:
                rollout.terminated[t, i] = True
                observation, info = env.reset()
            elif truncated:
                rollout.truncated[t, i] = True
                self.observe(observation, rollout.final_observations[t, i], i)
                observation, info = env.reset()
            self.observe(observation, observations[i], i)
            if self.masked:
                self.write_mask(self._mask(env, info), rollout, t + 1, i)

    def close(self) -> None:
        self.closing.close()

    @staticmethod
    def _mask(env: Any, info: dict[str, Any]) -> Any:
        if env.has_wrapper_attr("action_masks"):
            return env.get_wrapper_attr("action_masks")()
        return info.get("action_mask")


class Vector(Envs):
    """A `VectorEnv`, in any of the three autoreset modes."""

    def __init__(self, env: Any, use_masks: bool) -> None:
        spaces = Spaces.of(env.single_observation_space, env.single_action_space)
        super().__init__(spaces, env.num_envs, 0, use_masks)
        # Some versions of Gymnasium share one `metadata` among vector environments of different modes.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(
                "the vector environment does not say how it resets: set its metadata['autoreset_mode'] "
                "to a gymnasium.vector.AutoresetMode"
            )
        self.env, self.mode = env, require("gymnasium.vector", "PPO").AutoresetMode(mode).name
        can_call = self.may_mask and hasattr(env.unwrapped, "call")
        self.has_method = can_call and all(env.unwrapped.call("has_wrapper_attr", "action_masks"))

    def reset(self, seed: int, rollout: Rollout) -> None:
        self.steps, rollout.live[0] = 0, True
        observations, info = self.env.reset(seed=seed)
        self.masked = self.may_mask and (self.has_method or "action_mask" in info)
        self.observe(observations, rollout.observations[0])
        self._mask(info, rollout, 0, rollout.live[0])

    def step(self, actions: NDArray[Any], rollout: Rollout, t: int) -> None:
        self.steps += 1
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if not np.shape(rewards) == np.shape(terminated) == np.shape(truncated) == (self.count,):
            raise self.fault(None, f"rewards, terminations and truncations must have shape ({self.count},)")
        rollout.rewards[t], following = rewards, rollout.observations[t + 1]
        self.observe(observations, following)
        ended = np.logical_or(terminated, truncated)
        informed = rollout.live[t + 1]
        if ended.any():
            rollout.terminated[t] = terminated
            rollout.truncated[t] = cut = ended & ~rollout.terminated[t]
            if self.mode == "SAME_STEP":
                if cut.any() and "final_obs" not in info:
                    raise self.fault(None, "its autoreset mode is same-step, but info has no 'final_obs'")
                for i in np.flatnonzero(cut):
                    self.observe(info["final_obs"][i], rollout.final_observations[t, i])
            else:
                rollout.final_observations[t, cut] = following[cut]
            if self.mode == "NEXT_STEP":
                # The action taken on these is thrown away, so they need only be harmless.
                rollout.live[t + 1, ended], following[ended], rollout.masks[t + 1, ended] = False, 0, True
            elif self.mode == "DISABLED":
                self._mask(info, rollout, t + 1, ~ended)
                observations, info = self.env.reset(options={"reset_mask": ended.copy()})
                informed, fresh = ended, np.empty_like(following)
                self.observe(observations, fresh)
                following[ended] = fresh[ended]
        self._mask(info, rollout, t + 1, informed)

    def _mask(self, info: dict[str, Any], rollout: Rollout, t: int, wanted: NDArray[np.bool_]) -> None:
        if self.masked:
            masks = self.env.unwrapped.call("action_masks") if self.has_method else info.get("action_mask")
            for i in np.flatnonzero(wanted).tolist():
                self.write_mask(None if masks is None else masks[i], rollout, t, i)


def make_envs(make: Callable[[], Any], first: int, count: int, use_masks: bool) -> Envs:
    gym = require("gymnasium", "PPO")
    with ExitStack() as closing:
        envs: list[Any] = []
        for _ in range(count):
            env = make()
            if not isinstance(env, gym.Env):
                raise TypeError(f"env must return one gymnasium.Env, not {type(env).__name__}")
            if any(env.unwrapped is other.unwrapped for other in envs):
                raise ValueError("env returned the same environment twice: it must make a new one each time")
            closing.callback(env.close)
            envs.append(env)
        made = EnvList(envs, first, use_masks)
        made.closing = closing.pop_all()
        return made
