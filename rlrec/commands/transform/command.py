"""The function `transform`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlrec.base.checks import as_tuple, check_flags, whole_number
from rlrec.base.errors import UsageError, exits_as_errors
from rlrec.base.loading import file_of, hash_file, hash_source, name_of
from rlrec.base.plain import to_plain
from rlrec.base.types import Keywords, PathLike, Progress, Spec, silent
from rlrec.commands.transform.rewriting import mapped
from rlrec.datasets.contents import load
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.provenance import history_after
from rlrec.datasets.relabelling import with_expert_labels
from rlrec.datasets.timing import with_every, without_idle_ends
from rlrec.options.run import Scale
from rlrec.stores.kinds import choose_compression, kind_of, place_of
from rlrec.writing.derive import without_unused_sources, write_derived
from rlrec.writing.one_agent import as_one_agent
from rlrec.writing.output import Output
from rlrec.writing.refilter import filtered
from rlrec.writing.writer import write_dataset


@exits_as_errors()
def transform(
    dataset: Input,
    output: PathLike,
    *,
    expert_labels: bool = False,
    agent: str | int | None = None,
    map: Spec = None,
    trim_idle: bool = False,
    every: int | None = None,
    filters: Sequence[Spec] = (),
    meta: Mapping[str, Any] | None = None,
    workers: int | str | None = None,
    compression: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Writes a copy of a dataset with other columns, fewer steps, or other notes.

    `expert_labels` applies first, and then `agent`, `map`, `trim_idle`, `every` and `filters`.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        output: The path to write, which ends in .h5, .hdf5 or .zarr.
        expert_labels: Whether to put the actions of `extras/expert_actions` in place of those that
            were taken, in the steps that have them.
        agent: In a multi-agent dataset, the one agent whose steps to take.
        map: A function, or its "file.py:name", that takes an `Episode` and returns a dict of the
            columns to replace or add, a stretch `episode[a:b]`, a list of stretches, or None to
            drop the episode.
        trim_idle: Whether to cut off the steps at each end of an episode in which nothing moves.
        every: Keep only every Nth step, with the summed rewards and a lower frame rate.
        filters: Changes to what is stored, in order: names such as "resize:64", or your own
            functions or `Filter`s.
        meta: Notes to add or replace. A value of None removes that note.
        workers: How many processes call `map`, or "auto" for one on each core.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        overwrite: Whether to replace an existing output, once the new one is complete.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The new dataset.
    """
    check_flags(overwrite=overwrite, expert_labels=expert_labels, trim_idle=trim_idle)
    every = None if every is None else whole_number(every, "--every", 2)
    filters, processes = as_tuple(filters), Scale(workers=workers).processes
    keeps_rows = (
        map is None and agent is None and not (filters or expert_labels or trim_idle or every)
    )
    if keeps_rows and not meta:
        raise UsageError(
            "Say what to change, with --map, --trim-idle, --every, --filter, --expert-labels or "
            "--meta."
        )
    if not isinstance(meta, Mapping | None):
        raise UsageError(f"meta is a dict, not {meta!r:.60}.")
    given = input_contents(dataset, allow_incomplete)
    stored, place = given.stored, place_of(output)
    input_compression = None
    if stored and kind_of(stored.place) is kind_of(place):
        input_compression = stored.manifest.compression
    compression = choose_compression(place, compression or input_compression)
    # A plain copy keeps the input's checksums, so it hides no damage and need not be checked.
    is_copy = stored and keeps_rows and compression == input_compression
    target = Output(output, overwrite, [given], checks_inputs=not is_copy)
    with Dataset(given) as opened, target:
        contents = given
        if meta:
            removed = {key for key, value in meta.items() if value is None}
            notes = {k: v for k, v in {**opened.meta, **meta}.items() if k not in removed}
            contents = replace(given, manifest=replace(given.manifest, meta=to_plain(notes)))
        if stored and keeps_rows:  # the manifest keeps its run, so a resume still works
            if is_copy:
                stored.copy_to(target.building, contents.manifest, target.scratch)
                target.publish()
            else:
                write_dataset(contents, target, compression, progress)
            return Dataset(load(output))

        names = [name_of(each) for each in filters] or None
        map_name = None if map is None else name_of(map)
        options: Keywords = {
            "map": map_name,
            "filters": names,
            "meta": dict(meta) if meta else None,
        }
        options |= {"agent": agent, "expert_labels": expert_labels or None}
        options |= {"trim_idle": trim_idle or None, "every": every}
        history = history_after("transform", [given], options)
        contents = with_expert_labels(contents) if expert_labels else contents
        contents = as_one_agent(contents, agent, target.scratch, progress)
        if map is not None:
            contents = mapped(contents, map, processes, target.scratch, progress)
            contents = without_unused_sources(contents)
            file = file_of(map) if isinstance(map, str) else None
            if script_hash := hash_file(file) if file else hash_source(map):
                history[-1]["script_hash"] = script_hash
        contents = without_idle_ends(contents, progress) if trim_idle else contents
        contents = with_every(contents, every) if every else contents
        contents = filtered(contents, filters, target.scratch, progress)
        return write_derived(contents, history, target, compression, progress)
