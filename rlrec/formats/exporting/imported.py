"""What an export needs to give imported arrays back: spare rows, and those of joined imports."""

import math
from dataclasses import replace

import numpy as np

from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.provenance import changes_to
from rlrec.datasets.view import View
from rlrec.formats.exporting.aligned import conformed, own_path, reset_path
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, REWARDS, SPARE_ROW, Block, Column, paths_under
from rlrec.values.jsontext import from_json
from rlrec.values.schema import merge_types, presence
from rlrec.values.types import Value


def extra_row_column(job: Job, paths: list[str]) -> str | None:
    """Returns the episode column in which an import kept the extra row of an array of T+1 rows.

    Returns None if there is none, or it no longer matches the step column in `paths`.
    """
    path, schema = own_path(paths[0]), job.view.schema
    spare, root = f"{SPARE_ROW}/{path.removeprefix(f'{columns.EXTRAS}/')}", path.partition("/")[0]
    if len(paths) > 1 or not job.origin or spare not in schema or schema[spare].is_text:
        return None
    is_changed = root in (ACTIONS, REWARDS) and changes_to(job.sources, root)
    sizes = {math.prod(schema[each].shape) for each in (path, spare)}
    return None if is_changed or len(sizes) > 1 else spare


def stored_value(row: Block, path: str) -> Value:
    """Returns the value of a column in an episode's row, or None if it has none."""
    if (column := row.get(path)) is None or not presence(column)[0]:
        return None
    return from_json(column.values[0]) if column.is_json else column.values[0]


def unite_columns(job: Job) -> None:
    """Merges two columns that came from the same array name in imports that were concatenated.

    One import may have stored that array as an info, and another as an extra. The info remains.
    """
    names, view = job.imported_names, job.contents.view
    extras = {
        names[path]: path for path in paths_under(names, columns.EXTRAS) if path in view.schema
    }
    for info in paths_under(names, columns.INFOS):
        if {info, reset_path(info)} <= view.schema.keys() and names[info] in extras:
            view = _with_extra_as_info(view, extras.pop(names[info]), info)
            job.contents = replace(job.contents, view=view)


def _with_extra_as_info(view: View, extra: str, info: str) -> View:
    """Returns the view without the column `extra`, whose rows fill the gaps of `info`.

    They are shifted as infos are: an episode's first row goes to the reset info.
    """
    reset = reset_path(info)
    kind = merge_types(merge_types(view.schema[info], view.schema[reset]), view.schema[extra])

    def either(first: Column, second: Column) -> Column:
        own, other = conformed(first, kind), conformed(second, kind)
        values, is_own = other.values.copy(), presence(own)
        values[is_own] = own.values[is_own]
        return Column(values, is_own | presence(other), own.is_json)

    def of_steps(start: int, stop: int) -> Column:
        rows = np.arange(start, stop)
        is_last = rows + 1 == view.offsets[view.episodes_at(rows) + 1]
        block = view.read_steps(start, min(stop + 1, view.steps), [info, extra])
        following = block[extra].rows(rows - start + np.where(is_last, 0, 1))
        following.values[is_last] = columns.blank(view.schema[extra], int(is_last.sum()))
        return either(block[info].rows(rows - start), following)

    def of_resets(start: int, stop: int) -> Column:
        firsts = replace(view, lengths=np.ones_like(view.lengths))
        given = view.read_episodes(start, stop, [reset])[reset]
        return either(given, firsts.read_steps(start, stop, [extra])[extra])

    rest = view.with_schema({path: each for path, each in view.schema.items() if path != extra})
    return with_columns(rest, {info: Added(kind, of_steps), reset: Added(kind, of_resets)})


def lacks_array(job: Job, episode: EpisodeRows, paths: list[str]) -> bool:
    """Returns whether the array made of the columns `paths` is absent from this whole episode."""
    view, path = job.contents.view, own_path(paths[0])
    if path not in view.schema or not view.schema[path].masked or columns.is_episode_path(path):
        return False
    start = int(view.offsets[episode.index])
    blocks = view.step_blocks([path], start, start + episode.length)
    return not any(presence(block[path]).any() for _, block in blocks)
