"""What the exports and imports need to know about the files that rlrec 0.2 wrote."""

import json
from dataclasses import replace

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.datasets.labels import step_tasks
from rlrec.datasets.manifest import HistoryInput
from rlrec.datasets.view import View
from rlrec.formats.importing.file import Array
from rlrec.values.columns import EXTRAS, JSON, paths_under

OLD_RLDS_INFO_KEYS = ["name", "version", "fileFormat", "splits", "description"]
"""The keys of dataset_info.json, in order, by which an RLDS export of rlrec 0.2 is recognised."""
_TASK_EXTRAS = ("task", "language_instruction", "natural_language_instruction")


def old_rlds_has_final_rows(
    discounts: Array, terminals: Array, lasts: np.ndarray, earlier: np.ndarray
) -> bool:
    """Returns whether the rows `lasts` of an RLDS export of 0.2 hold only final observations.

    That release gave a discount of 0 to each such row, and to a step that terminated. `earlier` has
    the row before each of `lasts`, or that same row for an episode of one row.
    """
    terminated = terminals.at(lasts).rows[:]
    last, before = (discounts.at(rows).rows[:] for rows in (lasts, earlier))
    return bool(((last == 0) & (earlier < lasts) & ((before == 0) == terminated)).all())


def old_import_format(imported: HistoryInput) -> str:
    """Returns the format that a file was imported from. For some, 0.2 stored only the layout."""
    layout = imported.get("layout", "").lower()
    return next((name for name in ("d3rlpy", "ogbench") if name in layout), imported["format"])


def old_task_column(contents: Contents) -> str | None:
    """Returns the extra in which an import by rlrec 0.2 kept changing tasks, or None."""
    view, sources = contents.view, contents.manifest.sources
    if not any(each["policy"]["kind"] == "imported" and "origin" not in each for each in sources):
        return None
    for path in paths_under(view.schema, EXTRAS):
        is_named = path.rpartition("/")[2] in _TASK_EXTRAS
        if is_named and view.schema[path].dtype == JSON and _holds_the_tasks(view, path):
            return path
    return None


def _holds_the_tasks(view: View, path: str) -> bool:
    """Returns whether a JSON column is all strings, and starts each episode with its task."""
    blocks = view.step_blocks([path])
    if not all(text[:1] in ("", '"') for _, block in blocks for text in block[path].values):
        return False
    firsts = replace(view, lengths=np.ones_like(view.lengths))
    pairs = zip(firsts.column(path).values, step_tasks(firsts, 0, len(view)))
    return all(json.loads(text) == task for text, task in pairs if text)
