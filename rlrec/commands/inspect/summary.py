"""The facts of a dataset that come from its manifest and its episode columns."""

import math
from collections import defaultdict
from typing import Any, cast

import numpy as np

from rlrec.base.credentials import without_credentials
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
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.outcomes import Outcomes, counted_episodes
from rlrec.datasets.provenance import skipped_episodes
from rlrec.formats.d4rl.score import d4rl_score
from rlrec.values.columns import RETURNS, SOURCES, UNFINISHED, is_episode_path

HISTOGRAM_BINS = 10
MOST_TASKS = 20
# An incomplete run's digest and endings must be read from its rows. Past this they are left out.
MAX_SCANNED_BYTES = 1 << 30


def summarise(contents: Contents, reads_steps: bool = True) -> DatasetSummary:
    """Without `reads_steps`, it lacks what the manifests do not say."""
    view, manifest = contents.view, contents.manifest.with_settings(without_credentials)
    returns, unfinished, sources = (
        view.column(path).values if len(view) else np.zeros(0, dtype)
        for path, dtype in ((RETURNS, float), (UNFINISHED, bool), (SOURCES, int))
    )

    def describe(among: slice | np.ndarray) -> Totals:
        lengths, counted = view.lengths[among], counted_episodes(unfinished[among])
        return {
            "episodes": len(lengths),
            "steps": int(lengths.sum()),
            "returns": statistics(returns[among][counted]),
            "lengths": statistics(lengths[counted]),
            "non_finite_returns": int(np.count_nonzero(~_is_finite(returns[among][counted]))),
        }

    digest, outcomes = manifest.digest, manifest.outcomes
    step_bytes = sum(each.row_bytes for each in view.schema.values())
    if reads_steps and not digest and 0 < view.steps * step_bytes < MAX_SCANNED_BYTES:
        digest, outcomes = contents.digest, Outcomes.of(view).counts()
    endings = dict(outcomes)
    succeeded, counted = endings.pop("succeeded", None), counted_episodes(unfinished)
    by_episode = None
    if reads_steps and len(view) and Outcomes(view).is_told_by_agents:
        by_episode = Outcomes.of(view).succeeded
        succeeded = int(by_episode[counted].sum())
    whole, run = describe(slice(None)), manifest.run
    # With one source the manifest's count does. Only several make it worth reading the steps.
    is_shared = bool(succeeded and manifest.sources[1:])
    if is_shared and reads_steps and by_episode is None:
        by_episode = Outcomes.of(view).succeeded
    tasks: dict[int, dict[str, None]] = defaultdict(dict)
    for episode, task in tasks_by_episode(view):
        tasks[int(sources[episode])][task] = None

    def of_source(index: int) -> dict[str, Any]:
        own, rate = (sources == index) & counted, None
        if succeeded is not None and own.any() and (reads_steps or not is_shared):
            rate = int(succeeded if by_episode is None else by_episode[own].sum()) / int(own.sum())
        given = manifest.sources[index]["recipe"].get("task", "")  # it may have no episode yet
        distinct = list(tasks[index]) or [given] * bool(given)
        search = run.get("searched", []) if run and "quotas" in run else []
        return {
            "success_rate": rate,
            "tasks": distinct[:MOST_TASKS],
            "task_count": len(distinct),
            "attempts": search[index] if len(search) == len(manifest.sources) else None,
        }

    return {
        "path": str(contents.place),
        "kind": "dataset",
        "format_version": manifest.format_version,
        "complete": contents.complete,
        "note": contents.note,
        "digest": digest,
        "bytes": _size(contents),
        **whole,
        "histogram": histogram(returns[counted]),
        "endings": endings,
        "success_rate": None if succeeded is None else succeeded / int(counted.sum()),
        "attempts": run.get("attempts") if run else None,
        "kept_rate": run.get("success_rate") if run else None,
        "d4rl": cast(D4rlScore | None, d4rl_score(manifest.sources, whole["returns"]["mean"])),
        "splits": {name: int(flags.sum()) for name, flags in splits_of(contents).items()},
        "columns": _columns(contents),
        "spaces": manifest.spaces,
        "sources": [
            cast(SourceSummary, {**source, **describe(sources == index), **of_source(index)})
            for index, source in enumerate(manifest.sources)
        ],
        "failures": skipped_episodes(manifest),
        "anomalies": manifest.anomalies,
        "meta": manifest.meta,
        "history": manifest.history,
    }


def statistics(values: np.ndarray) -> Statistics:
    """Of the finite rows, over the first axis, so that a vector return gives lists."""
    values = values[_is_finite(values)]

    def of(reduce: Any) -> Any:
        return strict_json(reduce(values, axis=0).tolist()) if len(values) else None

    with np.errstate(all="ignore"):
        return Statistics(mean=of(np.mean), std=of(np.std), min=of(np.min), max=of(np.max))


def _is_finite(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def column_statistics(measured: Dimensions) -> ColumnStatistics:
    def listed(values: np.ndarray) -> Any:
        return strict_json(values.reshape(measured.shape).tolist())

    mean, std = measured.moments()
    return ColumnStatistics(
        over=measured.over, mean=listed(mean), std=listed(std), min=listed(measured.min),
        max=listed(measured.max), not_finite=listed(measured.not_finite),
    )  # fmt: skip


def strict_json(value: Any) -> Any:
    """JSON has no NaN and no infinity, so these become null."""
    if isinstance(value, list):
        return [strict_json(member) for member in value]
    if isinstance(value, dict):
        return {key: strict_json(member) for key, member in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def histogram(returns: np.ndarray, among: np.ndarray | None = None) -> Histogram:
    """Of the finite returns, or of their sums if they are vectors. It can span those `among`."""
    values = returns.sum(axis=1) if returns.ndim > 1 else returns
    values, span = (
        each[np.abs(each) < 1e300] for each in (values, values if among is None else among)
    )
    if not len(span):
        return {"edges": [], "counts": []}
    edges = np.array(sorted({*np.linspace(span.min(), span.max(), HISTOGRAM_BINS + 1)}))
    edges = edges if len(edges) > 1 else edges.repeat(2)
    return {"edges": edges.tolist(), "counts": np.histogram(values, edges)[0].tolist()}


def _size(contents: Contents) -> int:
    if contents.parts or contents.place is None:
        return sum(map(_size, contents.parts))
    work = WorkFolder(contents.place.resolved())
    places = [contents.place] if contents.complete else [contents.place, work.parts]
    if work.holds_whole_output():
        places = [work.building]
    return sum(place.size() for place in places if place.exists())


def _columns(contents: Contents) -> dict[str, ColumnSummary]:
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
