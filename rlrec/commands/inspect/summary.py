"""A dataset's summary, made as far as possible from its manifest and its episode columns."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import cast

import numpy as np

from rlrec.base.credentials import without_credentials
from rlrec.base.types import Json
from rlrec.commands.results import (
    ColumnStatistics,
    ColumnSummary,
    D4rlScore,
    DatasetSummary,
    Histogram,
    SourceSummary,
    Statistics,
    Totals,
)
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import Dimensions
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.labels import splits_of, tasks_by_episode
from rlrec.datasets.manifest import Source, mask_name, recipe_of_source
from rlrec.datasets.outcomes import Outcomes, episodes_in_statistics
from rlrec.datasets.provenance import skipped_episodes
from rlrec.formats.d4rl.score import d4rl_score
from rlrec.values.columns import RETURNS, SOURCES, UNFINISHED, is_episode_path

HISTOGRAM_BINS = 10
_MAX_TASKS = 20
# A digest and endings that the manifest lacks are read from the rows, but only up to this size.
MAX_SCANNED_BYTES = 1 << 30


def summarise(contents: Contents, reads_steps: bool = True) -> DatasetSummary:
    """Returns the summary that `inspect` prints.

    Without `reads_steps`, the digest and the success rates are left out unless the manifest has
    them.
    """
    view, manifest = contents.view, contents.manifest.with_settings(without_credentials)
    returns, unfinished, sources = (
        view.column(path).values if len(view) else np.zeros(0, dtype)
        for path, dtype in ((RETURNS, float), (UNFINISHED, bool), (SOURCES, int))
    )

    def describe(among: slice | np.ndarray) -> Totals:
        """Returns the totals of the episodes that `among` selects."""
        lengths, is_counted = view.lengths[among], episodes_in_statistics(unfinished[among])
        return {
            "episodes": len(lengths),
            "steps": int(lengths.sum()),
            "returns": statistics(returns[among][is_counted]),
            "lengths": statistics(lengths[is_counted]),
            "non_finite_returns": int(np.count_nonzero(~_is_finite(returns[among][is_counted]))),
        }

    digest, outcomes = manifest.digest, manifest.outcomes
    step_bytes = sum(each.row_bytes for each in view.schema.values())
    if reads_steps and not digest and 0 < view.steps * step_bytes < MAX_SCANNED_BYTES:
        digest, outcomes = contents.digest, Outcomes.of(view).counts()
    endings = dict(outcomes)
    succeeded, is_counted = endings.pop("succeeded", None), episodes_in_statistics(unfinished)
    successes = None  # a flag for each episode, if the steps have been read for it
    if reads_steps and len(view) and Outcomes(view).agents_report_success:
        successes = Outcomes.of(view).succeeded
        succeeded = int(successes[is_counted].sum())
    whole, run = describe(slice(None)), manifest.run
    # The manifest counts all successes together, so several sources need the steps to be read.
    needs_steps = bool(succeeded) and len(manifest.sources) > 1
    if needs_steps and reads_steps and successes is None:
        successes = Outcomes.of(view).succeeded
    tasks: dict[int, dict[str, None]] = defaultdict(dict)
    for episode, task in tasks_by_episode(view):
        tasks[int(sources[episode])][task] = None

    def describe_source(index: int, source: Source) -> SourceSummary:
        is_of_source, rate = (sources == index) & is_counted, None
        if succeeded is not None and is_of_source.any() and (reads_steps or not needs_steps):
            rate = int(succeeded if successes is None else successes[is_of_source].sum()) / int(
                is_of_source.sum()
            )
        source_tasks = list(tasks[index])
        if not source_tasks and (given := recipe_of_source(source).task):
            source_tasks = [given]  # the source has no episode yet
        attempts = run.get("searched", []) if run and "quotas" in run else []
        added = {
            "success_rate": rate,
            "tasks": source_tasks[:_MAX_TASKS],
            "task_count": len(source_tasks),
            "attempts": attempts[index] if len(attempts) == len(manifest.sources) else None,
        }
        return cast(SourceSummary, {**source, **describe(sources == index), **added})

    return {
        "path": str(contents.place),
        "kind": "dataset",
        "format_version": manifest.format_version,
        "complete": contents.complete,
        "note": contents.note,
        "digest": digest,
        "bytes": _bytes_on_disk(contents),
        "episodes": whole["episodes"],
        "steps": whole["steps"],
        "returns": whole["returns"],
        "lengths": whole["lengths"],
        "non_finite_returns": whole["non_finite_returns"],
        "histogram": histogram(returns[is_counted]),
        "endings": endings,
        "success_rate": None if succeeded is None else succeeded / int(is_counted.sum()),
        "attempts": run.get("attempts") if run else None,
        "kept_rate": run.get("success_rate") if run else None,
        "d4rl": cast(D4rlScore | None, d4rl_score(manifest.sources, whole["returns"]["mean"])),
        "splits": {name: int(flags.sum()) for name, flags in splits_of(contents).items()},
        "columns": _columns(contents),
        "spaces": manifest.spaces,
        "sources": [describe_source(*each) for each in enumerate(manifest.sources)],
        "failures": skipped_episodes(manifest),
        "anomalies": manifest.anomalies,
        "meta": manifest.meta,
        "history": manifest.history,
    }


def statistics(values: np.ndarray) -> Statistics:
    """Returns the statistics of the finite rows, over the first axis. Vectors give lists."""
    values = values[_is_finite(values)]

    def of(reduce: Callable[..., np.ndarray]) -> Json:
        return strict_json(reduce(values, axis=0).tolist()) if len(values) else None

    with np.errstate(all="ignore"):
        return Statistics(mean=of(np.mean), std=of(np.std), min=of(np.min), max=of(np.max))


def _is_finite(values: np.ndarray) -> np.ndarray:
    """Returns for each row whether all its values are finite."""
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def column_statistics(measured: Dimensions) -> ColumnStatistics:
    """Returns a column's mean, standard deviation and range for each dimension, as JSON."""

    def as_json(values: np.ndarray) -> Json:
        return strict_json(values.reshape(measured.shape).tolist())

    mean, std = measured.moments()
    return ColumnStatistics(
        over=measured.over, mean=as_json(mean), std=as_json(std), min=as_json(measured.min),
        max=as_json(measured.max), not_finite=as_json(measured.not_finite),
    )  # fmt: skip


