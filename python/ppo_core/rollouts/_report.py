"""`report`, which tells what a run's rewards are teaching."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from json import JSONEncoder
from pathlib import Path
from typing import Any

from .._choices import Missing, Normalize
from .._files import PathLike, replace_files
from ._database import library, open_database
from ._findings import findings
from ._measure import measure
from ._notes import Notes, listed
from ._options import Columns, as_paths, finite, given_path, kernel_options
from ._output import check_target
from ._page import page, template
from ._paths import File, find_files
from ._plots import MOST_POINTS, plots
from ._run import note_oddities, open_run, read_run
from ._samples import Samples, texts_to_keep
from ._summary import binned, summarize

_on_one_line = JSONEncoder(allow_nan=False).encode


def report(
    paths: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    json: PathLike | None = None,
    group: str | Sequence[str] | None = None,
    group_size: int | None = None,
    reward: str | None = None,
    graders: Mapping[str, float] | Sequence[str] | None = None,
    step: str | None = None,
    missing: Missing = "zero",
    tolerance: float = 0.0,
    normalize: Normalize | None = None,
    prompt: str | None = None,
    response: str | None = None,
    solved_by: str | None = None,
    solved_at: float | None = None,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Tell what a run's rewards are teaching, from the files that its trainer wrote.

    verl's and TRL's files need only `paths`. Others need `group` or `group_size`, and `reward` or `graders`.
    Whatever is left out of the input gets a `RolloutWarning`. A bad row is a `ValueError` with its line.

    Parameters
    ----------
    paths : path, or a list of paths
        The files to read, or folders or patterns that hold them. They are JSONL, Parquet or CSV.
    out : path, optional
        Where to write the HTML page. By default there is no page.
    json : path, optional
        Where to write the summary as JSON.
    group : str, or a list of str, optional
        The columns whose values, as text, are a group's id. `"info.index"` names a key inside a column.
    group_size : int, optional
        The number of consecutive rows of a step that make a group, for files that have no ids.
    reward : str, optional
        The column of rewards.
    graders : dict, or a list of str, optional
        Each grader's column and its weight, in place of `reward`. With a list, every weight is 1.
    step : str, optional
        The column of steps, which groups never span. The default is `step` or `global_step`, if there is
        one, and `""` means that the rows have no steps.
    missing : {"zero", "group_mean", "skip"}
        What a missing score means: it counts as 0, it counts as the grader's mean in the group, or its
        response is left out.
    tolerance : float
        A group whose rewards span no more than this is flat.
    normalize : {"sum", "each"}, optional
        Whether to take the advantages of the graders' weighted sum, or of each grader before the sum. The
        default is "sum", unless TRL's logged advantages show otherwise.
    prompt : str, optional
        The column of prompts, as text or chat messages. A usual name, such as `prompt` or `input`, is found.
    response : str, optional
        The column of responses. A usual name, such as `completion` or `output`, is found.
    solved_by : str, optional
        The column that says whether a response is right. The default is a grader with a name like `correct`
        or `acc`, or else the reward.
    solved_at : float, optional
        The least value that is right. The default is 1, or the highest value if that is 2 or more.
    progress : bool, optional
        Whether to show a progress bar. By default there is one on a terminal or in a notebook.

    Returns
    -------
    dict
        The summary, as it is written to `json`: `format`, `rows`, `groups`, `flat_groups`, `steps`,
        `findings` and more. The manual's page on rollout files lists every key.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("run.csv").write_text("task,reward\\na,1\\na,0\\nb,1\\nb,1\\n")
    >>> summary = report("run.csv", "report.html", group="task", reward="reward")
    >>> summary["groups"], summary["flat_groups"], summary["pass_at_k"]
    (2, 1, {'1': 0.75, '2': 1.0})
    """
    names = {"reward": reward, "step": step, "prompt": prompt, "response": response, "solved_by": solved_by}
    asked = Columns.checked(group, group_size, graders, **names)
    kernel_options(missing=missing, tolerance=tolerance, normalize="sum" if normalize is None else normalize)
    solved_at = None if solved_at is None else finite("solved_at", solved_at)
    given, notes = as_paths(paths), Notes()
    library("duckdb")
    # Its import can wait, but not the news that it is missing.
    if out is not None and not find_spec("jinja2"):
        library("jinja2")
    files = find_files(given, notes)
    targets = _targets({"out": out, "json": json}, files)

    with open_database(progress) as database:
        sources, layout = open_run(files, asked, database, notes)
        if out is not None:
            database.meanwhile(template)
        kept = texts_to_keep(sources, asked.group_size)
        run = read_run(sources, layout, asked, missing, normalize, database, notes, kept)
        database.start_closing()
        note_oddities(run, notes)
        measures = measure(run, missing, tolerance, solved_at, notes)
    samples = Samples(run, measures, kept)
    summary = summarize(run, measures)
    summary |= {"prompts": samples.prompts(), "choices": notes.choices, "warnings": notes.warnings}
    summary["findings"] = findings(summary, measures)
    summary["steps"] = summary.pop("steps")  # The longest part comes last.

    contents = {}
    if "json" in targets:
        contents[targets["json"]] = _as_json(summary) + "\n"
    if "out" in targets:
        drawn = plots(binned(run, measures, MOST_POINTS), summary)
        steps_per_point = -(-len(measures.steps) // MOST_POINTS)
        contents[targets["out"]] = page(listed(given, 3), summary, drawn, samples.groups(), steps_per_point)
    replace_files({path: text.encode(errors="backslashreplace") for path, text in contents.items()})
    notes.raise_warnings()
    return summary


def _as_json(value: object, indent: str = "") -> str:
    """With a line for each key and each item of a list. `json`'s own indenting is several times slower."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines, ends = [f"{_on_one_line(key)}: {_as_json(one, inner)}" for key, one in value.items()], "{}"
    elif isinstance(value, list) and value:
        lines, ends = list(map(_on_one_line, value)), "[]"
    else:
        return _on_one_line(value)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def _targets(given: Mapping[str, PathLike | None], files: Sequence[File]) -> dict[str, Path]:
    targets = {name: given_path(name, path) for name, path in given.items() if path is not None}
    for name, path in targets.items():
        check_target(f"--{name}", path, files)
        if File.named(path):
            raise ValueError(
                f"--{name} is {path}, which is named like a file of rollouts. Use `score` to write one"
            )
    if len({path.resolve() for path in targets.values()}) < len(targets):
        raise ValueError(f"--out and --json are both {targets['out']}: give two files")
    return targets
