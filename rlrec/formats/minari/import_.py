"""A Minari dataset, stored in HDF5, Arrow or Parquet."""

import contextlib
import io
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError
from rlrec.base.keys import escape
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.datasets.view import BLOCK_BYTES, MAX_BLOCK_ROWS
from rlrec.formats import exchange
from rlrec.formats.importing.boundaries import flag_rows
from rlrec.formats.importing.source import (
    Imported,
    Provenance,
    Request,
    absent,
    masked,
    unknown_source,
)
from rlrec.formats.minari import metadata as minari_metadata
from rlrec.formats.minari.files import HDF5_FILE, StoredEpisode, arrow_episodes, hdf5_episodes
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    INFOS,
    OBSERVATIONS,
    RESET_INFOS,
    Block,
    Column,
    final_path,
    text_array,
)
from rlrec.values.spaces import leaves
from rlrec.writing.derive import EpisodeBlocks
from rlrec.writing.encoder import Encoder, reset_options_column

_FLAGS = {columns.TERMINATEDS: "terminations", columns.TRUNCATEDS: "truncations"}
_LARGEST_SEED = np.iinfo(np.int64).max


def _data_folder(path: str) -> str | None:
    """From the dataset's folder, its `data` folder, or a file in that."""
    if os.path.basename(path) in (HDF5_FILE, "metadata.json"):
        path = os.path.dirname(path) or "."
    for folder in (f"{path}/data", path):
        if any(os.path.isfile(f"{folder}/{name}") for name in ("metadata.json", HDF5_FILE)):
            return folder
    return None


def recognises(path: str) -> bool:
    return _data_folder(path) is not None


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    if request.episode_length or request.split_on_timeouts:
        raise UsageError(
            "A Minari dataset has its episodes apart. Drop --episode-length and "
            "--split-on-timeouts, which are for D4RL's files."
        )
    folder = str(_data_folder(request.path))
    metadata = minari_metadata.read_metadata(folder)
    format = metadata.get("data_format", "hdf5")
    if format not in ("hdf5", "arrow", "parquet"):
        raise RlrecError(f"{request.name} is stored as {format!r}, not as hdf5, arrow or parquet.")
    kept = Provenance.parse(metadata.get(exchange.PROVENANCE))
    sources = kept.sources or [
        unknown_source(minari_metadata.recipe_of(metadata), metadata.get("algorithm_name"))
    ]
    spaces = request.spaces or _spaces(request, metadata)
    reader = _Reader(request, spaces, "_index_" if format == "hdf5" else "", kept)
    episodes: Any = hdf5_episodes(folder) if format == "hdf5" else arrow_episodes(folder, format)
    with contextlib.closing(episodes):
        pieces = reader.pieces(episodes, metadata.get("total_episodes", 0))
        meta = kept.meta if kept.sources else minari_metadata.descriptions(metadata)
        yield Imported(*spaces, sources, meta, metadata.get("total_steps", 0), pieces)


def _spaces(request: Request, metadata: dict[str, Any]) -> tuple[Any, Any]:
    texts = [metadata.get(key) for key in ("observation_space", "action_space")]
    if not all(texts):
        env = minari_metadata.recipe_of(metadata).get("env", "ENV")
        raise RlrecError(f"{request.name} does not describe its spaces. Add --env {env}.")
    observation, action = (minari_metadata.space_of(json.loads(str(text))) for text in texts)
    return observation, action


