"""A LeRobot dataset of version 2 or 3, or one of GR00T's."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, warn
from rlrec.base.keys import escape
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.formats.arrays.columns import add_tasks
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.containers.arrow_tables import BatchReader
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile, array_with_gaps
from rlrec.formats.importing.images import EncodedRows, decode_image
from rlrec.formats.importing.roles import DONES
from rlrec.formats.importing.rows import Mapped, Rows, Taken, blocks_of
from rlrec.formats.importing.source import Imported, Provenance, Request
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.meta import Meta, Steps
from rlrec.formats.lerobot.tables import PURPOSE
from rlrec.formats.lerobot.video import VideoRows
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, paths_under
from rlrec.values.robot_names import DEPTH, PIXELS, STATE

FORMAT = "lerobot"
_SIGNALS = {
    REWARDS: layout.REWARD,
    DONES: layout.DONE,
    columns.TRUNCATEDS: layout.TRUNCATED,
    f"{columns.INFOS}/success": layout.SUCCESS,
}
_CAMERAS = ("image", "video")
_TASK = "task"


def recognises(path: str) -> bool:
    return os.path.isfile(f"{path}/{layout.INFO}")


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    """Opens a LeRobot dataset for import, with its cameras, tasks and splits."""
    meta = Meta(request)
    steps = Steps(meta, request.split)
    cameras = [name for name, each in meta.features.items() if each.get("dtype") in _CAMERAS]
    videos = [name for name in cameras if meta.features[name]["dtype"] == "video"]
    in_tables = [name for name in [*meta.features, *steps.fields] if name in steps.fields]
    in_tables = [name for name in dict.fromkeys(in_tables) if name not in cameras]
    with contextlib.ExitStack() as stack:
        stored = stack.enter_context(
            BatchReader(request, lambda: steps.batches(in_tables)).arrays()
        )
        arrays = {name: steps.in_order(each) for name, each in stored.items()}
        file = ArrayFile(request.name, "Parquet and MP4" if videos else "Parquet", arrays)
        file.layout = replace(layouts.LEROBOT, name=f"a LeRobot dataset of version {meta.version}")
        file.kept, file.cuts = Provenance(meta=meta.notes()), steps.cuts
        for name in [*meta.features, *sorted(steps.partial)]:
            if name not in (*steps.fields, *videos, *layout.INDICES, layout.TIMESTAMP):
                file.unread[name] = "is missing from the Parquet files, or from some of them"
        details = _details(file, meta, steps)
        for name in (name for name in cameras if name not in file.unread):
            _add_camera(file, _Cameras(request, meta, steps, stack), name, details)
        _take_tasks(file, meta, details)
        _drop_bookkeeping(file, meta)
        _take_episode_columns(file, meta)
        # GR00T ignores the cameras that it does not use, so an unreadable one only gets a warning.
        ignored = file.unread.keys() & meta.unused_cameras()
        keys = {p: n for p, n in _keys(file, meta).items() if n not in ignored or p in request.keys}
        flags = _flags_to_keep(file, request)
        file.steps |= {path: file.arrays[name] for path, name in flags.items()}
        file.details = dict(details)
        found = imported_as_laid_out(file, keys | _SIGNALS, request)
        found.names |= flags
        if lossy := [name for name in videos if name in found.names.values()]:
            warn(
                f"LeRobot stored {listed(lossy)} as video, which is lossy: the imported frames "
                "are not exactly those that the camera gave."
            )
        yield found


def _details(file: ArrayFile, meta: Meta, steps: Steps) -> layout.Details:
    """Returns what an export needs to restore this dataset's features, types and GR00T files."""
    arrow = require("pyarrow", PURPOSE)
    details = layout.Details(features=meta.features, types={}, arrow_types={})
    for name, array in file.arrays.items():
        if array.is_numbers:
            details["types"][name] = array.rows.dtype.name, list(array.shape[1:])
        elif array.is_json and name in steps.fields:
            schema = arrow.schema([steps.fields[name]]).serialize().to_pybytes()
            details["arrow_types"][name] = schema.hex()
    if meta.modality:
        details["modality"] = meta.modality
    if tools := meta.info.get("tools"):
        details["tools"] = json.dumps(tools)
    return details


