"""`export`, which writes a dataset in the format that a trainer reads."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlrec.base.checks import as_tuple, check_flags, real_number
from rlrec.base.errors import RlrecError, UsageError, exits_as_errors, warn
from rlrec.base.loading import name_of
from rlrec.base.types import Keywords, PathLike, Progress, Spec, silent
from rlrec.base.wording import listed
from rlrec.commands.inspect.card import Exported, card
from rlrec.commands.inspect.summary import summarise
from rlrec.commands.results import ColumnSummary, ExportResult
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Input, input_contents
from rlrec.datasets.manifest import FPS_RANGE
from rlrec.datasets.privacy import published, trust_for
from rlrec.datasets.relabelling import with_expert_labels
from rlrec.formats.exporting.job import ExportOptions, Job
from rlrec.formats.exporting.seeds import without_misleading_seeds
from rlrec.formats.plugins import find_exporter, write_with
from rlrec.formats.table import FORMATS, Format
from rlrec.stores.kinds import STORES, place_of
from rlrec.stores.place import LocalPlace
from rlrec.values.columns import REWARDS
from rlrec.writing.one_agent import agent_advice, as_one_agent
from rlrec.writing.output import Output
from rlrec.writing.refilter import filtered


@exits_as_errors()
def export(
    dataset: Input,
    output: PathLike,
    *,
    format: str | Callable[..., object],
    expert_labels: bool = False,
    agent: str | int | None = None,
    filters: Sequence[Spec] = (),
    fps: float | None = None,
    task: str | None = None,
    keys: Mapping[str, str] | Sequence[str] = (),
    lossless: bool = False,
    validation: float | None = None,
    raw_actions: bool = False,
    cost_key: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    allow_missing_finals: bool = False,
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> ExportResult:
    """Writes a dataset in the format that a trainer reads.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        output: The local file or folder to write.
        format: The name of a format, such as "minari", or your own function of `(dataset, path)`.
        expert_labels: Whether to put the actions of `extras/expert_actions` in place of those that
            were taken, in the steps that have them.
        agent: In a multi-agent dataset, the one agent whose steps to take.
        filters: Changes to what is stored, in order: names such as "resize:64", or your own
            functions or `Filter`s.
        fps: The frame rate for a robot-learning format, in place of the dataset's.
        task: The instruction for a robot-learning format, in place of the dataset's.
        keys: For a robot-learning format, the column to export under each name, as a dict or as
            texts "NAME=PATH".
        lossless: Whether LeRobot gets PNG images in place of video, and RLDS keeps float64.
        validation: The share of the episodes to hold out as a validation split.
        raw_actions: Whether to export actions unscaled to a trainer that assumes -1 to 1.
        cost_key: The key of the info that has each step's cost. By default the one that the
            dataset was recorded with, or else "cost".
        overwrite: Whether to replace an existing output, once the new one is complete.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        allow_missing_finals: Whether to drop an episode's last step, or write zeros, if the
            observation after that step is missing.
        trust_code: Whether rlrec may run the Python code that the dataset names, to rebuild its
            environment.
        env_args: The values, by name, of credentials that the environment needs and the dataset
            omits.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The dict that `rlrec export --json` prints, with the counts, the columns that were
        `left_out`, and `notes` on what the format changed.
    """
    check_flags(trust_code=trust_code, overwrite=overwrite, lossless=lossless)
    check_flags(raw_actions=raw_actions, allow_missing_finals=allow_missing_finals)
    check_flags(expert_labels=expert_labels)
    name = name_of(format)
    if built_in := FORMATS.get(name):
        write = importlib.import_module(f"rlrec.formats.{built_in.exporter}").write
    else:
        write = functools.partial(write_with, find_exporter(format))
    _check_output(name, built_in, output)
    options = ExportOptions(
        fps, task, _parse_keys(keys), lossless, validation, raw_actions, cost_key
    )
    _check_options(name, built_in, options)
    given = input_contents(dataset, allow_incomplete)
    trust = trust_for(given, trust_code, env_args)
    if given.agents and agent is None and built_in and not built_in.takes_several_agents:
        raise RlrecError(
            f"{given.place} has several agents, and the {name} format has a place for one. "
            f"{agent_advice(given)} The formats npz and parquet take them all."
        )
    with contextlib.ExitStack() as stack:
        # The twin is a second file, such as OGBench's NAME-val.npz. It is entered first, so that
        # the error of a failed write names the main file.
        twin = None
        if built_in and built_in.twin_suffix:
            stem = str(output).removesuffix(built_in.suffixes[0])
            twin = stack.enter_context(Output(stem + built_in.twin_suffix, overwrite, [given]))
        target = stack.enter_context(Output(output, overwrite, [given]))
        try:
            contents = with_expert_labels(given) if expert_labels else given
            contents = as_one_agent(contents, agent, target.scratch, progress)
            unfiltered_actions = contents.action_space
            contents = filtered(contents, as_tuple(filters), target.scratch, progress)
            if built_in and not built_in.keeps_branches:
                contents = without_misleading_seeds(contents)
            sources = contents.manifest.sources
            job = Job(
                name, published(contents), sources, target, options, trust, progress, twin=twin
            )
            job.allows_missing_finals = allow_missing_finals
            if "scale-actions" in as_tuple(filters):
                job.bounds_scaled = unfiltered_actions
            write(job)
            if job.view.schema[REWARDS].masked and REWARDS not in job.left_out:
                warn(f"Rewards are missing from {given.place}. NaN stands for them in the export.")
            summary = _summary(job)  # filtered rows are deleted when the output is published
            if built_in and built_in.has_card:
                changes = {"filters": list(map(name_of, as_tuple(filters))), "agent": agent}
                _write_card(given, job, changes | {"expert_labels": expert_labels})
        finally:
            given.view.release()
        published_files = _publish(given, target, twin, progress)
    return summary | {"bytes": sum(each.place.size() for each in published_files)}


def _publish(
    given: Contents, target: Output, twin: Output | None, progress: Progress
) -> list[Output]:
    """Moves the written files into place, and returns them.

    `twin` is a format's second file, such as OGBench's NAME-val.npz. An older one is removed first,
    so that it never lies beside the new main file.
    """
    if twin is None:
        target.publish(progress)
        return [target]
    given.view.check(progress)
    built = [each for each in (target, twin) if each.building.exists()]
    for each in built:
        each.building.sync()
    twin.place.remove()
    for each in built:
        each.publish(progress)
    return built


def _check_output(name: str, built_in: Format | None, output: PathLike) -> None:
    """Raises unless the output is a local path whose ending suits the format."""
    if "://" in str(output) or not isinstance(place := place_of(output), LocalPlace):
        raise UsageError(f"An export is written to a local path, not {output}. Upload it after.")
    if not built_in:
        return
    suffixes = built_in.suffixes
    if built_in.twin_suffix and not str(output).endswith(suffixes):
        raise UsageError(
            f"The loader of {name} goes by a file's ending. End the name in {suffixes[0]}."
        )
    known = {*STORES, *(suffix for each in FORMATS.values() for suffix in each.suffixes)}
    if place.suffix in known and place.suffix not in suffixes:
        advice = (
            f"End the name in {suffixes[0]}." if suffixes else "It is a folder: drop the ending."
        )
        raise UsageError(f"The {name} format is not a {place.suffix} file. {advice}")


def _parse_keys(keys: Mapping[str, str] | Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Returns the name and the path of each --key."""
    if isinstance(keys, Mapping):
        keys = [f"{name}={path}" for name, path in keys.items()]
    sides = [tuple(map(str.strip, str(text).partition("="))) for text in as_tuple(keys)]
    if flawed := ["".join(each) for each in sides if not all(each)]:
        raise UsageError(f"--key takes NAME=PATH, such as top=pixels/corner, not {flawed[0]!r}.")
    return tuple((name, path) for name, _, path in sides)


