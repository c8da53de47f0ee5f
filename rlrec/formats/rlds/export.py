"""An RLDS dataset, as the folder that `tfds.builder_from_directory` loads."""

import contextlib
import json
import math
import re
from pathlib import Path
from typing import IO

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.labels import tasks_by_episode
from rlrec.formats.exporting import demonstrations
from rlrec.formats.exporting.aligned import final_of_shifted_info, own_path
from rlrec.formats.exporting.endings import settle_if_any_final
from rlrec.formats.exporting.features import (
    CAMERA,
    OBSERVATION,
    OTHER,
    Convention,
    Feature,
    features_of,
    paths_of,
)
from rlrec.formats.exporting.imported import extra_row_column, lacks_array, stored_value
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows, each_episode
from rlrec.formats.exporting.splits import disjoint_splits
from rlrec.formats.exporting.tasks import TASK_OF_EACH_STEP, add_task_column
from rlrec.formats.rlds import layout
from rlrec.formats.rlds.features import (
    PLAIN,
    STEPS,
    STRING,
    Leaf,
    described_as_a_whole,
    image_leaf,
    tensor_leaf,
    text_leaf,
)
from rlrec.formats.rlds.layout import DISCOUNT, FLAGS, INSTRUCTION, REWARD
from rlrec.formats.rlds.records import MAX_MESSAGE_BYTES, ExampleWriter
from rlrec.values.columns import SEEDS, TEXT, paths_under, text_array
from rlrec.values.numbers import narrowed
from rlrec.values.schema import presence

SHARD_BYTES = 128 << 20
_CONVENTION = Convention(
    "state", "action", "image", "{}_image", "{}_depth", names_a_sole_camera=False, has_scalars=True,
    reserved=(*FLAGS, REWARD, DISCOUNT, INSTRUCTION), keeps_origin=True,
)  # fmt: skip
_MAX_LIST_VALUES = 1024
"""The size above which a row of several axes is stored as compressed bytes."""
_OBSERVATION = "observation/"


def write(job: Job) -> None:
    """Exports the dataset as RLDS, in a TensorFlow Datasets folder of TFRecord files."""
    features = features_of(job, _CONVENTION)
    has_finals = settle_if_any_final(job)
    job.notes.append(
        "An episode has T+1 steps. The last holds the final observation, and no action."
        if has_finals
        else "No episode has its final observation, so `is_last` marks a step with its action."
    )
    (folder := Path(job.path)).mkdir()
    splits, split_of = list[_Split](), np.zeros(len(job.view), int)
    for number, (name, episodes) in enumerate(disjoint_splits(job, "val").items()):
        splits.append(_Split(folder, _split_name(job, name, splits)))
        split_of[episodes] = number
    writer = _Writer(job, features, has_finals)
    for episode in each_episode(job, writer.paths):
        if splits[split_of[episode.index]].add(writer, episode) > MAX_MESSAGE_BYTES:
            job.refuse(
                f"episode {episode.index}, since it takes more than 2 GB",
                "Make the frames smaller, as with --filter resize:224.",
            )

    name, version = _name_and_version(job)
    meta = demonstrations.kept_meta(job)
    info: JsonObject = {"name": name, "version": version, "fileFormat": "tfrecord"}
    info["splits"] = [split.finish(name) for split in splits]
    info |= {key: str(meta.get(key, "")) for key in ("description", "citation")}
    if "license" in meta:
        info["redistributionInfo"] = {"license": str(meta["license"])}
    files = {layout.INFO: info, layout.FEATURES: described_as_a_whole(writer.leaves)}
    files |= {layout.METADATA: meta, layout.OWN_NOTES: writer.own_notes()._asdict()}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content, indent=2))
    job.loader = f"tfds.builder_from_directory({str(job.output.name)!r})"


def _name_and_version(job: Job) -> tuple[str, str]:
    """Returns the dataset's name and version, from an output path such as DATA/NAME/1.0.0."""
    path, version = Path(job.output.name.path).absolute(), "1.0.0"
    if re.fullmatch(r"\d+\.\d+\.\d+", path.name):
        path, version = path.parent, path.name
    name = re.sub(r"[^a-z0-9]+", "_", path.name.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_"), version


def _split_name(job: Job, name: str, earlier: list["_Split"]) -> str:
    """Returns a name that TensorFlow Datasets takes for a split, and that a file can have."""
    fit = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:100]
    while fit.lower() in ("", "all", *(each.name.lower() for each in earlier)):
        fit += "_"
    if fit != name:
        job.notes.append(f"The split `{name}` is `{fit}`.")
    return fit


