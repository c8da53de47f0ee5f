"""Edits that rlrec makes in time: cutting off idle ends, and keeping every Nth step."""

import functools
from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.types import Progress
from rlrec.datasets.contents import Contents, with_edited_view
from rlrec.datasets.costs import cost_paths
from rlrec.datasets.cuts import Cuts, merged_outcomes, new_totals
from rlrec.datasets.manifest import FPS, Source
from rlrec.datasets.motion import Motion, motion_paths
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.provenance import stored_frame_rate
from rlrec.datasets.trims import trimmed
from rlrec.envs.rebuild import Trust
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, Column, paths_under
from rlrec.values.schema import step_paths


def without_idle_ends(contents: Contents, progress: Progress) -> Contents:
    """Returns the episodes without the steps at each end in which nothing moves.

    The first and the last step that are kept take over the outcome of those.
    """
    _refuse_agents(contents, "--trim-idle")
    view = contents.view
    if not paths_under(motion_paths(view), OBSERVATIONS):
        raise RlrecError(
            "--trim-idle goes by the numbers in the observations, and these have none. Give --map "
            "a function that returns episode[a:b] instead."
        )
    motion, stretches = Motion(contents), np.empty((len(view), 2), np.int64)
    for which, _, vectors in motion.groups():
        stretches[which] = list(motion.moving_stretches(which, vectors))
        progress("episodes searched for idle steps", which.stop, len(view))
    starts, stops = stretches.T
    return trimmed(
        contents, Cuts(np.arange(len(view)), starts, stops, starts, view.lengths - stops)
    )


def with_every(contents: Contents, every: int) -> Contents:
    """Returns steps 0, `every`, 2 * `every` and so on, each standing for those up to the next.

    A step's infos and end flags are those of the last that it stands for, which describe its new
    next observation.
    """
    _refuse_agents(contents, "--every")
    view, costs = contents.view, cost_paths(contents)
    kept = replace(view, lengths=-(-view.lengths // every))
    merged_types = {
        path: column.type()._replace(masked=view.schema[path].masked)
        for path, column in merged_outcomes(view.select(slice(1)), costs).items()
    }

    def read(path: str, start: int, stop: int) -> Column:
        episodes = kept.episodes_at(np.arange(start, stop))
        firsts = (np.arange(start, stop) - kept.offsets[episodes]) * every
        whole, stops = view.select(episodes), np.minimum(firsts + every, view.lengths[episodes])
        if path in merged_types:
            return merged_outcomes(whole.stretches(firsts, stops), costs)[path]
        is_result = paths_under([path], columns.INFOS, columns.TERMINATEDS, columns.TRUNCATEDS)
        steps = stops - 1 if is_result else firsts
        return whole.stretches(steps, steps + 1).read_steps(0, len(steps), [path])[path]

    types = view.schema | merged_types
    gone = paths_under(view.schema, columns.TRIMMED_ACTIONS, columns.SPARE_ROW)
    thinned = with_columns(
        kept.with_schema({path: kind for path, kind in view.schema.items() if path not in gone}),
        {path: Added(types[path], functools.partial(read, path)) for path in step_paths(types)},
    )
    thinned, manifest = with_columns(thinned, new_totals(thinned)), contents.manifest
    rate = {FPS: noted / every} if (noted := manifest.noted_frame_rate) else {}
    sources = [_thinned_source(source, every) for source in manifest.sources]
    manifest = replace(manifest, sources=sources, meta=manifest.meta | rate)
    return with_edited_view(replace(contents, manifest=manifest), thinned)


def _thinned_source(source: Source, every: int) -> Source:
    """Returns a manifest's source entry, marked as having only every Nth step."""
    changed = sorted({*source.get("transformed", []), ACTIONS, REWARDS})
    thinned = source | {"every": source.get("every", 1) * every, "transformed": changed}
    thinned.pop("fps", None)
    if rate := stored_frame_rate(source, Trust()):
        thinned["fps"] = rate / every
    return thinned


def _refuse_agents(contents: Contents, flag: str) -> None:
    if contents.agents:
        raise UsageError(f"{flag} is for the steps of one agent. Choose one with --agent NAME.")
