"""The state, the cameras and the action, under the names that a robot-learning format has."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.keys import unescape
from rlrec.base.wording import listed
from rlrec.formats.exchange import DEPTH, PIXELS, STATE
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import ACTIONS, OBSERVATIONS, Block, ColumnType, final_path, paths_under

CAMERA, ARRAY = "camera", "array"
"""With `DEPTH`, the kinds of feature."""
_NAME = re.compile(r"\w[\w.-]{0,99}")
_SMALLEST_PICTURE = 16
_ROBOT_STATES = ("", "agent_pos")


class Convention(NamedTuple):
    """A format's usual names. A pattern takes the name of a leaf of the observations."""

    state: str
    action: str
    camera: str
    """For one that has no name."""
    cameras: str
    depths: str
    others: str = "{}"
    other_cameras: str = "{}"
    """For images that are not under `pixels`."""
    names_a_sole_camera: bool = True
    joins_state: bool = False
    """Whether the state must be one vector."""
    has_scalars: bool = False
    reserved: tuple[str, ...] = ()


class Feature(NamedTuple):
    """An array of the export. A camera is (height, width, 3), and depth (height, width, 1)."""

    name: str
    paths: list[str]
    """Several are set side by side."""
    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def is_action(self) -> bool:
        return self.paths[0].startswith(ACTIONS)

    def rows(self, block: Block, path_of: Callable[[str], str] = str) -> np.ndarray:
        parts = [block[path_of(path)].values for path in self.paths]
        if self.kind == CAMERA:
            return np.broadcast_to(fit.channels_last(parts[0]), (len(parts[0]), *self.shape))
        if parts[1:]:
            return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=self.dtype)
        return parts[0].reshape(len(parts[0]), *self.shape)

    def final_row(self, episode: Block) -> np.ndarray:
        return self.rows(episode, final_path)


def features_of(job: Job, convention: Convention) -> list[Feature]:
    """The observations' and last the action's. Text is left out. The job's notes list them."""
    schema = job.view.schema
    fit.need_numbers(job, job.actions)
    paths = [p for p in job.observations if not schema[p].is_text and all(schema[p].shape)]
    if not paths:
        job.refuse("observations without numbers", "Add a --filter of your own that makes some.")
    unfit = [path for path in job.observations if path not in paths]
    job.left_out += [*unfit, *map(final_path, unfit)]

    usual = _usual_names(job, convention, paths, [])
    given = [_given_name(usual, *sides) for sides in job.options.keys]
    taken = [path for _, own in given for path in own]
    named = [*given, *_usual_names(job, convention, paths, taken)]
    for name, count in Counter([*convention.reserved, *(name for name, _ in named)]).items():
        if count > 1:
            own = [each[0] for other, each in named if other == name]
            job.refuse(
                f"{listed(own)} as {name}, since that name is taken",
                f"Choose another, with --key NAME={own[-1]}.",
            )
    features = [_feature(job, convention, name, own) for name, own in named]
    features.sort(key=lambda feature: feature.is_action)
    job.notes.append(
        "; ".join(f"`{each.name}` is {' + '.join(each.paths)}" for each in features) + "."
    )
    return features


def label_of(path: str) -> str:
    """A leaf's keys as one name, less those that only group the state or the frames."""
    keys = [str(unescape(part)) for part in path.split("/")[1:]]
    keys = keys[keys[:1] in ([STATE], [PIXELS], [DEPTH]) :]
    return re.sub(r"[^\w.-]|^[.-]", "_", "_".join(keys))


def _kind_of(path: str, kind: ColumnType) -> str:
    if (len(kind.shape) == 2 or fit.is_image(kind)) and not path.startswith(ACTIONS):
        *sides, channels = fit.channels_last(np.empty((0, *kind.shape))).shape[1:]
        is_large = min(sides) >= _SMALLEST_PICTURE or PIXELS in path.split("/")
        if kind.dtype == "uint8" and channels in (1, 3) and is_large:
            return CAMERA
        if DEPTH in path and kind.shape[2:] in ((), (1,)) and kind.dtype in ("float32", "uint16"):
            return DEPTH
    return ARRAY


def _usual_names(
    job: Job, convention: Convention, paths: list[str], taken: list[str]
) -> list[tuple[str, list[str]]]:
    schema = job.view.schema
    kinds = {path: _kind_of(path, schema[path]) for path in paths}
    is_sole = list(kinds.values()).count(CAMERA) == 1 and not convention.names_a_sole_camera
    paths = [path for path in paths if path not in taken]
    vectors = [path for path in paths if len(schema[path].shape) < 2]
    state = [path for path in vectors if not label_of(path)]
    if convention.joins_state:
        state = [path for path in vectors if label_of(path) in _ROBOT_STATES][:1]
        state = state or [path for path in vectors if label_of(path) != "environment_state"]
    named = [(convention.state, state)] if state else []
    for path in (path for path in paths if path not in state):
        label, group = label_of(path), [*path.split("/"), ""][1]
        if kinds[path] == CAMERA:
            pattern = convention.cameras if group == PIXELS else convention.other_cameras
            name = pattern.format(label) if label and not is_sole else convention.camera
        elif kinds[path] == DEPTH and group == DEPTH:
            name = convention.depths.format(label or "camera")
        else:
            name = convention.others.format(label) if label else convention.state
        named.append((name, [path]))
    actions = [path for path in job.actions if path not in taken]
    return named + [(convention.action, actions)] * bool(actions)


def _given_name(usual: list[tuple[str, list[str]]], name: str, text: str) -> tuple[str, list[str]]:
    """From NAME=PATH, or from the old name and the new where only that makes sense."""
    leaves = [path for _, paths in usual for path in paths]

    def found(part: str) -> list[str]:
        by_name = [path for each, paths in usual if each == part for path in paths]
        by_label = [path for path in leaves if part and label_of(path) == part]
        return paths_under(leaves, part, f"{OBSERVATIONS}/{part}") or by_name or by_label

    def parts(side: str) -> list[list[str]]:
        return [found(part.strip()) for part in side.split(",")]

    if not all(parts(text)) and all(parts(name)):
        name, text = text, name
    if not all(parts(text)):
        raise UsageError(
            f"--key takes NAME=PATH, and there is no column {text!r}.{suggest(text, leaves)} "
            f"The columns are: {listed(leaves, 40)}."
        )
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"--key cannot name an array {name!r}. Use letters, digits, _, - and dots."
        )
    return name, [path for paths in parts(text) for path in paths]


def _feature(job: Job, convention: Convention, name: str, paths: list[str]) -> Feature:
    types = [job.view.schema[path] for path in paths]
    kinds = [_kind_of(path, each) for path, each in zip(paths, types)]
    dtype, shape = np.result_type(*(each.numpy_dtype for each in types)), types[0].shape
    if paths[1:]:
        if set(kinds) != {ARRAY} or len({path.partition("/")[0] for path in paths}) > 1:
            raise UsageError(
                f"--key cannot set {listed(paths)} side by side as {name}. Name each alone."
            )
        shape = (sum(math.prod(each.shape) for each in types),)
    elif kinds == [CAMERA]:
        *sides, channels = fit.channels_last(np.empty((0, *shape))).shape[1:]
        shape = (*sides, 3)
        if channels == 1:
            job.notes.append(f"{paths[0]} is grey, so its three channels are equal.")
    elif kinds == [DEPTH]:
        shape = (*shape[:2], 1)
    return Feature(name, paths, kinds[0], shape or (1,) * (not convention.has_scalars), dtype)


def paths_of(features: list[Feature]) -> list[str]:
    return [path for feature in features for path in feature.paths]
