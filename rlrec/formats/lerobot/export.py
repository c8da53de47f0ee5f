"""A LeRobot dataset of version 3.0: Parquet for the steps, and a video for each camera."""

import contextlib
import json
import math
from pathlib import Path

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.manifest import FPS
from rlrec.datasets.outcomes import Outcomes, is_true
from rlrec.datasets.trims import is_edited_in_time
from rlrec.datasets.units import ELEMENT_NAMES
from rlrec.formats.exchange import provenance_of_meta
from rlrec.formats.exporting import demonstrations, fit
from rlrec.formats.exporting.aligned import own_path
from rlrec.formats.exporting.features import (
    ARRAY,
    CAMERA,
    OTHER,
    Convention,
    Feature,
    features_of,
    label_of,
    paths_of,
)
from rlrec.formats.exporting.imported import lacks_array
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows, each_episode
from rlrec.formats.exporting.splits import disjoint_splits, splits_to_write, training_episodes
from rlrec.formats.exporting.tasks import TASK_OF_EACH_STEP, add_task_column
from rlrec.formats.lerobot import layout, tables, video
from rlrec.formats.lerobot.original import Original, as_millimetres
from rlrec.formats.lerobot.tables import Statistics, samples_of
from rlrec.values import columns
from rlrec.values.columns import REWARDS, TERMINATEDS, TEXT, TRUNCATEDS, Block
from rlrec.values.robot_names import DEPTH, STATE

VERSION = "v3.0"
VALIDATION = "val"
_SIGNALS = {
    layout.DONE: "bool",
    layout.TRUNCATED: "bool",
    layout.SUCCESS: "bool",
    layout.TIMESTAMP: "float32",
    **dict.fromkeys(layout.INDICES, "int64"),
}
_CONVENTION = Convention(
    state="observation.state",
    action="action",
    camera="observation.image",
    cameras="observation.images.{}",
    depths="observation.images.{}_depth",
    others="observation.{}",
    other_cameras="observation.images.{}",
    joins_state=True,
    reserved=(layout.DONE, layout.TRUNCATED, layout.TIMESTAMP, *layout.INDICES, "task"),
    keeps_origin=True,
)
_OF_THE_ORIGINAL_STEPS = (layout.DONE, layout.TRUNCATED, layout.FRAME_INDEX)
"""An import may keep these as they came. They are worked out anew once steps have been cut."""
_OWN_CLOCK = "original_timestamp"
_MAX_AXES = 5
_EXACT_SECONDS = 2048
"""The time past which a float32 timestamp can be further from its frame than LeRobot allows."""


def write(job: Job) -> None:
    """Exports the dataset as a LeRobot dataset of version 3.0."""
    splits = _ordered_splits(job)
    writer = _Writer(job)
    with contextlib.ExitStack() as stack:
        stack.callback(writer.steps.close)
        for each in writer.videos.values():
            stack.callback(each.close)
        for episode in each_episode(job, writer.paths):
            writer.add(episode)
        writer.finish(splits)
    job.front_matter = {
        "task_categories": ["robotics"],
        "tags": ["LeRobot"],
        "configs": [{"config_name": "default", "data_files": "data/*/*.parquet"}],
    }
    options = f", tolerance_s={writer.tolerance:.2g}" if writer.tolerance else ""
    train = training_episodes({n: np.array(each, int) for n, each in splits.items()}, len(job.view))
    if 0 < len(train) < len(job.view):
        runs = np.split(train, np.flatnonzero(np.diff(train) > 1) + 1)
        options += ", episodes=" + " + ".join(f"list({range(r[0], r[-1] + 1)})" for r in runs)
        job.notes.append(
            "LeRobot ignores the splits. To train on the training split alone, give it `episodes`."
        )
    job.loader = f"LeRobotDataset('local/dataset', root={str(job.output.name)!r}{options})"


