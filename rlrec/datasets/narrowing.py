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

    Masks without an absent row go, as do columns without a present one, and a widened column
    whose rows all fit its space is narrowed. So equal episodes are stored alike, whatever they
    were taken from. Only the columns in doubt are read, and only until the doubt is settled.
    """
    leaves = space_leaves(observation_space, action_space)
    narrowable = {
        path: np.dtype(leaf.dtype)
        for path, leaf in leaves.items()
        if isinstance(leaf, ARRAY_SPACES) and view.schema[path].dtype != leaf.dtype.name
    }
    in_doubt = {
        path: each
        for path, each in view.schema.items()
        if each.masked or each.is_text or path in narrowable
    }
    present: Counter[str] = Counter()
    text_sizes: dict[str, tuple[int, int]] = {}
    for paths in (step_paths(in_doubt), episode_paths(in_doubt)):
        for first, block in view.blocks(paths):
            for path, column in block.items():
                present[path] += int(np.count_nonzero(presence(column)))
                if in_doubt[path].is_text:
                    sizes = [len(text.encode()) for text in column.values]
                    longest, total = text_sizes.get(path, (0, 0))
                    text_sizes[path] = max(longest, *sizes), total + sum(sizes)
                if path in narrowable and narrowed(column.values, narrowable[path]) is None:
                    del narrowable[path]
                    narrowable.pop(_twin(path), None)
            seen = first + len(column.values)
            only_masks = not any(path in narrowable or path in text_sizes for path in paths)
            if only_masks and all(0 < present[path] < seen for path in paths):
                break  # no later row can change that each is present in some rows only

    schema = dict(view.schema)
    for path in in_doubt:
        rows = len(view) if is_episode_path(path) else view.steps
        schema[path] = schema[path]._replace(masked=present[path] < rows)
        if path in narrowable:
            schema[path] = schema[path]._replace(dtype=narrowable[path].name)
        if (
            not present[path]
            and path not in leaves
            and not paths_under([path], SEEDS, REWARDS, AGENTS)
        ):
            del schema[path]
    return view.with_schema(schema), text_sizes


def _twin(path: str) -> str:
    """Returns the path of an observation column's final observations, or the other way round."""
    if path.startswith(FINAL_OBSERVATIONS):
        return OBSERVATIONS + path.removeprefix(FINAL_OBSERVATIONS)
    return FINAL_OBSERVATIONS + path.removeprefix(OBSERVATIONS)
