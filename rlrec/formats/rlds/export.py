"""An RLDS dataset, as the folder that `tfds.builder_from_directory` loads."""

import contextlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.threads import in_threads
from rlrec.base.tree import is_under
from rlrec.base.wording import listed
from rlrec.formats.exporting import demonstrations
from rlrec.formats.exporting.endings import settle_if_any_final
from rlrec.formats.exporting.episodes import EpisodeRows, each_episode
from rlrec.formats.exporting.features import (
    ARRAY,
    CAMERA,
    Convention,
    Feature,
    features_of,
    paths_of,
)
from rlrec.formats.exporting.job import Job
from rlrec.formats.rlds.records import MOST_BYTES, ExampleWriter
from rlrec.stores import codecs
from rlrec.values import columns
from rlrec.values.columns import SEEDS, TERMINATEDS
from rlrec.values.schema import presence

INFO, FEATURES, METADATA = "dataset_info.json", "features.json", "metadata.json"
INSTRUCTION = "language_instruction"
SHARD_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
SHARD_BYTES = 128 << 20
_FLAGS = ("is_first", "is_last", "is_terminal")
_CONVENTION = Convention(
    "state", "action", "image", "{}_image", "{}_depth", names_a_sole_camera=False, has_scalars=True,
    reserved=(*_FLAGS, "reward", "discount", "observation", INSTRUCTION),
)  # fmt: skip
_MOST_IN_A_LIST = 1024
"""A row of more numbers than this, on several axes, is stored as compressed bytes."""
_CLASSES = "tensorflow_datasets.core.features"
_TEXT = {"pythonClassName": f"{_CLASSES}.text_feature.Text", "text": {}}
_EPISODE_ID, _SEED = "episode_metadata/episode_id", "episode_metadata/seed"


def write(job: Job) -> None:
    features = features_of(job, _CONVENTION)
    has_finals = settle_if_any_final(job)
    job.notes.append(
        "An episode has T+1 steps. The last holds the final observation, and a zero action."
        if has_finals
        else "No episode has its final observation, so `is_last` marks a step with its action."
    )
    writer = _Writer(job, features, has_finals)
    (folder := Path(job.path)).mkdir()
    shards, total = [0], 0
    for episode in each_episode(job, writer.paths):
        if shards[-1] and (folder / str(len(shards) - 1)).stat().st_size >= SHARD_BYTES:
            shards.append(0)
        with open(folder / str(len(shards) - 1), "ab") as shard:
            size = writer.write(episode, shard)
        if size > MOST_BYTES:
            job.refuse(
                f"episode {episode.index}, since it takes more than 2 GB",
                "Make the frames smaller, as with --filter resize:224.",
            )
        shards[-1], total = shards[-1] + 1, total + size

    name, version = _name_and_version(job)
    for number in range(len(shards)):
        (folder / str(number)).rename(
            folder / f"{name}-train.tfrecord-{number:05d}-of-{len(shards):05d}"
        )
    split = {"name": "train", "numBytes": str(total), "shardLengths": list(map(str, shards))}
    split["filepathTemplate"] = SHARD_NAMES
    info = {"name": name, "version": version, "fileFormat": "tfrecord", "splits": [split]}
    meta = demonstrations.kept_meta(job)
    info["description"] = str(meta.get("description", ""))
    for file, content in ((INFO, info), (FEATURES, writer.described()), (METADATA, meta)):
        (folder / file).write_text(json.dumps(content, indent=2))
    job.loader = f"tfds.builder_from_directory({str(job.output.name)!r})"