class _Split:
    """The TFRecord shards of one split. They are renamed once their number is known."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name
        self._counts, self._bytes = [0], 0

    def _shard(self, number: int) -> Path:
        return self._folder / f"{self.name}.{number}"

    def add(self, writer: "_Writer", episode: EpisodeRows) -> int:
        """Writes an episode, and returns the size of its record."""
        if self._counts[-1] and self._shard(len(self._counts) - 1).stat().st_size >= SHARD_BYTES:
            self._counts.append(0)
        with open(self._shard(len(self._counts) - 1), "ab") as shard:
            size = writer.write(episode, shard)
        self._counts[-1] += 1
        self._bytes += size
        return size

    def finish(self, dataset: str) -> JsonObject:
        """Names the shards, and returns the split's entry in dataset_info.json."""
        count = len(self._counts)
        for number in range(count):
            name = f"{dataset}-{self.name}.tfrecord-{number:05d}-of-{count:05d}"
            self._shard(number).rename(self._folder / name)
        return {
            "name": self.name,
            "numBytes": str(self._bytes),
            "shardLengths": list(map(str, self._counts)),
            "filepathTemplate": layout.SHARD_NAMES,
        }


class _Writer:
    """Writes each episode as a `tf.train.Example`.

    `leaves` says how each feature is stored. A dataset that was imported from RLDS gets its
    original features back.
    """

    def __init__(self, job: Job, features: list[Feature], has_finals: bool) -> None:
        """`has_finals` says whether each episode gets a last row for its final observation."""
        self._job, self._has_finals = job, has_finals
        details = job.imported_details
        entries = details.get(layout.LEAVES, {})
        self._original = {name: layout.leaf_of(e) for name, e in entries.items() if "type" in e}
        self._discounts = layout.USUAL_DISCOUNTS | details.get(layout.DISCOUNTS, {})
        self._features = self._by_name(features)
        self.paths = [*paths_of(list(self._features.values())), TASK_OF_EACH_STEP]
        self.leaves = {STEPS + name: self._leaf(name, f) for name, f in self._features.items()}
        """Every feature, by its name in an example."""
        self._extra_rows = {
            name: extra_row_column(job, each.paths) for name, each in self._features.items()
        }

        add_task_column(job)
        has_tasks = bool(job.options.task or any(tasks_by_episode(job.contents.view)))
        self._instruction = details.get(layout.INSTRUCTION_FEATURE, INSTRUCTION)
        usual = dict.fromkeys(FLAGS, tensor_leaf("bool")) | {DISCOUNT: tensor_leaf("float32")}
        self._computed = []
        for name, leaf in (usual | {self._instruction: text_leaf()}).items():
            is_wanted = STEPS + name in entries or not entries
            if name == self._instruction:
                is_wanted = has_tasks or layout.INSTRUCTION_FEATURE in details
            if is_wanted and name not in self._features:
                self._computed.append(name)
                self.leaves[STEPS + name] = self._original.get(STEPS + name, leaf)

        self._episode_paths = self._episode_columns(entries)
        for name, path in self._episode_paths.items():
            kind = job.view.schema[path or SEEDS]
            own = text_leaf() if kind.is_text else tensor_leaf(kind.dtype, kind.shape)
            self.leaves[name] = self._original.get(name, own)
        kept = [*self._episode_paths.values(), *self._extra_rows.values(), layout.FINAL_INSTRUCTION]
        job.report_left_out(filter(None, kept))
        if rounded := [name for name in self._features if self._is_rounded(name)]:
            job.notes.append(
                f"Lossy: {listed(rounded)}, as float32. --lossless keeps float64, as bytes."
            )

    def _by_name(self, features: list[Feature]) -> dict[str, Feature]:
        """Returns the features and the reward by their names in a step. Raises if two clash."""
        job, named = self._job, dict[str, Feature]()
        for each in features:
            is_bare = each.role == OBSERVATION and not each.is_original
            name = _OBSERVATION + each.name.removeprefix(_OBSERVATION) if is_bare else each.name
            if any(paths_under([name], other) or paths_under([other], name) for other in named):
                path = own_path(each.paths[0])
                job.refuse(
                    f"{path} as {name}, since that name is taken",
                    f"Choose another, with --key NAME={path}.",
                )
            named[name] = each
        if rewards := demonstrations.reward_feature(job, REWARD):
            named[REWARD] = rewards
        return named

    def _leaf(self, name: str, feature: Feature) -> Leaf:
        """Returns how a feature is stored: as it was imported if that fits, or else by kind."""
        original = self._original.get(STEPS + name)
        if original and self._holds(original, feature):
            return original
        if feature.kind == TEXT:
            return text_leaf()
        if feature.kind == CAMERA:
            return image_leaf(feature.shape)
        if len(feature.shape) > 1 and math.prod(feature.shape) > _MAX_LIST_VALUES:
            return tensor_leaf(feature.dtype.name, feature.shape, "zlib")
        if feature.dtype != np.float64:
            return tensor_leaf(feature.dtype.name, feature.shape)
        if self._job.options.lossless:
            return tensor_leaf("float64", feature.shape, "bytes")
        return tensor_leaf("float32", feature.shape)

    def _holds(self, leaf: Leaf, feature: Feature) -> bool:
        """Returns whether the imported type `leaf` can still store a feature, after any filters."""
        if leaf.is_text or feature.kind == TEXT:
            return leaf.is_text and feature.kind == TEXT
        if leaf.dtype == STRING:
            return feature.kind == CAMERA
        sizes_fit = all(own in (-1, size) for own, size in zip(leaf.shape, feature.shape))
        if len(leaf.shape) != len(feature.shape) or not sizes_fit:
            return False
        if leaf.dtype == feature.dtype.name == "float64" and leaf.encoding == PLAIN:
            blocks = self._job.view.step_blocks(feature.paths)  # a record's floats are float32
            single = np.dtype(np.float32)
            return all(narrowed(feature.rows(each), single) is not None for _, each in blocks)
        return leaf.dtype == feature.dtype.name

    def _is_rounded(self, name: str) -> bool:
        return (
            self._features[name].dtype == np.float64
            and self.leaves[STEPS + name].dtype != "float64"
        )

    def _episode_columns(self, entries: dict[str, JsonObject]) -> dict[str, str | None]:
        """Returns the column for each per-episode feature. None stands for the episode's index."""
        view = self._job.view
        if entries:
            columns = {name: each.get("column") for name, each in entries.items()}
            return {name: path for name, path in columns.items() if path in view.schema}
        has_seeds = presence(view.column(SEEDS)).all()
        return {layout.EPISODE_ID: None, **({layout.SEED: SEEDS} if has_seeds else {})}

    def own_notes(self) -> layout.OwnNotes:
        """Returns what an import needs to know about the exported episodes' last rows."""
        with_actions = (
            name
            for name, each in self._features.items()
            if each.role == OTHER
            and name != REWARD
            and final_of_shifted_info(each.paths[0]) not in self._job.view.schema
        )
        return layout.OwnNotes(self._has_finals, tuple(with_actions))

    def write(self, episode: EpisodeRows, shard: IO[bytes]) -> int:
        """Writes the episode as a record, and returns its size."""
        lacking = [
            name
            for name, f in self._features.items()
            if name in (*FLAGS, DISCOUNT) and lacks_array(self._job, episode, f.paths)
        ]
        computed = [*self._computed, *lacking]
        with contextlib.closing(ExampleWriter(self._job.output.scratch)) as example:
            done = 0
            for block in episode.blocks(self.paths):
                values = {name: each.rows(block) for name, each in self._features.items()}
                numbers = done + np.arange(len(block[self.paths[0]].values))
                done += len(numbers)
                tasks = block[TASK_OF_EACH_STEP].values
                self._add(example, values | self._computed_rows(episode, computed, numbers, tasks))
            if self._has_finals:
                values = {
                    name: each.final_row(episode.row, self._extra_rows[name])
                    for name, each in self._features.items()
                }
                last = stored_value(episode.row, layout.FINAL_INSTRUCTION)
                tasks = tasks[-1:] if last is None or self._job.options.task else text_array([last])
                self._add(
                    example,
                    values | self._computed_rows(episode, computed, np.array([done]), tasks),
                )
            for name, path in self._episode_paths.items():
                value = stored_value(episode.row, path) if path else episode.index
                self._add_episode_value(example, name, value)
            return example.write_to(shard)

    def _computed_rows(
        self, episode: EpisodeRows, names: list[str], numbers: np.ndarray, tasks: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Computes the flags, discount and instruction in `names`, for the steps `numbers`."""
        is_last, terminated = numbers == episode.length + self._has_finals - 1, episode.terminated
        discounts = [1, *self._discounts["terminated" if terminated else "truncated"]]
        computed = dict(zip(FLAGS, (numbers == 0, is_last, is_last & terminated)))
        computed[DISCOUNT] = np.take(discounts, np.maximum(numbers - episode.length + 2, 0))
        computed[self._instruction] = tasks
        return {name: computed[name] for name in names}

    def _add(self, example: ExampleWriter, values: dict[str, np.ndarray]) -> None:
        for name, rows in values.items():
            self.leaves[STEPS + name].write(example, STEPS + name, rows)

    def _add_episode_value(self, example: ExampleWriter, name: str, value: object) -> None:
        """Writes a per-episode feature, and raises if it has no value and is not optional."""
        leaf = self.leaves[name]
        if value is not None:
            leaf.write(
                example, name, text_array([str(value)]) if leaf.is_text else np.array([value])
            )
        elif not leaf.described.get("tensor", {}).get("optional"):
            self._job.refuse(
                f"{name}, which only some of the episodes have",
                f"Add --filter drop-infos:{str(self._episode_paths[name]).split('/', 2)[-1]}.",
            )
