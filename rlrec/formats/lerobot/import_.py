"""A LeRobot dataset of version 2 or 3."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, warn
from rlrec.base.keys import escape
from rlrec.base.wording import listed
from rlrec.formats.arrays.arrow_tables import BatchReader, parquet_batches
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.arrays.roles import DONES
from rlrec.formats.arrays.tasks import add_tasks
from rlrec.formats.exchange import DEPTH, PIXELS, STATE
from rlrec.formats.importing.encoded import EncodedRows, decode_image
from rlrec.formats.importing.layouts import LEROBOT
from rlrec.formats.importing.rows import Mapped, blocks_of
from rlrec.formats.importing.source import Imported, Provenance, Request
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.frames import VideoRows
from rlrec.formats.lerobot.meta import Meta
from rlrec.values.columns import ACTIONS, INFOS, OBSERVATIONS, REWARDS, TRUNCATEDS, text_array

FORMAT = "lerobot"
_SIGNALS = {
    REWARDS: layout.REWARD,
    DONES: layout.DONE,
    TRUNCATEDS: layout.TRUNCATED,
    f"{INFOS}/success": layout.SUCCESS,
}
_TOLERANCE_SECONDS = 1e-4
"""LeRobot's own, for a timestamp."""


def recognises(path: str) -> bool:
    return os.path.isfile(f"{path}/{layout.INFO}")


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    meta = Meta(request)
    images, videos = (
        [name for name, feature in meta.features.items() if feature["dtype"] == kind]
        for kind in ("image", "video")
    )
    files = meta.data_files()

    def batches(names: list[str]) -> Iterator[Any]:
        return (batch for path in files for batch in parquet_batches(path, names))

    in_tables = [name for name in meta.features if name not in (*images, *videos)]
    with contextlib.ExitStack() as stack:
        arrays = stack.enter_context(BatchReader(request, lambda: batches(in_tables)).arrays())
        file = ArrayFile(request.name, "Parquet and MP4" if videos else "Parquet", arrays)
        file.layout, file.kept = (
            replace(LEROBOT, name=f"{LEROBOT.name} of version {meta.version}"),
            Provenance(meta=meta.notes()),
        )
        file.cuts = cuts = np.cumsum(meta.lengths)
        _check_rows(file, meta, cuts)
        for name in images:
            rows = EncodedRows(request.scratch, stack, decode_image)
            for batch in batches([name]):
                rows.add(batch.column(name).field("bytes").to_pylist())
            arrays[name] = Array(rows)
        for name in videos:
            depth = meta.features[name].get("info") if _is_depth(meta.features[name]) else None
            frames = VideoRows(
                meta.clips(name), cuts, arrays[layout.TIMESTAMP].rows, meta.fps, depth
            )
            stack.callback(frames.close)
            arrays[name] = Array(frames)
        if videos:
            warn(
                f"LeRobot stored {listed(videos)} as video, which is lossy: the imported frames "
                "are not exactly those that the camera gave."
            )
        _take_bookkeeping(file, meta)
        keys = _observation_keys(meta.features) | _action_keys(meta.features)
        for name in keys.values():  # Parquet has a vector of one number as that number
            if len(arrays[name].shape) == 1 and arrays[name].is_numbers:
                arrays[name] = arrays[name]._replace(
                    rows=Mapped(arrays[name].rows, lambda x: x[:, None])
                )
        yield imported_as_laid_out(file, keys | _SIGNALS, request)


def _check_rows(file: ArrayFile, meta: Meta, cuts: np.ndarray) -> None:
    stored = file.arrays[layout.EPISODE_INDEX]
    if stored.length != cuts[-1] or any(
        (block != meta.numbers[cuts.searchsorted(np.arange(len(block)) + start, "right")]).any()
        for start, block in blocks_of(stored.rows)
    ):
        raise DamagedError(
            f"The rows of {file.name} are not those of the episodes that its meta folder lists. "
            "Copy it again."
        )


def _take_bookkeeping(file: ArrayFile, meta: Meta) -> None:
    """Turn the columns that every LeRobot dataset has into tasks, or drop them."""
    tasks = meta.tasks()
    numbers = file.arrays[layout.TASK_INDEX].rows
    texts = Mapped(numbers, lambda rows: text_array(tasks[each] for each in rows.tolist()))
    file.arrays["task"] = Array(texts)
    add_tasks(file, "task")
    times, frames = (file.arrays[name].rows for name in (layout.TIMESTAMP, layout.FRAME_INDEX))
    if all(
        np.allclose(block, frames[start : start + len(block)] / meta.fps, 1e-6, _TOLERANCE_SECONDS)
        for start, block in blocks_of(times)
    ):
        file.discard(layout.TIMESTAMP, "it follows from the frame rate")
    for name in layout.INDICES:
        file.discard(name, "it follows from the episodes")


def _is_depth(feature: dict[str, Any]) -> bool:
    info = feature.get("info") or {}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _observation_keys(features: dict[str, Any]) -> dict[str, str]:
    """With the names that `collect --pixels` gives: state, pixels/CAMERA and depth/CAMERA."""
    paths = {}
    for name, feature in features.items():
        key = name.removeprefix("observation.")
        if feature["dtype"] in ("image", "video"):
            group, key = DEPTH if _is_depth(feature) else PIXELS, key.removeprefix("images.")
            short = key.removesuffix("_depth") if group == DEPTH else key
            is_taken = f"{group}/{escape(short)}" in paths
            paths[f"{group}/{escape(name if is_taken else short)}"] = name
        elif (key != name or name == STATE) and feature["dtype"] not in ("string", "language"):
            paths[escape(name if key in (PIXELS, DEPTH) or escape(key) in paths else key)] = name
    if [path for path in paths if path.startswith(f"{PIXELS}/")] == [f"{PIXELS}/image"]:
        paths[PIXELS] = paths.pop(f"{PIXELS}/image")
    if list(paths) in ([STATE], [PIXELS]):
        return {OBSERVATIONS: next(iter(paths.values()))}
    return {f"{OBSERVATIONS}/{path}": name for path, name in paths.items()}


def _action_keys(features: dict[str, Any]) -> dict[str, str]:
    if whole := [name for name in ("action", "actions") if name in features]:
        return {ACTIONS: whole[0]}
    parts = (name for name in features if name.startswith(("action.", "actions.")))
    return {f"{ACTIONS}/{escape(name.partition('.')[2])}": name for name in parts}