def _name_and_version(job: Job) -> tuple[str, str]:
    """An output DATA/NAME/1.0.0 is also what `tfds.load(NAME, data_dir=DATA)` finds."""
    path, version = Path(job.output.name.path).absolute(), "1.0.0"
    if re.fullmatch(r"\d+\.\d+\.\d+", path.name):
        path, version = path.parent, path.name
    name = re.sub(r"[^a-z0-9]+", "_", path.name.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_"), version


class _Writer:
    def __init__(self, job: Job, features: list[Feature], has_finals: bool) -> None:
        self._job, self._has_finals = job, has_finals
        self._tasks = demonstrations.tasks_of(job, are_needed=True)
        self._observations = [each for each in features if not each.is_action]
        self._features = {
            each.name if each.is_action else f"observation/{each.name}": each for each in features
        }
        for path in demonstrations.reward_paths(job):
            self._features["reward"] = Feature("reward", [path], ARRAY, (), np.dtype(np.float64))
        self.paths = [*paths_of(list(self._features.values())), TERMINATEDS]
        self._has_seeds = bool(presence(job.view.column(SEEDS)).all())
        job.keep([columns.TASKS, *[SEEDS] * self._has_seeds])
        if rounded := [name for name, each in self._features.items() if self._is_rounded(each)]:
            job.notes.append(
                f"Lossy: {listed(rounded)}, as float32. --lossless keeps float64, as bytes."
            )

    def _encoding(self, feature: Feature) -> str:
        if len(feature.shape) > 1 and math.prod(feature.shape) > _MOST_IN_A_LIST:
            return "zlib"
        return "bytes" if feature.dtype == np.float64 and self._job.options.lossless else "none"

    def _is_rounded(self, feature: Feature) -> bool:
        return feature.dtype == np.float64 and self._encoding(feature) == "none"

    def write(self, episode: EpisodeRows, shard: Any) -> int:
        rows, done = episode.length + self._has_finals, 0
        with contextlib.closing(ExampleWriter(self._job.output.scratch)) as example:
            for block in episode.blocks(self.paths):
                numbers = np.arange(done, done := done + len(block[TERMINATEDS].values))
                values = {name: each.rows(block) for name, each in self._features.items()}
                self._add(example, episode, values, numbers, rows, block[TERMINATEDS].values)
            if self._has_finals:
                values = {
                    name: each.final_row(episode.row)
                    if each in self._observations
                    else np.zeros((1, *each.shape), each.dtype)
                    for name, each in self._features.items()
                }
                self._add(example, episode, values, np.array([done]), rows, np.array([True]))
            example.add_numbers(_EPISODE_ID, np.array(episode.index))
            if self._has_seeds:
                example.add_numbers(_SEED, episode.row[SEEDS].values)
            return example.write_to(shard)

    def _add(
        self,
        example: ExampleWriter,
        episode: EpisodeRows,
        values: dict[str, np.ndarray],
        numbers: np.ndarray,
        rows: int,
        has_no_future: np.ndarray,
    ) -> None:
        for name, feature in self._features.items():
            key, own, encoding = f"steps/{name}", values[name], self._encoding(feature)
            if feature.kind == CAMERA:
                example.add_bytes(key, in_threads(demonstrations.image_file, own))
            elif encoding == "zlib":
                example.add_bytes(key, in_threads(codecs.deflate_array, own))
            elif encoding == "bytes":
                example.add_bytes(key, (row.tobytes() for row in own))
            else:
                example.add_numbers(key, own)
        is_last = numbers == rows - 1
        for name, flags in zip(_FLAGS, (numbers == 0, is_last, is_last & episode.terminated)):
            example.add_numbers(f"steps/{name}", flags)
        example.add_numbers("steps/discount", (~has_no_future).astype(np.float32))
        example.add_bytes(
            f"steps/{INSTRUCTION}", [self._tasks[episode.index].encode()] * len(numbers)
        )

    def described(self) -> dict[str, Any]:
        """The features, as TensorFlow Datasets writes them."""
        steps = {name: _tensor("bool") for name in _FLAGS}
        steps |= {"discount": _tensor("float32"), INSTRUCTION: _TEXT}
        for name, each in self._features.items():
            dtype = "float32" if self._is_rounded(each) else each.dtype.name
            steps[name] = _tensor(dtype, each.shape, self._encoding(each))
            if each.kind == CAMERA:
                image = {"dtype": dtype, "shape": _shape(each.shape), "encodingFormat": "png"}
                steps[name] = {"pythonClassName": f"{_CLASSES}.image_feature.Image", "image": image}
        sequence = {"feature": _dict_of(steps), "length": "-1"}
        episode = {name: _tensor("int64") for name in [_EPISODE_ID, *[_SEED] * self._has_seeds]}
        dataset = {"pythonClassName": f"{_CLASSES}.dataset_feature.Dataset", "sequence": sequence}
        return _dict_of(episode | {"steps": dataset})


def _shape(shape: tuple[int, ...]) -> dict[str, Any]:
    return {"dimensions": list(map(str, shape))}


def _tensor(dtype: str, shape: tuple[int, ...] = (), encoding: str = "none") -> dict[str, Any]:
    tensor = {"dtype": dtype, "shape": _shape(shape), "encoding": encoding}
    return {"pythonClassName": f"{_CLASSES}.tensor_feature.Tensor", "tensor": tensor}


def _dict_of(leaves: dict[str, Any]) -> dict[str, Any]:
    """From features by their names, of which some may be GROUP/NAME."""
    features = {name: each for name, each in leaves.items() if "/" not in name}
    for group in dict.fromkeys(name.partition("/")[0] for name in leaves if "/" in name):
        inside = {n.partition("/")[2]: each for n, each in leaves.items() if is_under(n, group)}
        features[group] = _dict_of(inside)
    name = f"{_CLASSES}.features_dict.FeaturesDict"
    return {"pythonClassName": name, "featuresDict": {"features": features}}
