"""`ppo-core train` and `ppo-core evaluate`."""

import argparse
import inspect
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from ._checks import integer, number, switch
from ._config import CHECKS, read_file, read_value
from ._extras import require
from ._gif import record_episode
from ._ppo import PPO, TrainingInfo
from ._presets import PRESETS
from ._run import Run
from ._settings import PPOSettings

DEFAULT_STEPS = 100_000
REPORT_INTERVAL = 10.0  # seconds between lines of progress, where there is no terminal for a bar


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    train = commands.add_parser(
        "train",
        help="train PPO on a Gymnasium environment",
        description="Train PPO. Flags prevail over --config, and that over the environment's preset. "
        f"There are presets for {', '.join(PRESETS)}.",
        allow_abbrev=False,
    )
    train.set_defaults(run=_train)
    train.add_argument("env", metavar="ENV_ID", help="a Gymnasium id; module:Id-v0 imports the module first")
    train.add_argument(
        "--steps", metavar="N", help=f"steps in all (default: the preset's, or {DEFAULT_STEPS})"
    )
    train.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/ENV_ID)")
    existing = train.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on with the run in that folder")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in that folder")
    train.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings, and steps")
    train.add_argument("--no-preset", action="store_true", help="start from the defaults below")
    train.add_argument(
        "--save-every", type=float, default=60, metavar="SECONDS", help="between checkpoints (default: 60)"
    )
    group, defaults = train.add_argument_group("settings"), inspect.signature(PPO).parameters
    for setting in fields(PPOSettings):
        is_switch = setting.metadata["check"] is switch
        kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {"metavar": "X"}
        meaning = f"{setting.metadata['meaning']} (default: {defaults[setting.name].default})"
        group.add_argument(f"--{setting.name.replace('_', '-')}", help=meaning, **kind)

    evaluate = commands.add_parser("evaluate", help="play a trained policy and report its return")
    evaluate.set_defaults(run=_evaluate)
    evaluate.add_argument("path", type=Path, metavar="DIR", help="a run's folder, or a checkpoint")
    evaluate.add_argument("--episodes", type=int, default=20, metavar="N", help="how many (default: 20)")
    evaluate.add_argument("--seed", type=int, default=0, metavar="N", help="of the episodes (default: 0)")
    evaluate.add_argument("--stochastic", action="store_true", help="sample actions, as training does")
    evaluate.add_argument("--env", metavar="ENV_ID", help="play here, and not where it was trained")
    evaluate.add_argument("--gif", type=Path, metavar="FILE", help="record the first episode")


@contextmanager
def _reporting_type_errors() -> Iterator[None]:
    """While a model is made, a `TypeError` is an unsupported space or an argument that its task lacks."""
    try:
        yield
    except TypeError as error:
        raise ValueError(error) from error


def _train(options: argparse.Namespace) -> int:
    given = read_file(options.config) if options.config else {}
    given |= {
        name: read_value(name, value) for name in CHECKS if (value := getattr(options, name)) is not None
    }
    interval = number(0)("--save-every", options.save_every)
    for module in "gymnasium", "matplotlib", "tqdm":
        require(module, "ppo-core train")
    run = Run(options.out or Path("runs", re.sub(r"[^\w.-]", "_", options.env)))
    with _reporting_type_errors():
        model, steps = _resume(run, options.env, given) if options.resume else _start(run, options, given)
    with model:
        run.write_plan(options.env, steps)
        print(
            f"Training on {options.env} from step {model.num_timesteps:,} to {steps:,}, in {run.folder}",
            flush=True,
        )
        stopped_by = _learn(model, run, options.env, steps, interval)
    folder = shlex.quote(str(run.folder))
    if stopped_by and model.num_timesteps < steps:
        print(
            f"Stopped and saved at step {model.num_timesteps:,}. "
            f"To go on: ppo-core train {options.env} --out {folder} --resume"
        )
        return 128 + stopped_by
    print(f"Saved at step {model.num_timesteps:,}. To play it: ppo-core evaluate {folder}")
    return 0


