"""The types that a view's rows need, which can be less than those of the tables around them."""

from collections import Counter

import numpy as np

from rlrec.datasets.view import View
from rlrec.values.columns import (
    AGENTS,
    FINAL_OBSERVATIONS,
    OBSERVATIONS,
    REWARDS,
    SEEDS,
    is_episode_path,
    paths_under,
)
from rlrec.values.numbers import narrowed
from rlrec.values.schema import episode_paths, presence, step_paths
from rlrec.values.spaces import ARRAY_SPACES, space_leaves
from rlrec.values.types import Space


def narrowest_dtypes(
    view: View, observation_space: Space, action_space: Space
) -> tuple[View, dict[str, tuple[int, int]]]:
    """Returns the view in the types to store, and each text column's longest and total bytes.

    A mask that hides no row is dropped, and so is a column with no present row. A column whose
    dtype is wider than its space's gets the space's dtype if all its values fit. So equal episodes
    are stored alike, whatever they were taken from. Only the columns that might change are read,
    and only until that is decided.
    """
    leaves = space_leaves(observation_space, action_space)
    narrowable = {
        path: np.dtype(leaf.dtype)
        for path, leaf in leaves.items()
        if isinstance(leaf, ARRAY_SPACES) and view.schema[path].dtype != leaf.dtype.name
    }
    undecided = {
        path: each
        for path, each in view.schema.items()
        if each.masked or each.is_text or path in narrowable
    }
    present_rows: Counter[str] = Counter()
    text_sizes: dict[str, tuple[int, int]] = {}
    for paths in (step_paths(undecided), episode_paths(undecided)):
        for first, block in view.blocks(paths):
            for path, column in block.items():
                present_rows[path] += int(np.count_nonzero(presence(column)))
                if undecided[path].is_text:
                    sizes = [len(text.encode()) for text in column.values]
                    longest, total = text_sizes.get(path, (0, 0))
                    text_sizes[path] = max(longest, *sizes), total + sum(sizes)
                if path in narrowable and narrowed(column.values, narrowable[path]) is None:
                    del narrowable[path]
                    narrowable.pop(_paired_path(path), None)
            rows_read = first + len(column.values)
            only_masks = not any(path in narrowable or path in text_sizes for path in paths)
            if only_masks and all(0 < present_rows[path] < rows_read for path in paths):
                break  # no later row can change that each is present in some rows only

    schema = dict(view.schema)
    for path in undecided:
        rows = len(view) if is_episode_path(path) else view.steps
        schema[path] = schema[path]._replace(masked=present_rows[path] < rows)
        if path in narrowable:
            schema[path] = schema[path]._replace(dtype=narrowable[path].name)
        if (
            not present_rows[path]
            and path not in leaves
            and not paths_under([path], SEEDS, REWARDS, AGENTS)
        ):
            del schema[path]
    return view.with_schema(schema), text_sizes


def _paired_path(path: str) -> str:
    """Returns the path of an observation column's final observations, or the other way round."""
    if path.startswith(FINAL_OBSERVATIONS):
        return OBSERVATIONS + path.removeprefix(FINAL_OBSERVATIONS)
    return FINAL_OBSERVATIONS + path.removeprefix(OBSERVATIONS)