class _Cameras:
    """Opens the frames of a dataset's cameras, and raises for one that cannot be read."""

    def __init__(
        self, request: Request, meta: Meta, steps: Steps, stack: contextlib.ExitStack
    ) -> None:
        self.meta, self._scratch, self._steps, self._stack = meta, request.scratch, steps, stack

    def video(self, name: str, timestamps: Array | None) -> VideoRows:
        meta, clips = self.meta, self.meta.clips(name)
        for path in dict.fromkeys(clip.file for clip in clips):
            meta.check(path, "the dataset")
        times = timestamps.rows if timestamps and timestamps.is_numbers else None
        rows = VideoRows(clips, self._steps.cuts, times, meta.fps, meta.features[name])
        self._stack.callback(rows.close)
        return rows

    def images(self, name: str) -> Rows:
        rows = EncodedRows(self._scratch, self._stack, decode_image)
        for batch in self._steps.batches([name]):
            try:
                rows.add(map(self._image_file, batch.column(name).to_pylist()))
            except require("PIL", "Importing images", "pillow").UnidentifiedImageError:
                raise RlrecError("its first image is no PNG, JPEG or TIFF file") from None
        return self._steps.in_order(Array(rows)).rows

    def _image_file(self, cell: object) -> bytes:
        """Returns the bytes of the image that a cell holds, or names as a dataset's file."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str):
            raise RlrecError("some of its rows hold no image")
        root = self.meta.root.absolute()
        path = root / os.path.normpath(root / cell)
        if root not in path.parents or not path.is_file():
            raise RlrecError(f"its image {cell} is not in the dataset")
        return path.read_bytes()


def _add_camera(file: ArrayFile, cameras: _Cameras, name: str, details: layout.Details) -> None:
    """Adds a camera's frames to the file's arrays, or notes why they cannot be read."""
    feature = cameras.meta.features[name]
    if is_video := feature["dtype"] == "video":
        cameras.meta.clips(name)  # a template that is wrong concerns more than this camera
    try:
        timestamps = file.arrays.get(layout.TIMESTAMP)
        rows = cameras.video(name, timestamps) if is_video else cameras.images(name)
    except RlrecError as error:
        file.unread[name] = f"cannot be read: {error}".rstrip(".")
        return
    # 8 bits of depth are only levels, and a video that has a scale is in metres whatever its unit.
    has_unit = rows.dtype != np.uint8 and not (isinstance(rows, VideoRows) and rows.has_metres)
    unit = layout.camera_info(feature).get("depth_unit")
    if layout.is_depth(feature) and has_unit and unit == "mm":
        details["types"][name] = rows.dtype.name, list(rows.shape[1:])
        rows = Mapped(rows, lambda mm: (mm / layout.MILLIMETRES_IN_METRE).astype(np.float32))
    file.arrays[name] = Array(rows)


def _numbers(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the blocks of a column of single numbers, which some files store as lists of one."""
    return ((start, block.reshape(len(block))) for start, block in blocks_of(array.rows))


def _take_tasks(file: ArrayFile, meta: Meta, details: layout.Details) -> None:
    """Adds each step's task, from `task_index`, GR00T's annotation or the table of episodes."""
    tasks, cuts = meta.texts(layout.TASKS), file.cuts
    assert cuts is not None
    annotations = [name for name in meta.annotations() if name in details["types"]]
    numbered = {name: layout.TASKS for name in annotations if name != layout.TASK_INDEX}
    tables = {layout.TASKS: tasks}
    if "subtask_index" in details["types"] and (subtasks := meta.texts(layout.SUBTASKS)):
        tables[layout.SUBTASKS], numbered["subtask_index"] = subtasks, layout.SUBTASKS
    described = [name for name in annotations if "validity" not in name]
    name = next((each for each in (layout.TASK_INDEX, *described) if each in details["types"]), "")
    used: list[int] = []
    if name and tasks:
        blocks = _numbers(file.arrays[name])
        used = list(dict.fromkeys(each for _, block in blocks for each in block.tolist()))
        if unknown := [each for each in used if each not in tasks]:
            raise DamagedError(
                f"{name} in {file.name} is {unknown[0]} in some rows, and its meta folder lists no "
                "task of that number. Add it there."
            )
        numbers, texts = file.arrays[name].rows, tasks
    else:
        listed_tasks = (row.get(layout.TASKS) or [""] for row in meta.episodes)
        texts = {at: own if isinstance(own, str) else own[0] for at, own in enumerate(listed_tasks)}
        numbers = Taken(np.arange(len(cuts)), cuts[-1], lambda at: cuts.searchsorted(at, "right"))
    own_name = _TASK if _TASK not in file.arrays else f"{_TASK} by its number"
    file.arrays[own_name] = Array(
        Mapped(
            numbers,
            lambda rows: columns.text_array(texts[each] or "" for each in rows.ravel().tolist()),
        )
    )
    add_tasks(file, own_name)
    if numbered or used != list(range(len(tasks))):
        details["numbered"] = numbered
        details["texts"] = {table: sorted(own.items()) for table, own in tables.items()}