def _check_options(name: str, built_in: Format | None, options: ExportOptions) -> None:
    """Raises for an option that the format does not take, or whose value is out of range."""
    for option, value in vars(options).items():
        is_given = value != getattr(ExportOptions, option)
        if is_given and not (built_in and option in built_in.options):
            takers = ", ".join(each for each in FORMATS if option in FORMATS[each].options)
            flag = "key" if option == "keys" else option.replace("_", "-")
            raise UsageError(f"--{flag} is for {takers}, and not for {name}. Drop it.")
    if options.fps is not None:
        real_number(options.fps, "--fps", *FPS_RANGE)
    if options.validation is not None:
        real_number(options.validation, "--validation", 0, 1)
    if options.task is not None and not (isinstance(options.task, str) and options.task.strip()):
        raise UsageError(f"--task takes the instruction as text, not {options.task!r}.")


def _write_card(given: Contents, job: Job, changes: Keywords) -> None:
    """Writes a dataset card into the export's folder. `given` is the input before the `changes`."""
    options = {"format": job.format, **changes, **vars(job.options), "keys": dict(job.options.keys)}
    options["allow_missing_finals"] = job.allows_missing_finals
    notes = [*job.notes, f"Left out: {listed(job.left_out)}."] if job.left_out else job.notes
    exported = Exported(str(job.output.name), options, notes, job.front_matter)
    Path(job.path, "README.md").write_bytes(card(given, summarise(job.contents), exported))


def _summary(job: Job) -> ExportResult:
    """Describes the exported episodes, with the columns that the format kept and left out."""
    summary = summarise(job.contents)
    columns = {
        path: ColumnSummary(shape=column["shape"], dtype=column["dtype"])
        for path, column in summary["columns"].items()
        if path.removeprefix("masks/") not in job.left_out
    }
    return {
        "path": str(job.output.name),
        "format": job.format,
        "episodes": summary["episodes"],
        "steps": summary["steps"],
        "returns": summary["returns"],
        "lengths": summary["lengths"],
        "non_finite_returns": summary["non_finite_returns"],
        "digest": summary["digest"] or job.contents.digest,
        "columns": columns,
        "left_out": job.left_out,
        "notes": [*job.notes, f"Load it with {job.loader}."] if job.loader else job.notes,
        "bytes": 0,  # the size is known only once the files are in place
    }