def _start(run: Run, options: argparse.Namespace, given: dict[str, Any]) -> tuple[PPO, int]:
    if (files := run.files()) and not options.overwrite:
        raise ValueError(
            f"{run.folder} already holds a run ({files[0].name}): pass --resume to go on with it, "
            "--overwrite to replace it, or another --out"
        )
    settings = ({} if options.no_preset else PRESETS.get(options.env, {})) | given
    steps = settings.pop("steps", DEFAULT_STEPS)
    model = PPO(options.env, **settings)
    # Only now, when the new run is known to start, does the old one go.
    for file in files:
        file.unlink()
    model.save(run.checkpoint)
    return model, steps


def _resume(run: Run, env: str, given: dict[str, Any]) -> tuple[PPO, int]:
    planned_env, planned_steps = run.read_plan()
    if env != planned_env:
        raise ValueError(f"the run in {run.folder} is on {planned_env}, not on {env}")
    steps = given.pop("steps", planned_steps)
    return PPO.load(run.checkpoint, env, **given), steps


@contextmanager
def _catching_stops() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM. The first waits for the end of the update, and a second does not."""
    caught: list[int] = []

    def catch(stop: int, frame: object) -> None:
        caught.append(stop)
        if len(caught) > 1:
            raise KeyboardInterrupt

    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {stop: signal.signal(stop, catch) for stop in stops}
    try:
        yield caught
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)


def _learn(model: PPO, run: Run, env: str, steps: int, interval: float) -> int | None:
    """Train, and save however it ends. Returns the signal that stopped it, if one did."""
    saved = reported = time.monotonic()
    has_bar = sys.stderr.isatty()
    with _catching_stops() as stops, run.log(model.num_timesteps) as record:

        def after_update(info: TrainingInfo) -> bool:
            nonlocal saved, reported
            record(info)
            now, last = time.monotonic(), bool(stops) or info.num_timesteps >= steps
            if now - saved >= interval:
                model.save(run.checkpoint)
                saved = now
            if not has_bar and (last or now - reported >= REPORT_INTERVAL):
                mean = "none yet" if info.mean_return is None else f"{info.mean_return:.1f}"
                print(
                    f"step {info.num_timesteps:,}: return {mean}, {info.steps_per_second:,.0f} steps/s",
                    flush=True,
                )
                reported = now
            return not stops

        try:
            model.learn(max(0, steps - model.num_timesteps), callback=after_update, progress=has_bar)
        except KeyboardInterrupt:
            stops.append(signal.SIGINT)
        finally:
            model.save(run.checkpoint)
            run.plot(env)
    return stops[0] if stops else None


def _evaluate(options: argparse.Namespace) -> int:
    path = Run(options.path).checkpoint if options.path.is_dir() else options.path
    if not path.exists():
        raise ValueError(f"there is no checkpoint at {path}")
    episodes, deterministic = integer(1)("--episodes", options.episodes), not options.stochastic
    with _reporting_type_errors():
        model = PPO.load(path, options.env, n_envs=1, n_workers=0, device="cpu")
    with model:
        if model._env_id is None:
            raise ValueError(f"{path} was not trained from an environment id: pass one as --env")
        returns = model.evaluate(episodes, deterministic=deterministic, seed=options.seed)
        print(
            f"{model._env_id}: mean return {returns.mean():.1f} ± {returns.std():.1f} "
            f"over {episodes} episodes (from {returns.min():.1f} to {returns.max():.1f}), "
            f"after {model.num_timesteps:,} steps of training"
        )
        if options.gif:
            kwargs = model._settings.env_kwargs or {}
            steps = record_episode(
                path, model._env_id, kwargs, options.gif, deterministic=deterministic, seed=options.seed
            )
            print(f"Recorded {steps} steps in {options.gif}")
    return 0
