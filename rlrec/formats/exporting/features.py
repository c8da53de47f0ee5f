"""The state, the cameras, the action and other columns, under a robot-learning format's names."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.wording import listed
from rlrec.filters.numeric import ScaleActions
from rlrec.formats.exchange import TYPES
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.aligned import NEXT_INFOS, Aligned, final_of_shifted_info, own_path
from rlrec.formats.exporting.imported import unite_columns
from rlrec.formats.exporting.job import Job
from rlrec.values import robot_names
from rlrec.values.columns import (
    ACTIONS,
    EXPERT_ACTIONS,
    INFOS,
    OBSERVATIONS,
    OUTPUT_ROOTS,
    RESET_INFOS,
    REWARDS,
    STEP_TASKS,
    TASKS,
    TEXT,
    Block,
    ColumnType,
    blank,
    final_path,
    paths_under,
)
from rlrec.values.numbers import narrowed
from rlrec.values.robot_names import DEPTH, PIXELS

CAMERA, ARRAY = "camera", "array"
"""Two kinds of feature. The others are `DEPTH` and `TEXT`."""
OBSERVATION, OTHER, ACTION = _ROLES = "observation", "other", "action"
_NAME = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,9}")
_UNFIT_NAME = re.compile(r"(^|/)(\.[^/]*)?(/|$)|[\\,*\x00-\x1f]")
"""Matches an import's name for arrays that it set side by side, or one that is no safe path."""
_SMALLEST_PICTURE = 16


class Convention(NamedTuple):
    """A format's usual names and rules for features, which are the arrays that it exports.

    In a name pattern, `{}` stands for the key of a part of the observation.
    """

    state: str
    action: str
    camera: str
    """The name of a camera that has none of its own."""
    cameras: str
    depths: str
    others: str = "{}"
    other_cameras: str = "{}"
    """The pattern for images that are not under `pixels`."""
    names_a_sole_camera: bool = True
    joins_state: bool = False
    """Whether the state must be one vector."""
    has_scalars: bool = False
    reserved: tuple[str, ...] = ()
    """The names that the export itself writes, which only an imported feature can take.

    The export makes the rows of the episodes that lack such a feature.
    """
    keeps_origin: bool = False
    """Whether the export can write a feature that `is_original`."""
    skips_absent_arrays: bool = False
    """Whether an episode can do without an imported feature, as it did in the imported file."""
    group: str = ""
    """The start of the names in the file that a feature's name leaves out, such as `data/`."""


class Feature(NamedTuple):
    """An array of the export. Cameras and depth are (height, width, channels), and text is ()."""

    name: str
    paths: list[str]
    """The feature's columns in the job's view. Several are set side by side."""
    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    role: str = OBSERVATION
    """`OBSERVATION`, `ACTION`, or `OTHER` for infos, extras and actions that were replaced."""
    is_original: bool = False
    """Whether the feature was imported from this format, with `name` as its whole name."""

    def rows(self, block: Block, path_of: Callable[[str], str] = str) -> np.ndarray:
        """Returns the feature's rows in a block. `path_of` maps its paths to the block's."""
        parts = [block[path_of(path)].values for path in self.paths]
        if self.kind == CAMERA:
            frames = parts[0] if self.is_original else fit.channels_last(parts[0])
            return np.broadcast_to(frames, (len(frames), *self.shape))
        if len(parts) > 1:
            return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=self.dtype)
        return parts[0].reshape(len(parts[0]), *self.shape).astype(self.dtype, copy=False)

    def final_row(self, episode: Block, spare: str | None) -> np.ndarray:
        """Returns the feature's extra row after an episode's last step.

        That is the row that an import kept in the episode column `spare`, or else the value at the
        final observation, or else a blank row for what only steps have.
        """
        if spare:
            return episode[spare].values.reshape(1, *self.shape).astype(self.dtype)
        if all(_final_of(path) in episode for path in self.paths):
            return self.rows(episode, _final_of)
        return blank(ColumnType(TEXT if self.kind == TEXT else self.dtype.name, self.shape), 1)


class _Named(NamedTuple):
    """The name of a feature to export, and its columns, whose type is not worked out yet."""

    name: str
    columns: list[str]
    """The columns' paths in the dataset, or under `NEXT_INFOS`."""
    role: str
    is_original: bool = False


