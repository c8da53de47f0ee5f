"""A dataset with an expert's actions in place of those that were taken, for --expert-labels."""

import functools
from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.datasets.contents import Contents, manifest_for_view
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.provenance import transformed
from rlrec.datasets.view import View
from rlrec.values.columns import (
    ACTIONS,
    EXPERT_ACTIONS,
    LOG_PROBS,
    Column,
    label_path,
    paths_under,
)
from rlrec.values.schema import presence


def with_expert_labels(contents: Contents) -> Contents:
    """Returns the dataset with the expert's action in each step that has one.

    The other steps keep their own, so that demonstrations can be among the inputs.
    """
    view, schema = contents.view, contents.view.schema
    if not paths_under(schema, EXPERT_ACTIONS):
        raise RlrecError(
            f"{contents.place} has no {EXPERT_ACTIONS} for --expert-labels. Record with --expert."
        )
    with_expert = [each for each in contents.manifest.sources if "experts" in each["policy"]]
    if any(transformed(s, ACTIONS) and not transformed(s, EXPERT_ACTIONS) for s in with_expert):
        raise RlrecError(
            f"A transform changed the actions of {contents.place}, but not {EXPERT_ACTIONS}. Give "
            "--expert-labels to that transform instead."
        )
    actions = {}
    for path in paths_under(schema, ACTIONS):
        own, label = schema[path], schema.get(label_path(path))
        if label is None or own.is_text or label.is_text or label.shape != own.shape:
            raise RlrecError(
                f"--expert-labels needs numbers in {label_path(path)} that are shaped like {path}. "
                "Make the labels yourself with `rlrec transform --map`."
            )
        dtype = np.result_type(own.dtype, label.dtype)
        read = functools.partial(_labelled_rows, view, path, dtype)
        actions[path] = Added(own._replace(dtype=dtype.name), read)
    outdated = paths_under(schema, EXPERT_ACTIONS, LOG_PROBS)
    view = with_columns(view, actions)
    view = view.with_schema({p: each for p, each in view.schema.items() if p not in outdated})
    sources = [source | {"relabelled": True} for source in contents.manifest.sources]
    manifest = replace(manifest_for_view(contents.manifest, view), sources=sources, run=None)
    return replace(contents, view=view, manifest=manifest)


def _labelled_rows(view: View, path: str, dtype: np.dtype, start: int, stop: int) -> Column:
    block = view.read_steps(start, stop, [path, label_path(path)])
    own, label = block[path], block[label_path(path)]
    values, has_label = own.values.astype(dtype), presence(label)
    values[has_label] = label.values[has_label]
    return Column(values, own.mask)
