"""Arrays that joined imports hold in different columns, or that only some of them have."""

from dataclasses import replace

import numpy as np

from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.view import View
from rlrec.formats.exporting.aligned import own_path, reset_path
from rlrec.formats.exporting.episodes import EpisodeRows
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import EXTRAS, INFOS, Column, blank, is_episode_path, paths_under
from rlrec.values.schema import conform, merge_types, presence


def unite_columns(job: Job) -> None:
    """Make one info of an array that came as an info with final rows, and as an extra without."""
    names = job.origin["names"] if job.origin else {}
    view = job.contents.view
    extras = {names[path]: path for path in paths_under(names, EXTRAS) if path in view.schema}
    for info in paths_under(names, INFOS):
        if {info, reset_path(info)} <= view.schema.keys() and names[info] in extras:
            view = _with_extra_as_info(view, extras.pop(names[info]), info)
            job.contents = replace(job.contents, view=view)


def _with_extra_as_info(view: View, extra: str, info: str) -> View:
    reset = reset_path(info)
    kind = merge_types(merge_types(view.schema[info], view.schema[reset]), view.schema[extra])

    def either(first: Column, second: Column) -> Column:
        own, other = (conform({"": c}, len(c.values), {"": kind})[""] for c in (first, second))
        values, is_own = other.values.copy(), presence(own)
        values[is_own] = own.values[is_own]
        return Column(values, is_own | presence(other), own.is_json)

    def of_steps(start: int, stop: int) -> Column:
        rows = np.arange(start, stop)
        is_last = rows + 1 == view.offsets[view.episodes_at(rows) + 1]
        block = view.read_steps(start, min(stop + 1, view.steps), [info, extra])
        following = block[extra].rows(rows - start + ~is_last)
        following.values[is_last] = blank(view.schema[extra], int(is_last.sum()))
        return either(block[info].rows(rows - start), following)

    def of_resets(start: int, stop: int) -> Column:
        firsts = replace(view, lengths=np.ones_like(view.lengths))
        given = view.read_episodes(start, stop, [reset])[reset]
        return either(given, firsts.read_steps(start, stop, [extra])[extra])

    rest = view.with_schema({path: each for path, each in view.schema.items() if path != extra})
    return with_columns(rest, {info: Added(kind, of_steps), reset: Added(kind, of_resets)})


def lacks(job: Job, episode: EpisodeRows, paths: list[str]) -> bool:
    """Tells whether an episode has no row of the array made of `paths`, which others have."""
    view, path = job.contents.view, own_path(paths[0])
    if path not in view.schema or not view.schema[path].masked or is_episode_path(path):
        return False
    start = int(view.offsets[episode.index])
    blocks = view.step_blocks([path], start, start + episode.length)
    return not any(presence(block[path]).any() for _, block in blocks)