class _Reader:
    def __init__(
        self, request: Request, spaces: tuple[Any, Any], index: str, kept: Provenance
    ) -> None:
        self._request, self._notify, self._kept = request, request.notify, kept
        self._encode = Encoder(spaces, request.notify).file_column
        self._leaves = leaves(spaces[0], OBSERVATIONS) | leaves(spaces[1], ACTIONS)
        self._observations = dict(
            exchange.minari_names(spaces[0], OBSERVATIONS, OBSERVATIONS, index)
        )
        self._actions = dict(exchange.minari_names(spaces[1], ACTIONS, ACTIONS, index))
        self._names = self._observations | self._actions
        self._images = {p for p, leaf in self._leaves.items() if exchange.is_minari_image(leaf)}

    def pieces(self, episodes: Iterator[StoredEpisode], expected: int) -> Iterator[EpisodeBlocks]:
        count = 0
        for count, episode in enumerate(episodes, 1):
            yield from self._episode(episode, count - 1)
        if count < expected:
            raise DamagedError(
                f"{self._request.name} has {count:,} of its {expected:,} episodes. Copy it again."
            )

    def _episode(self, episode: StoredEpisode, index: int) -> Iterator[EpisodeBlocks]:
        length = self._length(episode, index)
        if not length:
            self._notify("empty", f"Episodes without a step, such as {index}, are not imported.")
            return
        infos = self._infos(episode, length)
        shapes = [leaf.shape or () for leaf in self._leaves.values()]
        shapes += [episode.arrays[name].shape[1:] for name in infos]
        # The dtypes are not known before reading, so this takes four bytes for a number.
        size = min(max(1, BLOCK_BYTES // (4 * sum(map(math.prod, shapes)))), MAX_BLOCK_ROWS)
        for start in range(0, length, size):
            steps = self._steps(episode, infos, start, min(start + size, length), length)
            if start + size < length:
                yield EpisodeBlocks(steps, {})
        # With no flag on its last row, the recording stopped before the episode did.
        unfinished = not any(steps[path].values[-1] for path in _FLAGS)
        steps[columns.TRUNCATEDS].values[-1] |= unfinished
        row = self._row(episode, infos, steps, length, unfinished)
        yield from (
            [EpisodeBlocks(steps, row)]
            if length <= size
            else [EpisodeBlocks(steps, {}), EpisodeBlocks({}, row)]
        )

    def _length(self, episode: StoredEpisode, index: int) -> int:
        where = f"Episode {index} of {self._request.name}"
        names = ["rewards", *self._names.values(), *_FLAGS.values()]
        if missing := [name for name in names if name not in episode.arrays]:
            advice = "Check --env." if self._request.spaces else "Copy the dataset again."
            raise DamagedError(f"{where} lacks {', '.join(missing)}. {advice}")
        length = episode.arrays["rewards"].shape[0]
        for name in names:
            rows = episode.arrays[name].shape[0]
            if rows != length and (rows != length + 1 or name not in self._observations.values()):
                raise DamagedError(
                    f"{where} has {length:,} rewards but {rows:,} rows of {name}, so its steps "
                    "cannot be lined up. Correct it, or remove the episode."
                )
        return length

    def _infos(self, episode: StoredEpisode, length: int) -> dict[str, int]:
        """By name, the row of each info at which the steps start: 1 if the reset has one too."""
        infos = {}
        known = {"rewards", *self._names.values(), *_FLAGS.values()}
        for name, array in episode.arrays.items():
            if name in known or name.startswith(f"{exchange.MINARI_MASKS}/"):
                continue
            if (first := (array.shape or (-1,))[0] - length) in (0, 1):
                infos[name] = first
            else:
                self._notify(name, f"{name} has neither T nor T+1 rows, and is not imported.")
        return infos

    def _leaf(self, episode: StoredEpisode, path: str, start: int, stop: int) -> Column:
        space, values = self._leaves[path], episode.arrays[self._names[path]][start:stop]
        if values.ndim == 2 and space.shape and values.shape[1] == math.prod(space.shape):
            values = values.reshape(len(values), *space.shape)  # Arrow has them flat
        elif path in self._images and values.ndim <= 2:
            self._notify(
                f"jpeg {path}",
                f"Minari stored {path} as JPEG, which is lossy: the imported images are not "
                "exactly those that the environment gave.",
            )
            pillow = require("PIL.Image", "Decoding Minari's JPEG images", "pillow")
            files = (io.BytesIO(bytes(row)) for row in values)
            values = np.stack([np.asarray(pillow.open(file, formats=["JPEG"])) for file in files])
        return self._encode(path, values)

    def _info(self, episode: StoredEpisode, name: str, root: str, start: int, stop: int) -> Block:
        keys = name.removeprefix(f"{INFOS}/").split("/")
        if not self._kept.sources:  # those of rlrec's own exports are escaped already
            keys = [escape(key) for key in keys]
        path = root if name == exchange.MINARI_ALL_INFOS else "/".join([root, *keys])
        mask = episode.arrays.get(f"{exchange.MINARI_MASKS}/{name}")
        present = None if mask is None else mask[start:stop]
        values, is_json = episode.arrays[name][start:stop], name in self._kept.json_columns
        return {path: masked(self._encode(path, values, is_json), present)}

    def _steps(
        self, episode: StoredEpisode, infos: dict[str, int], start: int, stop: int, length: int
    ) -> Block:
        block = {path: self._leaf(episode, path, start, stop) for path in self._names}
        rewards = np.asarray(episode.arrays["rewards"][start:stop], np.float64)
        is_column = rewards.shape[1:] == (1,) and not self._kept.sources
        block[columns.REWARDS] = Column(rewards[:, 0] if is_column else rewards)
        for name, first in infos.items():
            block |= self._info(episode, name, INFOS, start + first, stop + first)
        for path, name in _FLAGS.items():
            flags = flag_rows(episode.arrays[name], name, start, stop)
            early = flags & (np.arange(start, stop) < length - 1)
            block[path] = Column(flags & ~early)
            if early.any():
                block[f"{INFOS}/early_{name}"] = Column(early, early.copy())
                self._notify(
                    name,
                    f"Some episodes go on after one of their {name}. Only a last step can have "
                    f"that flag, so the others are moved to infos/early_{name}.",
                )
        return block

    def _row(
        self,
        episode: StoredEpisode,
        infos: dict[str, int],
        steps: Block,
        length: int,
        unfinished: bool,
    ) -> Block:
        attributes = episode.attributes
        source = attributes.get("source", 0) if self._kept.sources else 0
        if not 0 <= source < max(1, len(self._kept.sources)):
            raise ValueError(f"there is no source {source}")
        row = {
            columns.LENGTHS: Column(np.array([length], np.int64)),
            columns.UNFINISHED: Column(
                np.array([unfinished or bool(attributes.get("unfinished"))])
            ),
            columns.SOURCES: Column(np.array([source], np.int32)),
            **self._seed(attributes.get("seed")),
        }
        has_final = not attributes.get(exchange.MINARI_NO_FINAL) and all(
            episode.arrays[name].shape[0] > length for name in self._observations.values()
        )
        for path in self._observations:
            row[final_path(path)] = (
                self._leaf(episode, path, length, length + 1)
                if has_final
                else absent(steps[path], 1)
            )
        for name in (name for name, first in infos.items() if first):
            row |= self._info(episode, name, RESET_INFOS, 0, 1)
        if options := attributes.get("options"):
            path = columns.MINARI_OPTIONS
            row[path] = self._encode(path, text_array([options]))
            row |= reset_options_column([to_plain(options)])
        if exported := attributes.get(exchange.MINARI_RESET_OPTIONS):
            row |= reset_options_column([json.loads(exported)])
        return row

    def _seed(self, seed: Any) -> Block:
        unknown = {columns.SEEDS: Column(np.zeros(1, np.int64), np.zeros(1, bool))}
        if not isinstance(seed, int | np.integer) or seed < 0:  # older versions write "None"
            return unknown
        if int(seed) <= _LARGEST_SEED:
            return {columns.SEEDS: Column(np.array([seed], np.int64))}
        path = f"{RESET_INFOS}/minari_seed"
        self._notify("seed", f"Seeds of 2**63 and more do not fit episodes/seeds. See {path}.")
        return unknown | {path: self._encode(path, text_array([int(seed)]))}