def _ordered_splits(job: Job) -> dict[str, range]:
    """Returns each split as a range of episodes, and sorts the job's episodes if that is needed."""

    def are_ranges() -> bool:
        return all((np.diff(indices) == 1).all() for indices in splits.values())

    splits = splits_to_write(job, 0, VALIDATION) if job.origin else {}
    if not (splits and are_ranges()) or job.options.validation is not None:
        splits = disjoint_splits(job, VALIDATION)
    if not are_ranges():
        job.contents = job.contents.select(np.concatenate(list(splits.values())))
        stops = np.cumsum([len(each) for each in splits.values()]).tolist()
        job.notes.append(f"The episodes are sorted by their split: {listed(splits)}.")
        return {name: range(*span) for name, *span in zip(splits, [0, *stops], stops)}
    return {
        name: range(int(indices[0]), int(indices[-1]) + 1) if len(indices) else range(0)
        for name, indices in splits.items()
    }


class _Writer:
    """Writes a LeRobot dataset's tables, videos and statistics, an episode at a time.

    Its "signals" are the columns that the export computes: end and success flags, timestamps and
    indices. `_original` has the layout of a dataset that was imported from LeRobot.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._original = job, Original(job)
        features = list(map(self._original.with_its_kind, features_of(job, _CONVENTION)))
        if job.origin and is_edited_in_time(job.contents):
            features = [each for each in features if each.name not in _OF_THE_ORIGINAL_STEPS]
        _check_features(job, features)
        add_task_column(job)
        rate = demonstrations.frame_rate(job)
        self._fps = int(rate) if rate == int(rate) else rate
        as_video = _video_cameras(job, self._original, features, self._fps)
        self._features = [
            _timestamps_that_load(job, f, self._fps, bool(as_video)) for f in features
        ]
        self._add_rewards()
        names = [each.name for each in self._features]
        self._success = None if layout.SUCCESS in names else _success_path(job)
        success = [self._success] if self._success else []
        self.paths = [
            *paths_of(self._features),
            *success,
            TERMINATEDS,
            TRUNCATEDS,
            TASK_OF_EACH_STEP,
        ]
        job.report_left_out(success)
        job.leave_out(job.paths(columns.FINAL_OBSERVATIONS))

        self._signals = {
            each.name: each for each in self._needed_signals() if each.name not in names
        }
        order = {name: place for place, name in enumerate(self._original.features)}
        self._all = sorted(
            [*self._features, *self._signals.values()], key=lambda f: order.get(f.name, len(order))
        )
        self._in_millimetres = [f.name for f in features if self._original.has_whole_millimetres(f)]
        types = {each.name: self._original.arrow_type(each) for each in features}
        self._types = {name: kind for name, kind in types.items() if kind is not None}
        self.tolerance = _tolerance(job, self._fps) if as_video else None
        self.videos = {each.name: video.VideoWriter(job.path, each, self._fps) for each in as_video}
        in_tables = [each for each in self._all if each not in as_video]
        self.steps = tables.StepTables(job.path, in_tables, self._types)
        self._episodes = tables.EpisodeTables(job.path)
        self._rng = np.random.default_rng(0)
        self._measured = [each for each in self._all if each.kind != TEXT]
        self._statistics = self._new_statistics(job.view.steps)

    def _add_rewards(self) -> None:
        """Adds the rewards as a feature, unless there are none or their name is taken."""
        name = self._job.imported_names.get(REWARDS, layout.REWARD)
        rewards = demonstrations.reward_feature(self._job, name)
        if name in (each.name for each in self._features):
            self._job.leave_out([REWARDS])
        elif rewards:
            self._features.append(rewards._replace(shape=(1,)))

    def _needed_signals(self) -> list[Feature]:
        """Returns the flags, timestamp and indices to write, in their imported dtypes if any.

        An imported dataset gets no end flag that it lacked, unless `done` is needed for
        terminations.
        """
        job, types = self._job, self._original.details.get("types", {})
        absent = set() if self._success else {layout.SUCCESS}
        if job.origin:
            absent |= {layout.DONE, layout.TRUNCATED} - types.keys()
            if layout.TRUNCATED in absent and Outcomes.of(job.view).terminated.any():
                absent.discard(layout.DONE)
        signals = []
        for name in (name for name in _SIGNALS if name not in absent):
            dtype, own = np.dtype(_SIGNALS[name]), np.dtype(types.get(name, ["bool"])[0])
            fits = dtype.kind == "b" or (own.kind == dtype.kind and own.itemsize >= 4)
            signals.append(Feature(name, [], ARRAY, (1,), own if fits else dtype, OTHER))
        return signals

    def _new_statistics(self, steps: int) -> dict[str, Statistics]:
        return {each.name: Statistics(each, steps, self._rng) for each in self._measured}

    def add(self, episode: EpisodeRows) -> None:
        """Writes one episode's steps and frames, and its row in the table of episodes."""
        first, done = int(self._job.view.offsets[episode.index]), 0
        episode_statistics, tasks = self._new_statistics(episode.length), dict[str, None]()
        lacking = [
            f
            for f in self._features
            if f.name in _SIGNALS.keys() - {layout.SUCCESS}
            and lacks_array(self._job, episode, f.paths)
        ]
        for block in episode.blocks(self.paths):
            frames = done + np.arange(len(block[TERMINATEDS].values))
            done += len(frames)
            rows = self._rows(block, episode, lacking, frames)
            tasks |= dict.fromkeys(block[TASK_OF_EACH_STEP].values)
            for name, writer in self.videos.items():
                writer.add(rows[name])
            self.steps.add(rows)
            for feature in self._measured:
                samples = samples_of(feature, rows[feature.name], self._rng)
                episode_statistics[feature.name].update(samples)
                self._statistics[feature.name].update(samples)
        row = self._original.episode_facts(episode.row) | {
            layout.EPISODE_INDEX: episode.index,
            layout.TASKS: list(tasks),
            "length": episode.length,
            **self.steps.end_episode(),
            "dataset_from_index": first,
            "dataset_to_index": first + episode.length,
        }
        for writer in self.videos.values():
            row |= writer.end_episode()
        for name, statistics in episode_statistics.items():
            row |= {f"stats/{name}/{key}": each for key, each in statistics.to_json().items()}
        self._episodes.add(row)

    def _rows(
        self, block: Block, episode: EpisodeRows, lacking: list[Feature], frames: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the rows of every feature, for the steps `frames` of an episode.

        `lacking` has the imported flags and indices that this episode lacks, which are computed.
        """
        original, source = self._original, int(episode.row[columns.SOURCES].values[0])
        terminated, truncated = block[TERMINATEDS].values, block[TRUNCATEDS].values
        # Without a flag for truncations, `done` reads as a termination.
        has_truncations = any(each.name == layout.TRUNCATED for each in self._all)
        signals = {
            layout.DONE: terminated | truncated if has_truncations else terminated,
            layout.TRUNCATED: truncated & ~terminated,
            layout.TIMESTAMP: frames / self._fps,
            layout.FRAME_INDEX: frames,
            layout.EPISODE_INDEX: np.full_like(frames, episode.index),
            layout.INDEX: self._job.view.offsets[episode.index] + frames,
            layout.TASK_INDEX: original.numbers_of(layout.TASKS, block[TASK_OF_EACH_STEP].values),
        }
        if self._success:
            signals[layout.SUCCESS] = is_true(block[self._success])
        rows = {name: signals[name].astype(each.dtype) for name, each in self._signals.items()}
        for each in self._features:
            rows[each.name] = original.renumbered(each.name, each.rows(block), source)
        rows |= {each.name: signals[each.name].astype(each.dtype)[:, None] for each in lacking}
        return rows | {name: as_millimetres(rows[name]) for name in self._in_millimetres}

    def finish(self, splits: dict[str, range]) -> None:
        """Ends the last files, and writes the `meta` folder: info, statistics and tasks."""
        job, meta, original = self._job, self._job.contents.manifest.meta, self._original
        for writer in self.videos.values():
            writer.end_file()
        self._episodes.end_file()
        for name, numbers in original.tables.items():
            tables.write_texts(job.path, name, list(numbers))
        info = {
            "codebase_version": VERSION,
            "robot_type": meta.get("robot_type"),
            "fps": self._fps,
            "total_episodes": len(job.view),
            "total_frames": job.view.steps,
            "total_tasks": len(original.tables[layout.TASKS]),
            "chunks_size": layout.FILES_IN_CHUNK,
            "data_files_size_in_mb": tables.FILE_BYTES >> 20,
            "video_files_size_in_mb": 200,
            "splits": {name: f"{each.start}:{each.stop}" for name, each in splits.items()},
            "data_path": layout.DATA,
            "video_path": layout.VIDEO if self.videos else None,
            "features": {each.name: self._described(each) for each in self._all},
        }
        if tools := original.of_whole.get("tools"):
            info["tools"] = json.loads(tools)
        statistics = {name: each.to_json() for name, each in self._statistics.items()}
        for name, content in ((layout.INFO, info), ("meta/stats.json", statistics)):
            Path(job.path, name).write_text(json.dumps(content, indent=2))
        Path(job.path, layout.NOTES).write_text(provenance_of_meta(meta | {FPS: self._fps}))
        if modality := original.modality(self._all):
            Path(job.path, layout.MODALITY).write_text(modality, "utf-8")
        for writer in self.videos.values():
            writer.wait()

    def _described(self, feature: Feature) -> JsonObject:
        """Returns the feature's entry in `meta/info.json`."""
        entry = self._original.entry(feature)
        if feature.kind == TEXT:
            plain = {"dtype": "string", "shape": [1], "names": None}
            return plain | entry if feature.name in self._types else plain | entry | plain
        if feature.kind == ARRAY:
            described = {"dtype": feature.dtype.name, "shape": feature.shape}
            return described | {"names": self._element_names(feature)} | entry | described
        info: JsonObject = {"is_depth_map": feature.kind == DEPTH}
        imported, writer = self._original.features.get(feature.name), self.videos.get(feature.name)
        if imported and feature.is_original:
            info["is_depth_map"] = layout.is_depth(imported) and not writer
        if info["is_depth_map"] and (unit := self._depth_unit(feature)):
            info["depth_unit"] = unit
        described = {"shape": feature.shape, "names": ["height", "width", "channels"]} | entry
        described.pop("video_info", None)
        info = (writer.info() if writer else {}) | info
        return described | {"dtype": "video" if writer else "image", "info": info}

    def _depth_unit(self, feature: Feature) -> str | None:
        """Returns "m" or "mm" for a depth feature, or None if it was imported without a unit."""
        is_float = feature.dtype.kind == "f" and feature.name not in self._in_millimetres
        if not feature.is_original or feature.name in self._in_millimetres:
            return "m" if is_float else "mm"
        imported = self._original.features.get(feature.name, {})
        unit = layout.camera_info(imported).get("depth_unit")
        if is_float and (unit or imported.get("dtype") == "video"):
            return "m"
        return unit if unit == "m" else None

    def _element_names(self, feature: Feature) -> list[str] | None:
        """Returns the names of a vector's elements: as imported, or by the joined columns."""
        job = self._job
        kept = job.contents.manifest.meta.get(ELEMENT_NAMES)

        def imported(name: str | None, shape: tuple[int, ...]) -> list[str] | None:
            names = kept.get(name) if isinstance(kept, dict) else None
            return names if isinstance(names, list) and (len(names),) == shape else None

        if len(feature.paths) < 2:
            return imported(feature.name, feature.shape)
        found = []
        for path in feature.paths:
            size = math.prod(job.view.schema[path].shape)
            name = job.imported_names.get(own_path(path))
            numbered = [f"{label_of(path) or STATE}.{at}" for at in range(size)]
            found += imported(name, (size,)) or numbered
        return imported(feature.name, feature.shape) or found


def _success_path(job: Job) -> str | None:
    """Returns the info column of success flags, or None if there is none or imports lack it."""
    path = Outcomes(job.view).success_path
    return None if path and path in job.imported_names and job.view.schema[path].masked else path


def _check_features(job: Job, features: list[Feature]) -> None:
    """Raises for a feature with a slash in its name, or an array with too many axes."""
    for feature in features:
        path, is_observation = feature.paths[0], feature.paths[0] in job.observations
        if "/" in feature.name and not feature.is_original:
            job.refuse(f"the name {feature.name}", "Use a dot in place of the slash in that --key.")
        max_axes = 2 if is_observation and not feature.is_original else _MAX_AXES
        if feature.kind == ARRAY and len(feature.shape) > max_axes:
            kind = job.view.schema[path]
            # A cast would make images of fractions black.
            is_picture = kind.shape[2:] in ((1,), (3,)) and 1 < fit.largest_size(job, path) < 256
            to_picture = "resize:64" if kind.dtype == "uint8" else "cast:uint8"
            advice = fit.filter_option(to_picture if is_picture else "flatten", path)
            job.refuse(
                f"{path}, which is {kind.dtype} of shape {kind.shape}, since its images are uint8 "
                "with one channel or three, and not tiny",
                f"Add {advice}, or a --filter that makes it such.",
            )


def _timestamps_that_load(job: Job, feature: Feature, fps: float, has_video: bool) -> Feature:
    """Renames imported timestamps that do not follow the frame rate, and returns the feature.

    LeRobot finds video frames by `timestamp`, so the export then writes regular ones under that
    name. Any other feature is returned as it is.
    """
    if feature.name != layout.TIMESTAMP:
        return feature
    view, fits = job.view, feature.kind == ARRAY and feature.shape == (1,)
    for first, block in view.step_blocks(feature.paths) if has_video or job.options.fps else ():
        rows = first + np.arange(len(block[feature.paths[0]].values))
        regular = (rows - view.offsets[view.episodes_at(rows)]) / fps
        allowed = 0.9 * layout.TOLERANCE_SECONDS
        fits = fits and not (np.abs(feature.rows(block)[:, 0] - regular) > allowed).any()
    if fits:
        return feature
    job.notes.append(
        f"LeRobot finds a frame by its timestamp, so the dataset's own are in `{_OWN_CLOCK}`, and "
        "`timestamp` follows the frame rate."
    )
    return feature._replace(name=_OWN_CLOCK)


def _video_cameras(
    job: Job, original: Original, features: list[Feature], fps: float
) -> list[Feature]:
    """Returns the cameras that become videos. The others become images."""

    def was_video(camera: Feature) -> bool:
        was = original.features.get(camera.name, {})
        return was.get("dtype") == "video" and not layout.is_depth(was) and camera.shape[2] == 3

    cameras = [each for each in features if each.kind == CAMERA and not job.options.lossless]
    cameras = [each for each in cameras if each.name not in original.features or was_video(each)]
    as_video = [each for each in cameras if all(side in video.SIDES for side in each.shape[:2])]
    if unfit := [each.name for each in cameras if each not in as_video]:
        job.notes.append(f"Stored as PNG, since video cannot have their size: {listed(unfit)}.")
    if as_video and fps > video.MAX_FPS:
        job.refuse(
            f"video of {fps:g} frames a second, since its AV1 encoder takes at most "
            f"{video.MAX_FPS}",
            "Add --lossless, which stores images.",
        )
    if as_video:
        job.notes.append(
            f"Lossy: {listed(each.name for each in as_video)}, as AV1 video. --lossless keeps "
            "every pixel."
        )
    job.notes.append(f"{fps:g} frames a second.")
    return as_video


def _tolerance(job: Job, fps: float) -> float | None:
    """Returns the `tolerance_s` that LeRobot needs to find the frames, or None for its default."""
    if job.view.lengths.max() / fps <= _EXACT_SECONDS:
        return None
    tolerance = 0.25 / fps
    job.notes.append(
        f"LeRobot's timestamps are too coarse for episodes of over {_EXACT_SECONDS:,} seconds, "
        f"so it needs tolerance_s={tolerance:.2g}."
    )
    return tolerance