def _drop_bookkeeping(file: ArrayFile, meta: Meta) -> None:
    """Drops the indices and timestamps that an export would compute again just as they are."""
    assert file.cuts is not None
    offsets = np.append(0, file.cuts)

    def counts_steps(name: str, rate: float) -> bool:
        if name not in file.arrays or not file.arrays[name].is_numbers:
            return False
        for start, block in _numbers(file.arrays[name]):
            rows = np.arange(start, start + len(block))
            steps = rows - offsets[offsets.searchsorted(rows, "right") - 1]
            if (block != (steps / rate).astype(np.result_type(block, np.float32))).any():
                return False
        return True

    if meta.fps and counts_steps(layout.TIMESTAMP, meta.fps):
        file.discard(layout.TIMESTAMP, "it follows from the frame rate")
    for name in layout.INDICES:
        if name != layout.FRAME_INDEX or counts_steps(name, 1):
            file.discard(name, "it follows from the episodes")


def _take_episode_columns(file: ArrayFile, meta: Meta) -> None:
    """Adds the splits, and any extra columns of the table of episodes, as episode columns."""
    for name, flags in meta.splits().items():
        file.episodes[f"{columns.SPLITS}/{escape(name)}"] = Array(flags)
    for name in meta.episode_facts():
        values = [row.get(name) for row in meta.episodes]
        if any(each is not None for each in values):
            file.episodes[f"{layout.EPISODE_FACTS}/{escape(name)}"] = array_with_gaps(values)


def _flags_to_keep(file: ArrayFile, request: Request) -> dict[str, str]:
    """Returns `{extra's path: name}` for LeRobot's end flags, if an export could not restore them.

    That is so if an episode's last row is not flagged, or options change how episodes end.
    """
    assert file.cuts is not None
    names = [name for name in (layout.DONE, layout.TRUNCATED) if name in file.arrays]
    if layout.TRUNCATED in names:
        lasts = file.arrays[names[0]].at(file.cuts - 1)
        is_lost = not lasts.rows[:].all()
    else:
        is_lost = bool(request.unknown_ends or request.episode_length or request.spaces)
    return {f"{columns.EXTRAS}/{name}": name for name in names if is_lost}


def _keys(file: ArrayFile, meta: Meta) -> dict[str, str]:
    """Returns the names of the observations' and actions' arrays, by their columns' paths."""
    declared = {
        name: feature
        for name, feature in meta.features.items()
        if name in file.arrays or feature.get("dtype") in _CAMERAS
    }
    with_undeclared: dict[str, JsonObject] = declared | {
        name: {} for name, a in file.arrays.items() if a.is_numbers and name not in declared
    }
    # A column that meta/info.json does not list counts only if no listed one fits.
    keys = _observation_keys(declared) or _observation_keys(with_undeclared)
    keys |= _action_keys(declared) or _action_keys(with_undeclared)
    for name in paths_under(file.arrays, *keys.values()):
        array = file.arrays[name]
        if len(array.shape) == 1 and array.is_numbers:  # Parquet has a vector of one as a number
            file.arrays[name] = array._replace(rows=Mapped(array.rows, lambda x: x[:, None]))
    return keys


def _observation_keys(features: dict[str, JsonObject]) -> dict[str, str]:
    """Returns `{column's path: feature's name}` for the observations.

    The paths are those that `--pixels` would record: state, pixels/NAME and depth/NAME.
    """
    paths = {}
    for name, feature in features.items():
        key = name.removeprefix("observation.")
        if feature.get("dtype") in _CAMERAS:
            group, key = DEPTH if layout.is_depth(feature) else PIXELS, key.removeprefix("images.")
            short = key.removesuffix("_depth") if group == DEPTH else key
            is_taken = f"{group}/{escape(short)}" in paths
            paths[f"{group}/{escape(name if is_taken else short)}"] = name
        elif (key != name or name == STATE) and feature.get("dtype") not in ("string", "language"):
            paths[escape(name if key in (PIXELS, DEPTH) or escape(key) in paths else key)] = name
    if [path for path in paths if path.startswith(f"{PIXELS}/")] == [f"{PIXELS}/image"]:
        paths[PIXELS] = paths.pop(f"{PIXELS}/image")
    if list(paths) in ([STATE], [PIXELS]):
        return {OBSERVATIONS: next(iter(paths.values()))}
    return {f"{OBSERVATIONS}/{path}": name for path, name in paths.items()}


def _action_keys(features: dict[str, JsonObject]) -> dict[str, str]:
    if whole := [name for name in ("action", "actions") if name in features]:
        return {ACTIONS: whole[0]}
    parts = (name for name in features if name.startswith(("action.", "actions.")))
    return {f"{ACTIONS}/{escape(name.partition('.')[2])}": name for name in parts}