def features_of(job: Job, convention: Convention) -> list[Feature]:
    """Returns the arrays to export, named by --key, by an earlier import or by the format.

    The observations come first, then any others, and last the actions.
    """
    unite_columns(job)
    original = _original_names(job, convention)
    defaults = _default_names(job, convention, original, [])
    from_keys = [_given_name(job, convention, defaults, *sides) for sides in job.options.keys]
    taken = [path for each in from_keys for path in each.columns if _role_of([path]) == each.role]
    if any(each.role == ACTION and _role_of(each.columns) != ACTION for each in from_keys):
        from_keys = [
            each._replace(role=OTHER) if _are_actions(each) else each for each in from_keys
        ]
        taken += job.actions
    named = [*from_keys, *_default_names(job, convention, original, taken)]
    _check_names(job, convention, named)
    features = list(filter(None, (_feature(job, convention, each) for each in named)))
    features.sort(key=lambda feature: _ROLES.index(feature.role))
    unused = [path for path in job.observations | job.actions if path not in paths_of(features)]
    job.leave_out([*unused, *map(final_path, paths_under(unused, OBSERVATIONS))])
    job.notes.append(
        "; ".join(f"`{f.name}` is {' + '.join(map(own_path, f.paths))}" for f in features) + "."
    )
    return features


def label_of(path: str) -> str:
    """Returns the keys of the dataset's column behind an export's, joined as one name."""
    return robot_names.label_of(own_path(path))


def paths_of(features: list[Feature]) -> list[str]:
    return [path for feature in features for path in feature.paths]


def reward_dtype(job: Job) -> np.dtype:
    """Returns the dtype that the rewards were imported from if no value changes, else their own."""
    kind, name = job.view.schema[REWARDS], job.imported_names.get(REWARDS, REWARDS)
    rewards = Feature(name, [REWARDS], ARRAY, kind.shape, kind.numpy_dtype)
    return in_original_type(job, rewards, name).dtype


def in_original_type(job: Job, feature: Feature, name: str) -> Feature:
    """Returns the feature with the dtype that the array `name` had in the imported file.

    The dtype stays as it is if the cast would change a value. A single number also gets back its
    original shape, () or (1,). A feature that was not imported is returned unchanged.
    """
    types = job.imported_details.get(TYPES, {})
    if name not in types or feature.kind != ARRAY or len(feature.paths) > 1:
        return feature
    (path,), dtype, shape = feature.paths, np.dtype(types[name][0]), tuple(types[name][1])
    if shape in ((), (1,)) and feature.shape in ((), (1,)):
        feature = feature._replace(shape=shape)
    blocks = (block[path].values for _, block in job.view.step_blocks([path]))
    if dtype == feature.dtype or all(narrowed(each, dtype) is not None for each in blocks):
        return feature._replace(dtype=dtype)
    return feature


def _final_of(path: str) -> str:
    """Returns the path under which an observation's or info's value after the last step is."""
    return final_path(path) if paths_under([path], OBSERVATIONS) else final_of_shifted_info(path)


def _role_of(columns: list[str]) -> str:
    """Returns `OBSERVATION` if any column is one, `ACTION` if all are, and else `OTHER`."""
    if paths_under(columns, OBSERVATIONS):
        return OBSERVATION
    return ACTION if columns == paths_under(columns, ACTIONS) else OTHER


def _are_actions(named: _Named) -> bool:
    return _role_of(named.columns) == ACTION


def _kind_of(path: str, kind: ColumnType) -> str:
    """Returns whether a column is exported as `TEXT`, a `CAMERA`, `DEPTH` or an `ARRAY`."""
    if kind.is_text:
        return TEXT
    if (len(kind.shape) == 2 or fit.is_image(kind)) and not path.startswith(ACTIONS):
        *sides, channels = fit.channels_last(np.empty((0, *kind.shape))).shape[1:]
        is_large = min(sides) >= _SMALLEST_PICTURE or PIXELS in path.split("/")
        if kind.dtype == "uint8" and channels in (1, 3) and is_large:
            return CAMERA
        if DEPTH in path and kind.shape[2:] in ((), (1,)) and kind.dtype in ("float32", "uint16"):
            return DEPTH
    return ARRAY


def _original_names(job: Job, convention: Convention) -> list[_Named]:
    """Returns the columns that were imported from this format, each with its name there."""
    names = job.imported_names if convention.keeps_origin else {}
    schema, found = job.contents.view.schema, dict[str, _Named]()
    for path in paths_under(names, OBSERVATIONS, ACTIONS, INFOS, *OUTPUT_ROOTS):
        if path not in schema or _UNFIT_NAME.search(names[path]):
            continue
        column, key = path, path.removeprefix(INFOS)
        # An import shifted the info only if it took the reset's from the same array.
        if key != path and names.get(RESET_INFOS + key) != names[path]:
            column = NEXT_INFOS + key
        name = names[path].removeprefix(convention.group)
        found.setdefault(name, _Named(name, [column], _role_of([path]), True))
    return list(found.values())