def strict_json(value: Json) -> Json:
    """Replaces NaN and infinity, which JSON lacks, by None throughout a value."""
    if isinstance(value, list):
        return [strict_json(member) for member in value]
    if isinstance(value, dict):
        return {key: strict_json(member) for key, member in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def histogram(returns: np.ndarray, among: np.ndarray | None = None) -> Histogram:
    """Returns a histogram of the finite returns, each summed if it is a vector.

    If `among` is given, the bins span those values, so that several histograms can share them.
    """
    values = returns.sum(axis=1) if returns.ndim > 1 else returns
    values, span = (
        each[np.abs(each) < 1e300] for each in (values, values if among is None else among)
    )
    if not len(span):
        return {"edges": [], "counts": []}
    edges = np.array(sorted({*np.linspace(span.min(), span.max(), HISTOGRAM_BINS + 1)}))
    edges = edges if len(edges) > 1 else edges.repeat(2)
    return {"edges": edges.tolist(), "counts": np.histogram(values, edges)[0].tolist()}


def _bytes_on_disk(contents: Contents) -> int:
    """Returns the size of a dataset, including the saved episodes of a stopped run."""
    if contents.parts or contents.place is None:
        return sum(map(_bytes_on_disk, contents.parts))
    work = WorkFolder(contents.place.resolved())
    places = [contents.place] if contents.complete else [contents.place, work.parts]
    if work.holds_whole_output():
        places = [work.building]
    return sum(place.size() for place in places if place.exists())


def _columns(contents: Contents) -> dict[str, ColumnSummary]:
    """Returns the shape, dtype and stored size of each column and each mask."""
    view, stored, described = contents.view, contents.stored, {}
    for path, column_type in view.schema.items():
        rows = len(view) if is_episode_path(path) else view.steps
        name = contents.manifest.stored_name(path) if stored else path
        arrays = [(path, name, [rows, *column_type.shape], column_type.dtype)]
        if column_type.masked:
            arrays.append((mask_name(path), mask_name(name), [rows], "bool"))
        for key, name, shape, dtype in arrays:
            size = stored.stored_bytes(name) if stored else None
            described[key] = ColumnSummary(shape=shape, dtype=dtype, bytes=size)
    return described
