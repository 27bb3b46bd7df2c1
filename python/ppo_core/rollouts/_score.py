"""`score`, which writes a run's rows with their advantages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._choices import Baseline, Missing, Normalize, Scale
from .._files import PathLike
from ._all_columns import keeps_lines, write_scored
from ._database import library, open_database
from ._notes import Notes
from ._options import Columns, as_paths, given_path, kernel_options
from ._output import Output, check_target
from ._paths import find_files
from ._run import note_oddities, open_run, read_run


def score(
    paths: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    group: str | Sequence[str] | None = None,
    group_size: int | None = None,
    reward: str | None = None,
    graders: Mapping[str, float] | Sequence[str] | None = None,
    step: str | None = None,
    missing: Missing = "zero",
    tolerance: float = 0.0,
    normalize: Normalize | None = None,
    baseline: Baseline = "mean",
    scale: Scale = "group",
    eps: float = 1e-6,
    ddof: int = 1,
    drop_flat: bool = False,
    ray: bool = False,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Write the rows of a run's files, in their order and with all their columns, and add `advantage`.

    A column that has this name already is kept as `logged_advantage`. The output appears whole or not at
    all. The files are read as `report` reads them, with the same warnings and errors.

    Parameters
    ----------
    paths : path, or a list of paths
        The files to read, or folders or patterns that hold them. They are JSONL, Parquet or CSV.
    out : path
        The file to write, which cannot be an input. Its name ends in `.parquet`, `.jsonl`, `.csv` or `.tsv`,
        and the last three may be followed by `.gz` or `.zst`.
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
    baseline : {"mean", "median", "min", "leave_one_out", "second_best"}
        What is subtracted from each reward, as in `ppo_core.group_advantages`.
    scale : {"group", "batch", "none"}
        Whose standard deviation to divide by. The batch is a step.
    eps : float
        What is added to the standard deviation. TRL adds 1e-4.
    ddof : {0, 1}
        A variance divides by the count less this.
    drop_flat : bool
        Whether to leave out the groups whose rewards tie, and the rows with which verl pads a batch.
    ray : bool
        Whether to read and score the files on the Ray cluster that `ray.init` or `RAY_ADDRESS` names. Every
        node must see `paths` and the folder of `out`.
    progress : bool, optional
        Whether to show a progress bar. By default there is one on a terminal or in a notebook.

    Returns
    -------
    dict
        The counts `files`, `rows`, `groups`, `flat_groups` and `rows_written`, and the `layout` that was
        found. The sentences in `choices` and `warnings` tell how the files were understood.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("run.csv").write_text("task,reward\\na,1\\na,0\\nb,1\\nb,1\\n")
    >>> _ = score("run.csv", "scored.csv", group="task", reward="reward", scale="none", drop_flat=True)
    >>> print(Path("scored.csv").read_text(), end="")
    task,reward,advantage
    a,1,0.5
    a,0,-0.5
    """
    asked = Columns.checked(group, group_size, graders, reward=reward, step=step)
    options = kernel_options(
        missing=missing, tolerance=tolerance, baseline=baseline, scale=scale, eps=eps, ddof=ddof
    )
    kernel_options(normalize="sum" if normalize is None else normalize)
    given, notes, target = as_paths(paths), Notes(), given_path("out", out)
    library("duckdb")
    files = find_files(given, notes)
    check_target("--out", target, files)
    output = Output.named(target)

    with open_database(progress) as database:
        sources, layout = open_run(files, asked, database, notes)
        if ray:
            from ._ray import score_on_ray

            counts = score_on_ray(
                sources, layout, asked, normalize, options, drop_flat, output, database, notes
            )
        else:
            run = read_run(sources, layout, asked, missing, normalize, database, notes)
            note_oddities(run, notes)
            found, keep, flat = run.scoring.apply(run.rows.numbers, run.responses, options, drop_flat)
            with output.staged() as path:
                write_scored(
                    sources, layout, found, keep, output, keeps_lines(sources, output), path, database
                )
            counts = {
                "rows": len(found),
                "groups": len(flat),
                "flat_groups": int(flat.sum()),
                "rows_written": int(keep.sum()),
            }
    notes.raise_warnings()
    return {
        "layout": layout.writer,
        "files": len(sources),
        **counts,
        "choices": notes.choices,
        "warnings": notes.warnings,
    }
