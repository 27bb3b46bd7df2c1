"""The folder of one run of `ppo-core train`."""

import csv
import importlib.util
import io
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path

from ._checkpoint import replace_file, understanding
from ._checks import count
from ._extras import require
from ._ppo import TrainingInfo

FORMAT = 1
_FIRST = ["num_timesteps", "mean_return", "mean_length", "episodes", "steps_per_second"]
COLUMNS = _FIRST + [one.name for one in fields(TrainingInfo) if one.name not in [*_FIRST, "episode_returns"]]


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = folder / "run.json"
        self.checkpoint = folder / "checkpoint.safetensors"
        self.metrics = folder / "metrics.csv"
        self.curve = folder / "curve.png"
        self.board = folder / "tensorboard"

    def files(self) -> list[Path]:
        """Those of a run's files that exist."""
        own = [
            self.plan,
            self.checkpoint,
            self.metrics,
            self.curve,
            *self.board.glob("events.out.tfevents.*"),
        ]
        return [file for file in own if file.exists()]

    def write_plan(self, env: str, steps: int) -> None:
        replace_file(self.plan, json.dumps({"format": FORMAT, "env": env, "steps": steps}).encode() + b"\n")

    def read_plan(self) -> tuple[str, int]:
        """The environment's id, and the steps that the schedules run over."""
        if not (self.plan.exists() and self.checkpoint.exists()):
            raise ValueError(f"{self.folder} holds no run to resume: give its folder as --out")
        with understanding(self.plan):
            plan = json.loads(self.plan.read_bytes())
            if count("format", plan["format"]) <= FORMAT:
                if not isinstance(plan["env"], str):
                    raise TypeError(f"env must be an environment's id, not {plan['env']!r}")
                return plan["env"], count("steps", plan["steps"])
        raise ValueError(f"{self.plan} was written by a newer ppo_core: upgrade it")

    def _rows(self) -> list[dict[str, str]]:
        """The rows of `metrics.csv`, but for a last one that a crash cut short."""
        lines = self.metrics.read_text("utf-8-sig").splitlines(keepends=True) if self.metrics.exists() else []
        try:
            rows = list(csv.DictReader(lines))
        except csv.Error as error:
            raise ValueError(error) from None
        return rows[:-1] if rows and not lines[-1].endswith("\n") and None in rows[-1].values() else rows

    def _keep_rows(self, steps_done: int) -> None:
        table = csv.DictWriter(text := io.StringIO(), COLUMNS, lineterminator="\n")
        table.writeheader()
        try:
            with understanding(self.metrics):
                table.writerows(row for row in self._rows() if int(row["num_timesteps"]) <= steps_done)
        except ValueError as error:
            raise ValueError(
                f"{error}. If it was edited, or saved by a spreadsheet, move it away: "
                "the run resumes without it"
            ) from error
        replace_file(self.metrics, text.getvalue().encode())

    @contextmanager
    def log(self, steps_done: int) -> Iterator[Callable[[TrainingInfo], None]]:
        """Yields a function that records an update. Rows from beyond the checkpoint are dropped."""
        self._keep_rows(steps_done)
        with ExitStack() as stack:
            file = stack.enter_context(self.metrics.open("a", buffering=1, newline="", encoding="utf-8"))
            table, board = csv.writer(file, lineterminator="\n"), None
            if importlib.util.find_spec("tensorboard"):
                board = require("tensorboard.summary", "TensorBoard").Writer(str(self.board))
                stack.callback(board.close)

            def record(info: TrainingInfo) -> None:
                row = {name: getattr(info, name) for name in COLUMNS}
                table.writerow(row.values())
                for name in COLUMNS[1:]:
                    if board is not None and row[name] is not None:
                        board.add_scalar(name, float(row[name]), info.num_timesteps)

            yield record

    def curve_points(self) -> list[tuple[int, float]]:
        """The steps and the mean return of each update that has one."""
        with understanding(self.metrics):
            rows = [row for row in self._rows() if row["mean_return"]]
            return [(int(row["num_timesteps"]), float(row["mean_return"])) for row in rows]

    def plot(self, title: str) -> None:
        figure = require("matplotlib.figure", "the learning curve").Figure(
            figsize=(7, 4), layout="constrained"
        )
        points, axes = self.curve_points(), figure.subplots()
        axes.plot([steps for steps, _ in points], [mean for _, mean in points])
        axes.set(title=title, xlabel="steps", ylabel="mean return of the last 100 episodes")
        axes.grid(alpha=0.3)
        figure.savefig(image := io.BytesIO(), format="png", dpi=120)
        replace_file(self.curve, image.getvalue())
