"""The trainer: collect a rollout, estimate advantages, update, and again."""

from __future__ import annotations

import copy
import functools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np
from numpy.typing import NDArray

from .._native import RunningStats, gae
from .._results import public
from . import _checkpoint
from ._checkpoint import PathLike
from ._checks import count, integer, optional, switch
from ._collector import evaluate
from ._episodes import Episodes, recent_means
from ._learner import NOISE, RESET, Architecture, Experience, Learner, UpdateStats
from ._progress import progress_bar
from ._rollout import NORMALIZED_LIMIT, Collected, Collector, Job
from ._settings import PPOSettings, Schedule, from_json, refuse_changes, refuse_unknown
from ._source import Source
from ._spaces import Spaces

_Arguments = ParamSpec("_Arguments")


def _refusing_a_policy_name(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Show the right call to those who write Stable-Baselines3's, which Python would merely refuse."""

    @functools.wraps(init)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if len(args) + ("env" in kwargs) > 2 or "policy" in kwargs:
            raise TypeError(
                "PPO takes the environment and then keywords, with no policy name: PPO(env, ...), as in "
                "PPO('CartPole-v1', net_arch=(64, 64)). Its networks are always MLPs"
            )
        init(*args, **kwargs)

    return checked


@public
@dataclass(frozen=True, kw_only=True)
class TrainingInfo(UpdateStats):
    """What a callback is told after each update."""

    num_timesteps: int
    episodes: int
    """The episodes that have ended in all of training."""
    mean_return: float | None
    """Of the last 100 of them, before any normalisation; None until one has ended."""
    mean_length: float | None
    episode_returns: tuple[float, ...]
    """Of those that ended in this rollout."""
    steps_per_second: float
    """Since `learn` was called."""


@public
class PPO:
    """Proximal policy optimisation on a Gymnasium environment, with MLP networks.

    `env` is an id, a function that makes one environment, an `Env`, a `VectorEnv` or Stable-Baselines3's
    `VecEnv`. The settings have that library's names and meanings. `norm_obs` and `norm_reward` are its
    `VecNormalize`. Any `critic_` setting gives the critic an optimiser of its own. `n_workers` processes
    share the `n_envs` environments; with `worker_backend="ray"` they are actors on a Ray cluster.
    """

    _source: Source | None
    _collector: Collector | None

    @_refusing_a_policy_name
    def __init__(
        self,
        env: Any,
        *,
        n_envs: int = 1,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        learning_rate: Schedule = 3e-4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: Schedule = 0.2,
        clip_range_vf: Schedule | None = None,
        clip_mode: str = "clamp",
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        target_kl: float | None = None,
        critic_learning_rate: Schedule | None = None,
        critic_n_epochs: int | None = None,
        critic_max_grad_norm: float | None = None,
        net_arch: Sequence[int] | Mapping[str, Sequence[int]] = (64, 64),
        activation: str = "tanh",
        log_std_init: float = 0.0,
        norm_obs: bool = False,
        norm_reward: bool = False,
        use_action_masks: bool = True,
        env_kwargs: Mapping[str, Any] | None = None,
        n_workers: int = 0,
        worker_backend: str = "process",
        seed: int | None = None,
        device: str = "cpu",
    ) -> None:
        given = PPOSettings.pick(locals())
        source = Source(env)
        settings = PPOSettings(**source.fit(given))
        collector = source.collector(settings)
        try:
            self._set_up(settings, collector.spaces, env if isinstance(env, str) else None)
        except BaseException:
            collector.close()
            raise
        self._source, self._collector = source, collector

    def _set_up(self, settings: PPOSettings, spaces: Spaces, env_id: str | None) -> None:
        self._settings, self._spaces, self._env_id = settings, spaces, env_id
        inputs, actions = spaces.observations.size, spaces.actions
        architecture = Architecture.of(settings, inputs, len(actions.low), actions.choices)
        self._learner = Learner(architecture, settings, settings.log_std_init)
        self._moments = {"observations": RunningStats((inputs,))} if settings.norm_obs else {}
        if settings.norm_reward:
            self._moments["returns"] = RunningStats()
        self._timesteps, self._episode_count = 0, 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=100)
        self._source, self._collector = None, None
        self._episodes = Episodes(settings.n_envs)

    @property
    def num_timesteps(self) -> int:
        """The environment steps that it has learned from."""
        return self._timesteps

    def learn(
        self,
        total_timesteps: int,
        *,
        callback: Callable[[TrainingInfo], object] | None = None,
        progress: bool | None = None,
    ) -> PPO:
        """Train for at least this many more steps, in whole rollouts.

        `callback(info)` runs after each update, and returning `False` stops. `progress=None` shows a
        bar on a terminal or in a notebook. After an error or Ctrl-C, the last whole update stands.
        """
        first, started = self._timesteps, time.perf_counter()
        goal = first + count("total_timesteps", total_timesteps)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one argument, not {type(callback).__name__}")
        self._settings.require()
        with progress_bar(optional(switch)("progress", progress), first, goal) as show:
            while self._timesteps < goal:
                try:
                    stats, ended = self._iterate(goal)
                except BaseException:
                    self.close()
                    raise
                mean_return, mean_length = recent_means(self._recent)
                show(self._timesteps, mean_return)
                if callback is None:
                    continue
                info = TrainingInfo(
                    **vars(stats),
                    num_timesteps=self._timesteps,
                    episodes=self._episode_count,
                    mean_return=mean_return,
                    mean_length=mean_length,
                    episode_returns=tuple(total for total, _ in ended),
                    steps_per_second=(self._timesteps - first) / (time.perf_counter() - started),
                )
                if (answer := callback(info)) is False or answer is np.False_:
                    break
        return self

    def _iterate(self, goal: int) -> tuple[UpdateStats, list[tuple[float, int]]]:
        """One rollout and one update. Nothing that is saved changes until both have succeeded."""
        learner, settings, moments = self._learner, self._settings, dict(self._moments)
        collected = self._collect()
        for envs in collected.restarted:
            self._episodes.abandon(envs)
        rollout = collected.rollout
        rewards = rollout.rewards
        if settings.norm_reward:
            rewards, moments["returns"] = self._episodes.scale_rewards(
                rollout, settings.gamma, moments["returns"]
            )
        if settings.norm_obs:
            moments["observations"] = copy.deepcopy(moments["observations"])
            for part in collected.seen:
                moments["observations"].merge(part)
        rows = np.flatnonzero(rollout.live[:-1])
        timesteps = self._timesteps + len(rows)
        state, stats = learner.update(
            self._experience(collected, rewards), rows, max(0.0, 1 - timesteps / goal)
        )
        ended = self._episodes.finish(rollout)
        learner.state, self._moments, self._timesteps = state, moments, timesteps
        self._episode_count += len(ended)
        self._recent.extend(ended)
        return stats, ended

    def _collect(self) -> Collected:
        learner, settings, updates = self._learner, self._settings, self._learner.state.updates
        if self._require_source().was_reset_elsewhere():
            self.close()
        if self._collector is None:
            self._collector = self._require_source().collector(settings)
            self._spaces.refuse_other(self._collector.spaces, "env")
        noise = learner.architecture.noise(learner.stream(NOISE, updates), settings.n_steps, settings.n_envs)
        seed = int(learner.stream(RESET, updates).integers(2**31)) if updates else learner.seed
        job = Job(
            learner.architecture, learner.state.parameters, noise, self._moments.get("observations"), seed
        )
        collected = self._collector.collect(job)
        if collected.rollout.live[:-1].any():
            return collected
        # A rollout of one step can be all filler. The step after a filler is live.
        again = self._collector.collect(job)
        return again._replace(seen=collected.seen + again.seen)

    def _experience(self, collected: Collected, rewards: NDArray[Any]) -> Experience:
        rollout, shape = collected.rollout, rewards.shape
        observations = rollout.observations.reshape(-1, self._spaces.observations.size)
        values = self._learner.values(observations).reshape(-1, shape[1])
        final_values = np.zeros(shape, np.float32)
        final_values[rollout.truncated] = self._learner.values(rollout.final_observations[rollout.truncated])
        advantages, returns = gae(
            rewards,
            values[:-1],
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            last_value=values[-1],
            final_values=final_values,
            mask=rollout.live[:-1],
            gamma=self._settings.gamma,
            gae_lambda=self._settings.gae_lambda,
        )
        return Experience(
            observations[: rewards.size],
            rollout.actions.reshape(rewards.size, -1),
            rollout.logp.ravel(),
            values[:-1].ravel(),
            advantages.ravel(),
            returns.ravel(),
            rollout.masks[:-1].reshape(rewards.size, -1) if collected.masked else None,
        )

    def _require_source(self) -> Source:
        if self._source is None:
            if self._env_id is None:
                raise ValueError("this policy was loaded without an environment: use PPO.load(path, env)")
            self._source = Source(self._env_id)
        return self._source

    def predict(
        self,
        observation: Any,
        state: object = None,
        episode_start: object = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[NDArray[Any], None]:
        """`(action, None)` for one observation, or `(actions, None)` for a batch.

        `state` and `episode_start` are for recurrent policies. They are taken, and not used, so that
        code written for Stable-Baselines3 runs. Calling it does not change what `learn` does.
        """
        if isinstance(state, bool):
            raise TypeError("predict's second argument is state: pass deterministic by name")
        observations, actions = self._spaces
        batch = observations.batch_shape(observation)
        rows: NDArray[Any] = np.empty((*batch, observations.size))
        observations.write(observation, rows)
        rows = rows.reshape(-1, observations.size)
        if not (finite := np.isfinite(rows)).all():
            row, column = np.argwhere(~finite)[0].tolist()
            where = [row, column] if batch else [column]
            raise ValueError(f"observation{where} is {rows[row, column]}, but must be finite")
        if self._settings.norm_obs:
            rows = self._moments["observations"].normalize(rows, clip=NORMALIZED_LIMIT)
        if action_masks is not None:
            action_masks = np.atleast_2d(actions.read_masks(action_masks, batch, "action_masks"))
        chosen, _ = self._learner.act(
            self._learner.state, rows, switch("deterministic", deterministic), action_masks
        )
        converted = actions.convert(chosen)
        return converted if batch else converted[0], None

    def evaluate(
        self, n_episodes: int = 10, *, deterministic: bool = True, seed: int | None = None
    ) -> NDArray[np.float64]:
        """The raw returns of whole episodes, with the normaliser frozen.

        They are played in a new environment. If `env` was an `Env` or a `VectorEnv` they are played in
        that, and training goes on from new episodes.
        """
        episodes, deterministic = integer(1)("n_episodes", n_episodes), switch("deterministic", deterministic)
        start = int(self._learner.sampler.integers(2**31)) if seed is None else count("seed", seed)
        source = self._require_source()
        if source.borrowed:
            self.close()
        with closing(source.envs(self._settings, 1)) as envs:
            self._spaces.refuse_other(envs.spaces, "env")
            return evaluate(
                envs, self._learner, self._moments.get("observations"), episodes, deterministic, start
            )

    def close(self) -> None:
        """End the workers and close the environments that it made. `learn` starts new ones."""
        collector, self._collector, self._episodes = self._collector, None, Episodes(self._settings.n_envs)
        if collector is not None:
            collector.close()

    def __enter__(self) -> PPO:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def save(self, path: PathLike) -> None:
        """Write everything but the environments' state to one safetensors file, atomically."""
        tensors, description = self._learner.save()
        for name, moments in self._moments.items():
            tensors |= {f"{name}.mean": np.asarray(moments.mean), f"{name}.var": np.asarray(moments.var)}
        description |= {
            "env": self._env_id,
            "spaces": self._spaces.to_json(),
            "timesteps": self._timesteps,
            "episodes": self._episode_count,
            "recent_episodes": list(self._recent),
            "normalizer_counts": {name: moments.count for name, moments in self._moments.items()},
        }
        _checkpoint.write(path, "PPO", tensors, description)

    @classmethod
    def load(cls, path: PathLike, env: Any = None, **settings: Any) -> PPO:
        """Read a checkpoint. `settings` replace the saved ones.

        Without `env` it can `predict`, and can `learn` and `evaluate` too if it was made from an id.
        """
        tensors, description = _checkpoint.read(path, "PPO")
        with _checkpoint.understanding(path):
            description["settings"].setdefault("worker_backend", "process")  # older files have none
            saved = PPOSettings(**from_json(description["settings"]))
            spaces, env_id = Spaces.from_json(description["spaces"]), description["env"]
        refuse_unknown(settings, vars(saved))
        source, merged = None if env is None else Source(env), vars(saved) | settings
        if source is not None:
            if source.borrowed:
                merged = source.fit(merged | {"n_envs": 1, "n_workers": 0, "env_kwargs": None} | settings)
            given_id = env if isinstance(env, str) else None
            if given_id != env_id:
                merged["env_kwargs"], env_id = settings.get("env_kwargs"), given_id
        if not merged["n_workers"] and "worker_backend" not in settings:
            merged["worker_backend"] = "process"
        chosen = PPOSettings(**merged)
        refuse_changes(saved, chosen)
        model = cls.__new__(cls)
        with _checkpoint.understanding(path):
            model._set_up(chosen, spaces, env_id)
            model._restore(tensors, description)
        if source is not None:
            model._source, model._collector = source, source.collector(chosen)
            try:
                spaces.refuse_other(model._collector.spaces, "env")
            except ValueError:
                model.close()
                raise
        return model

    def _restore(self, tensors: _checkpoint.Tensors, description: Mapping[str, Any]) -> None:
        self._learner.restore(tensors, description)
        for name, seen in description["normalizer_counts"].items():
            if name in self._moments:
                self._moments[name] = RunningStats.from_moments(
                    tensors[f"{name}.mean"], tensors[f"{name}.var"], seen
                )
        self._timesteps = count("timesteps", description["timesteps"])
        self._episode_count = count("episodes", description["episodes"])
        self._recent.extend((float(total), int(length)) for total, length in description["recent_episodes"])
