"""A LeRobot dataset of version 3.0: Parquet for the steps, and a video for each camera."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.wording import listed
from rlrec.datasets.outcomes import Outcomes, is_true
from rlrec.formats.exchange import DEPTH, FPS, provenance_of_meta
from rlrec.formats.exporting import demonstrations, fit
from rlrec.formats.exporting.episodes import EpisodeRows, each_episode
from rlrec.formats.exporting.features import (
    ARRAY,
    CAMERA,
    Convention,
    Feature,
    features_of,
    label_of,
    paths_of,
)
from rlrec.formats.exporting.job import Job
from rlrec.formats.lerobot import layout, tables, video
from rlrec.formats.lerobot.statistics import Statistics, samples_of
from rlrec.values import columns
from rlrec.values.columns import TERMINATEDS, TRUNCATEDS, Block

VERSION = "v3.0"
_SIGNALS = {
    layout.REWARD: "float64",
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
    reserved=(*_SIGNALS, "task"),
)
_EXACT_SECONDS = 2048
"""Past this, a float32 timestamp can be further from its frame than LeRobot allows."""


def write(job: Job) -> None:
    writer = _Writer(job)
    with contextlib.ExitStack() as stack:
        stack.callback(writer.steps.close)
        for each in writer.videos.values():
            stack.callback(each.close)
        for episode in each_episode(job, writer.paths):
            writer.add(episode)
        writer.finish()
    job.front_matter = {
        "task_categories": ["robotics"],
        "tags": ["LeRobot"],
        "configs": [{"config_name": "default", "data_files": "data/*/*.parquet"}],
    }
    tolerance = f", tolerance_s={writer.tolerance:.2g}" if writer.tolerance else ""
    job.loader = f"LeRobotDataset('local/dataset', root={str(job.output.name)!r}{tolerance})"


class _Writer:
    def __init__(self, job: Job) -> None:
        self._job, self._features = job, features_of(job, _CONVENTION)
        _check_shapes(job, self._features)
        self._tasks = demonstrations.tasks_of(job, are_needed=True)
        self._task_numbers = {
            task: number for number, task in enumerate(dict.fromkeys(self._tasks))
        }
        rate = demonstrations.frame_rate(job)
        self._fps = int(rate) if rate == int(rate) else rate
        self._success = Outcomes(job.view).success_path
        rewards, success = demonstrations.reward_paths(job), [*filter(None, [self._success])]
        self.paths = [*paths_of(self._features), *rewards, *success, TERMINATEDS, TRUNCATEDS]
        job.keep([*success, columns.TASKS])
        job.leave_out(job.paths(columns.FINAL_OBSERVATIONS))

        absent = {layout.REWARD: not rewards, layout.SUCCESS: not success}
        self._all = self._features + [
            Feature(name, [], ARRAY, (1,), np.dtype(dtype))
            for name, dtype in _SIGNALS.items()
            if not absent.get(name)
        ]
        filmed = _filmed(job, self._features, self._fps)
        self.tolerance = _tolerance(job, self._fps) if filmed else None
        self.videos = {each.name: video.VideoWriter(job.path, each, self._fps) for each in filmed}
        self.steps = tables.StepTables(job.path, [each for each in self._all if each not in filmed])
        self._episodes = tables.EpisodeTables(job.path)
        self._rng = np.random.default_rng(0)
        self._statistics = self._new_statistics(job.view.steps)

    def _new_statistics(self, steps: int) -> dict[str, Statistics]:
        return {each.name: Statistics(each, steps, self._rng) for each in self._all}

    def add(self, episode: EpisodeRows) -> None:
        first, done = int(self._job.view.offsets[episode.index]), 0
        own = self._new_statistics(episode.length)
        for block in episode.blocks(self.paths):
            rows = {each.name: each.rows(block) for each in self._features}
            frames = np.arange(done, done := done + len(block[TERMINATEDS].values))
            rows |= self._signals(block, episode.index, first, frames)
            for name, writer in self.videos.items():
                writer.add(rows[name])
            self.steps.add(rows)
            for feature in self._all:
                samples = samples_of(feature, rows[feature.name], self._rng)
                own[feature.name].update(samples)
                self._statistics[feature.name].update(samples)
        row = {
            layout.EPISODE_INDEX: episode.index,
            "tasks": [self._tasks[episode.index]],
            "length": episode.length,
            **self.steps.end_episode(),
            "dataset_from_index": first,
            "dataset_to_index": first + episode.length,
        }
        for writer in self.videos.values():
            row |= writer.end_episode()
        for name, statistics in own.items():
            row |= {f"stats/{name}/{key}": each for key, each in statistics.to_json().items()}
        self._episodes.add(row)

    def _signals(
        self, block: Block, episode: int, first: int, frames: np.ndarray
    ) -> dict[str, np.ndarray]:
        terminated, truncated = block[TERMINATEDS].values, block[TRUNCATEDS].values
        signals = {
            layout.DONE: terminated | truncated,
            layout.TRUNCATED: truncated & ~terminated,
            layout.TIMESTAMP: (frames / self._fps).astype(np.float32),
            layout.FRAME_INDEX: frames,
            layout.EPISODE_INDEX: np.full_like(frames, episode),
            layout.INDEX: first + frames,
            layout.TASK_INDEX: np.full_like(frames, self._task_numbers[self._tasks[episode]]),
        }
        if columns.REWARDS in block:
            signals[layout.REWARD] = block[columns.REWARDS].values
        if self._success:
            signals[layout.SUCCESS] = is_true(block[self._success])
        return signals

    def finish(self) -> None:
        job, meta = self._job, self._job.contents.manifest.meta
        for writer in self.videos.values():
            writer.end_file()
        self._episodes.end_file()
        tables.write_tasks(job.path, list(self._task_numbers))
        info = {
            "codebase_version": VERSION,
            "robot_type": meta.get("robot_type"),
            "fps": self._fps,
            "total_episodes": len(job.view),
            "total_frames": job.view.steps,
            "total_tasks": len(self._task_numbers),
            "chunks_size": layout.FILES_IN_CHUNK,
            "data_files_size_in_mb": tables.FILE_BYTES >> 20,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{len(job.view)}"},
            "data_path": layout.DATA,
            "video_path": layout.VIDEO if self.videos else None,
            "features": {each.name: self._described(each) for each in self._all},
        }
        statistics = {name: each.to_json() for name, each in self._statistics.items()}
        for name, content in ((layout.INFO, info), ("meta/stats.json", statistics)):
            Path(job.path, name).write_text(json.dumps(content, indent=2))
        Path(job.path, layout.NOTES).write_text(provenance_of_meta(meta | {FPS: self._fps}))
        for writer in self.videos.values():
            writer.wait()

    def _described(self, feature: Feature) -> dict[str, Any]:
        if feature.kind == ARRAY:
            names = self._element_names(feature)
            return {"dtype": feature.dtype.name, "shape": feature.shape, "names": names}
        info: dict[str, Any] = {"is_depth_map": feature.kind == DEPTH}
        if feature.kind == DEPTH:
            info["depth_unit"] = "m" if feature.dtype.kind == "f" else "mm"
        writer = self.videos.get(feature.name)
        return {
            "dtype": "video" if writer else "image",
            "shape": feature.shape,
            "names": ["height", "width", "channels"],
            "info": (writer.info() if writer else {}) | info,
        }

    def _element_names(self, feature: Feature) -> list[str] | None:
        """Those that an import found, or else which part of a joined vector each element is."""
        kept = self._job.contents.manifest.meta.get(layout.NAMES)
        names = kept.get(feature.name) if isinstance(kept, dict) else None
        if isinstance(names, list) and (len(names),) == feature.shape:
            return names
        if not feature.paths[1:]:
            return None
        sizes = {path: math.prod(self._job.view.schema[path].shape) for path in feature.paths}
        return [f"{label_of(path)}.{at}" for path, size in sizes.items() for at in range(size)]


def _check_shapes(job: Job, features: list[Feature]) -> None:
    for feature in features:
        if feature.kind == ARRAY and len(feature.shape) > 2:
            path, kind = feature.paths[0], job.view.schema[feature.paths[0]]
            job.refuse(
                f"{path}, which is {kind.dtype} of shape {kind.shape}, since its images are uint8 "
                "with one channel or three",
                f"Add {fit.filter_option('flatten', path)}, or a --filter that makes it such.",
            )


def _filmed(job: Job, features: list[Feature], fps: float) -> list[Feature]:
    """The cameras that become videos. The others become images."""
    cameras = [each for each in features if each.kind == CAMERA and not job.options.lossless]
    filmed = [each for each in cameras if all(side in video.SIDES for side in each.shape[:2])]
    if unfit := [each.name for each in cameras if each not in filmed]:
        job.notes.append(f"Stored as PNG, since video cannot have their size: {listed(unfit)}.")
    if filmed and fps > video.MAX_FPS:
        job.refuse(
            f"video of {fps:g} frames a second, since its AV1 encoder takes at most "
            f"{video.MAX_FPS}",
            "Add --lossless, which stores images.",
        )
    if filmed:
        job.notes.append(
            f"Lossy: {listed(each.name for each in filmed)}, as AV1 video. --lossless keeps "
            "every pixel."
        )
    job.notes.append(f"{fps:g} frames a second.")
    return filmed


def _tolerance(job: Job, fps: float) -> float | None:
    """The `tolerance_s` that LeRobot needs to find the frames. None if its default will do."""
    if job.view.lengths.max() / fps <= _EXACT_SECONDS:
        return None
    tolerance = 0.25 / fps
    job.notes.append(
        f"LeRobot's timestamps are too coarse for episodes of over {_EXACT_SECONDS:,} seconds, "
        f"so it needs tolerance_s={tolerance:.2g}."
    )
    return tolerance