def _default_names(
    job: Job, convention: Convention, original: list[_Named], taken: list[str]
) -> list[_Named]:
    """Returns a name for each observation and action column that --key has not `taken`.

    A column keeps its `original` name from an import. The rest get the format's usual names.
    """
    schema = job.view.schema
    paths = [p for p in job.observations if not schema[p].is_text and all(schema[p].shape)]
    if not paths:
        job.refuse("observations without numbers", "Add a --filter of your own that makes some.")
    kinds = {path: _kind_of(path, schema[path]) for path in paths}
    is_sole = list(kinds.values()).count(CAMERA) == 1 and not convention.names_a_sole_camera
    taken = list(map(own_path, taken))
    named = [each for each in original if own_path(each.columns[0]) not in taken]
    taken += [each.columns[0] for each in original]
    paths = [path for path in paths if path not in taken]
    vectors = [path for path in paths if len(schema[path].shape) < 2]
    state = [path for path in vectors if not label_of(path)]
    if convention.joins_state and not any(each.role == OBSERVATION for each in original):
        chosen = robot_names.vectors_of_state(list(map(own_path, vectors)))
        state = [path for path in vectors if own_path(path) in chosen]
        rounded = _rounded(state, [schema[path] for path in state])
        state = [path for path in state if path not in rounded]
    if state:
        named.append(_Named(convention.state, state, OBSERVATION))
    for path in (path for path in paths if path not in state):
        label, group = label_of(path), [*path.split("/"), ""][1]
        if kinds[path] == CAMERA:
            pattern = convention.cameras if group == PIXELS else convention.other_cameras
            name = pattern.format(label) if label and not is_sole else convention.camera
        elif kinds[path] == DEPTH and group == DEPTH:
            name = convention.depths.format(label or "camera")
        else:
            name = convention.others.format(label) if label else convention.state
        named.append(_Named(name, [path], OBSERVATION))
    if actions := [path for path in job.actions if path not in taken]:
        fit.need_numbers(job, actions)
        named.append(_Named(convention.action, actions, ACTION))
    return named


def _rounded(paths: list[str], types: list[ColumnType]) -> list[str]:
    """Returns those columns whose whole numbers would change if all were set side by side."""
    is_float = bool(types) and np.result_type(*(each.numpy_dtype for each in types)).kind == "f"
    return [path for path, each in zip(paths, types) if each.big and is_float]


def _given_name(
    job: Job, convention: Convention, defaults: list[_Named], name: str, text: str
) -> _Named:
    """Returns the name and columns that `--key name=text` asks for, or raises if there are none.

    `text` lists columns by path, default name or key. The two sides may also be swapped.
    """
    schema, leaves = job.contents.view.schema, [*job.observations, *job.actions]
    others = paths_under(schema, INFOS, *OUTPUT_ROOTS, RESET_INFOS, REWARDS)
    if job.options.task or schema.keys() & {TASKS, STEP_TASKS}:
        others.append(STEP_TASKS)
    as_returned = [NEXT_INFOS + path.removeprefix(INFOS) for path in paths_under(schema, INFOS)]

    def columns_named(part: str) -> list[str]:
        by_path = paths_under(leaves, part, f"{OBSERVATIONS}/{part}")
        by_name = [path for each in defaults if each.name == part for path in each.columns]
        by_label = [path for path in leaves if part and label_of(path) == part]
        return by_path or by_name or by_label or paths_under([*others, *as_returned], part)

    def parts(side: str) -> list[list[str]]:
        return [columns_named(part.strip()) for part in side.split(",")]

    if not all(parts(text)) and all(parts(name)) and "/" not in text:
        name, text = text, name
    if not all(parts(text)):
        raise UsageError(
            f"--key takes NAME=PATH, and there is no column {text!r}."
            f"{suggest(text, leaves + others)} The columns are: {listed(leaves + others, 40)}."
        )
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"--key cannot name an array {name!r}. Use letters, digits, _, - and dots."
        )
    columns = [path for paths in parts(text) for path in paths]
    role, actions = _role_of(columns), [each for each in defaults if each.role == ACTION]
    if role != ACTION and name in (ACTION, ACTIONS, *(each.name for each in actions)):
        name, role = convention.action if len(actions) > 1 else actions[0].name, ACTION
    return _Named(name, columns, role)


