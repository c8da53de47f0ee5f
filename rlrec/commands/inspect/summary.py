"""A dataset's summary, made as far as possible from its manifest and its episode columns."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import cast

import numpy as np

from rlrec.base.credentials import without_credentials
from rlrec.base.types import Json, Progress
from rlrec.commands.results import (
    ColumnStatistics,
    ColumnSummary,
    DatasetSummary,
    Histogram,
    QualityScores,
    Scores,
    SourceSummary,
    Statistics,
)
from rlrec.datasets.contents import Contents
from rlrec.datasets.costs import episode_costs
from rlrec.datasets.dimensions import Dimensions
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.labels import splits_of, tasks_by_episode
from rlrec.datasets.manifest import Source, mask_name, recipe_of_source
from rlrec.datasets.motion import motion_paths
from rlrec.datasets.outcomes import Outcomes, episodes_in_statistics
from rlrec.datasets.pairing import reset_groups
from rlrec.datasets.provenance import skipped_episodes
from rlrec.datasets.quality import quality_of
from rlrec.datasets.view import View
from rlrec.formats.d4rl.score import d4rl_score
from rlrec.values.columns import RETURNS, SOURCES, TASKS, UNFINISHED, is_episode_path
from rlrec.values.intervals import Estimate, of_mean, of_rate

HISTOGRAM_BINS = 10
_MAX_TASKS, _MAX_SCORED_TASKS = 20, 1000
# A digest and endings that the manifest lacks are read from the rows, but only up to this size.
MAX_SCANNED_BYTES = 1 << 30
_MAX_SCORED_EPISODES, _MAX_SCORED_BYTES = 10_000, 1 << 26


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

    digest, outcomes = manifest.digest, manifest.outcomes
    step_bytes = sum(each.row_bytes for each in view.schema.values())
    if reads_steps and not digest and 0 < view.steps * step_bytes < MAX_SCANNED_BYTES:
        digest, outcomes = contents.digest, Outcomes.of(view).counts()
    endings = dict(outcomes)
    succeeded, is_counted = endings.pop("succeeded", None), episodes_in_statistics(unfinished)
    by_task, run = _episodes_by_task(view), manifest.run
    # The manifest counts all successes together, so a part's share takes reading the steps.
    has_parts = len(manifest.sources) > 1 or any(len(each) < len(view) for each in by_task.values())
    successes = np.zeros(len(view), bool) if succeeded == 0 else None
    if reads_steps and ((succeeded and has_parts) or Outcomes(view).agents_report_success):
        successes = Outcomes.of(view).succeeded
    costs = episode_costs(contents) if reads_steps and len(view) else None
    groups = reset_groups(contents)

    def mean_interval(values: np.ndarray, among: np.ndarray) -> list[float] | None:
        known = among[_is_finite(values[among])]
        has_mean = len(known) and values.ndim == 1
        return interval_of(of_mean(values[known], groups[known])) if has_mean else None

    def describe(among: np.ndarray) -> Scores:
        """Returns the scores of the episodes with these indices."""
        counted = among[episodes_in_statistics(unfinished[among])]
        finite = returns[counted][_is_finite(returns[counted])]
        count = succeeded if len(among) == len(view) else None
        count = count if successes is None else int(successes[counted].sum())
        has_rate = count is not None and len(counted)
        rate = of_rate(count or 0, len(counted), groups[counted]) if has_rate else None
        known = np.zeros(0) if costs is None else costs[counted][_is_finite(costs[counted])]
        return {
            "episodes": len(among),
            "steps": int(view.lengths[among].sum()),
            "returns": statistics(finite),
            "return_interval": mean_interval(returns, counted),
            "lengths": statistics(view.lengths[counted]),
            "non_finite_returns": len(counted) - len(finite),
            "success_rate": rate.value if rate else None,
            "success_interval": interval_of(rate) if rate else None,
            "costs": None if costs is None else statistics(known),
            "cost_interval": None if costs is None else mean_interval(costs, counted),
            "unknown_costs": 0 if costs is None else len(counted) - len(known),
        }

    whole = describe(np.arange(len(view)))
    tasks: dict[int, dict[str, None]] = defaultdict(dict)
    for episode, task in tasks_by_episode(view):
        tasks[int(sources[episode])][task] = None

    def describe_source(index: int, source: Source) -> SourceSummary:
        source_tasks = list(tasks[index])
        if not source_tasks and (given := recipe_of_source(source).task):
            source_tasks = [given]  # the source has no episode yet
        attempts = run.get("searched", []) if run and "quotas" in run else []
        added = {
            "tasks": source_tasks[:_MAX_TASKS],
            "task_count": len(source_tasks),
            "attempts": attempts[index] if len(attempts) == len(manifest.sources) else None,
        }
        return cast(
            SourceSummary, {**source, **describe(np.flatnonzero(sources == index)), **added}
        )

    summary = {
        "path": str(contents.place),
        "kind": "dataset",
        "format_version": manifest.format_version,
        "complete": contents.complete,
        "note": contents.note,
        "digest": digest,
        "bytes": _bytes_on_disk(contents),
        **whole,
        "histogram": histogram(returns[is_counted]),
        "endings": endings,
        "attempts": run.get("attempts") if run else None,
        "kept_rate": run.get("success_rate") if run else None,
        "d4rl": d4rl_score(manifest.sources, whole["returns"]["mean"]),
        "splits": {name: int(flags.sum()) for name, flags in splits_of(contents).items()},
        "columns": _columns(contents),
        "spaces": manifest.spaces,
        "sources": [describe_source(*each) for each in enumerate(manifest.sources)],
        "tasks": [{"task": task, **describe(among)} for task, among in by_task.items()],
        "failures": skipped_episodes(manifest),
        "anomalies": manifest.anomalies,
        "meta": manifest.meta,
        "history": manifest.history,
    }
    return cast(DatasetSummary, summary)


def quality_scores(contents: Contents, progress: Progress) -> QualityScores:
    """Returns the quality scores as JSON."""
    scores = quality_of(contents, progress)._asdict()
    found = {name: strict_json(values.round(4).tolist()) for name, values in scores.items()}
    found["duplicate_of"] = [each if each is None else int(each) for each in found["duplicate_of"]]
    return cast(QualityScores, found)


def is_quick_to_score(view: View) -> bool:
    row_bytes = sum(view.schema[path].row_bytes for path in motion_paths(view))
    return 0 < len(view) <= _MAX_SCORED_EPISODES and view.steps * row_bytes <= _MAX_SCORED_BYTES


def _episodes_by_task(view: View) -> dict[str, np.ndarray]:
    """Returns the indices of the episodes that begin with each of the commonest tasks."""
    found = defaultdict(list)
    for episode, task in enumerate(view.column(TASKS).values if TASKS in view.schema else ()):
        if task:
            found[task].append(episode)
    commonest = set(sorted(found, key=lambda task: -len(found[task]))[:_MAX_SCORED_TASKS])
    return {task: np.array(episodes) for task, episodes in found.items() if task in commonest}


def interval_of(estimate: Estimate) -> list[float] | None:
    """Returns an estimate's interval as JSON."""
    ends = list(estimate.interval or ())
    return ends if ends and all(map(math.isfinite, ends)) else None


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
    """Returns the mean, standard deviation, range and quantiles of each dimension, as JSON."""

    def as_json(values: np.ndarray) -> Json:
        return strict_json(values.reshape(measured.shape).tolist())

    (mean, std), (q01, q99) = measured.moments(), measured.quantiles((0.01, 0.99))
    return ColumnStatistics(
        over=measured.over, mean=as_json(mean), std=as_json(std), min=as_json(measured.min),
        max=as_json(measured.max), not_finite=as_json(measured.not_finite),
        q01=as_json(q01), q99=as_json(q99),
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