def _check_names(job: Job, convention: Convention, named: list[_Named]) -> None:
    """Raises if a feature's name is reserved, comes twice, or names a group of others."""
    free = {each.name for each in named if each.is_original}
    names = [*(set(convention.reserved) - free), *(each.name for each in named)]
    groups = {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
    counts = Counter(names)
    for name in (each.name for each in named):
        if counts[name] > 1 or name in groups:
            own = [own_path(each.columns[0]) for each in named if each.name == name]
            job.refuse(
                f"{listed(own)} as {name}, since that name is taken",
                f"Choose another, with --key NAME={own[-1]}.",
            )


def _feature(job: Job, convention: Convention, named: _Named) -> Feature | None:
    """Works out the kind, shape and dtype of a named array, and raises if it cannot be exported.

    Returns None instead for an imported info or extra, which is then left out with a note.
    """
    name, columns, role, is_original = named
    aligned = [Aligned(job, each) for each in columns]
    is_optional = is_original and role == OTHER
    if is_optional and (convention.skips_absent_arrays or name in convention.reserved):
        aligned[0].has_gaps = False
    for each in aligned:
        if flaw := _flaw(each, role):
            if is_optional:
                job.notes.append(f"`{name}` is left out, since it {flaw}.")
                return None
            job.refuse(f"{each.column} as {name}, since it {flaw}", _advice(each))
    types = [each.type for each in aligned]
    kinds = [ARRAY if role == ACTION else _kind_of(*pair) for pair in zip(columns, types)]
    kind, shape = kinds[0], types[0].shape
    if len(columns) > 1:
        _check_joinable(named, kinds, types)
        shape = (sum(math.prod(each.shape) for each in types),)
    elif is_original:
        kind = kind if kind == TEXT or shape[2:] in ((1,), (3,)) else ARRAY
    elif kind == CAMERA:
        *sides, channels = fit.channels_last(np.empty((0, *shape))).shape[1:]
        shape = (*sides, 3)
        if channels == 1:
            job.notes.append(f"{columns[0]} is grey, so its three channels are equal.")
    elif kind == DEPTH:
        shape = (*shape[:2], 1)
    if not (shape or convention.has_scalars or is_original or kind == TEXT):
        shape = (1,)
    is_scaled = _are_actions(named) or paths_under(named.columns, EXPERT_ACTIONS)
    if job.bounds_scaled is not None and role == ACTION and not is_scaled:
        return _scaled(job, named, aligned)
    paths = [_path_in_view(job, each, is_original) for each in aligned]
    dtype = np.result_type(*(each.numpy_dtype for each in types))
    feature = Feature(name, paths, kind, shape, dtype, role, is_original)
    return in_original_type(job, feature, convention.group + name) if is_original else feature


def _scaled(job: Job, named: _Named, aligned: list[Aligned]) -> Feature:
    """Returns a column that --key exports as the actions, scaled as `scale-actions` scales those.

    Such a column is, for example, an expert's actions in the infos.
    """
    (column, *others), box, scale = aligned, job.bounds_scaled, ScaleActions()
    if others or not fit.is_like_action(box, column.type):
        job.refuse(
            f"{listed(named.columns)} as scaled actions, since the bounds are those of {box}",
            "Drop --filter scale-actions.",
        )
    scale.bind(job.contents.observation_space, box)
    column.type = ColumnType(box.dtype.name, box.shape)
    path = column.add(lambda rows: scale.actions(rows.reshape(-1, *box.shape).astype(box.dtype)))
    job.notes.append(f"{column.column} is scaled like the actions that were taken.")
    return Feature(named.name, [path], ARRAY, box.shape or (1,), box.dtype, ACTION)


def _flaw(column: Aligned, role: str) -> str | None:
    """Returns why a column cannot have this role, as a clause that follows "it", or None."""
    if column.type.is_text and role == ACTION:
        return "is text, or has no fixed shape"
    if column.type.numpy_dtype.kind == "c" or not all(column.type.shape):
        return "holds no real numbers"
    if column.has_gaps and (role == ACTION or not column.filling):
        return "lacks some rows"
    return None


def _advice(column: Aligned) -> str:
    if column.has_gaps and not column.type.is_text:
        return "Fill them with `rlrec transform`, as numpy.ma.filled does, or drop that --key."
    return "Make an array of numbers of it with `rlrec transform`, or drop that --key."


def _check_joinable(named: _Named, kinds: list[str], types: list[ColumnType]) -> None:
    """Raises unless these columns can be concatenated into one vector without loss."""
    name, columns, role, _ = named
    has_actions = role != ACTION and paths_under(columns, ACTIONS) not in ([], columns)
    if set(kinds) != {ARRAY} or has_actions:
        raise UsageError(
            f"--key cannot set {listed(columns)} side by side as {name}. Name each alone."
        )
    if rounded := _rounded(columns, types):
        raise UsageError(
            f"{rounded[0]} has whole numbers past 2**53, which would be rounded beside the other "
            f"parts of {name}. Name it alone, with --key NAME={rounded[0]}."
        )


def _path_in_view(job: Job, column: Aligned, is_original: bool) -> str:
    """Returns a column's path in the job's view. An info or extra is added to that view first."""
    if paths_under([column.name], OBSERVATIONS, ACTIONS):
        return column.name
    if column.has_gaps:
        job.notes.append(f"Rows that lack {column.column} hold {column.filling}.")
    if paths_under([column.column], INFOS) and not is_original:
        job.notes.append(
            f"Row t has {column.column} as it came with observation t."
            if column.is_shifted
            else f"Row t has {column.column} as step t returned it, like the reward."
        )
    return column.add()
