"""A Minari dataset, stored in HDF5, Arrow or Parquet."""

import contextlib
import functools
import io
import json
import math
import os
from collections.abc import Callable, Generator, Iterator

import numpy as np
from gymnasium.spaces import flatten_space

from rlrec.base.errors import DamagedError, RlrecError, UsageError, warn
from rlrec.base.keys import escape, unescape
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.base.types import Json, JsonObject
from rlrec.base.wording import counted
from rlrec.datasets.manifest import recipe_of_source
from rlrec.formats import exchange
from rlrec.formats.importing import source
from rlrec.formats.importing.rows import as_flags
from rlrec.formats.importing.source import Imported, Provenance, Request
from rlrec.formats.minari.files import (
    DERIVED_ATTRIBUTES,
    HDF5_FILE,
    METADATA,
    OPTIONS,
    STATISTICS,
    EpisodeGroup,
    StoredEpisode,
    arrow_episodes,
    grouped,
    hdf5_episodes,
)
from rlrec.formats.minari.metadata import descriptions, read_metadata, source_of, space_of
from rlrec.formats.table import AFTER
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    OBSERVATIONS,
    REWARDS,
    Block,
    Column,
    paths_under,
    under_mask,
)
from rlrec.values.spaces import leaves, space_from_json
from rlrec.values.types import Space
from rlrec.writing.derive import EpisodeBlocks
from rlrec.writing.encoder import Encoder, reset_options_column, tasks_column

FORMAT = "minari"
_STORAGES = {"hdf5": "HDF5", "arrow": "Arrow", "parquet": "Parquet"}
_Episodes = Callable[[], Generator[StoredEpisode, None, None]]
"""A function that reads the stored episodes anew."""

_FLAGS = {columns.TERMINATEDS: "terminations", columns.TRUNCATEDS: "truncations"}
_MINARIS_ATTRIBUTES = ("seed", "unfinished", OPTIONS, *DERIVED_ATTRIBUTES)
_RLRECS_ATTRIBUTES = (
    "source",
    "number",
    "task",
    exchange.MINARI_NO_FINAL,
    exchange.MINARI_RESET_OPTIONS,
    exchange.MINARI_SPLITS,
)
_LARGEST_SEED = np.iinfo(np.int64).max


def _data_folder(path: str) -> str | None:
    """Returns the `data` folder of the Minari dataset at or around `path`, or None if none."""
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
    """Opens a Minari dataset for import."""
    _refuse_options(request)
    folder = str(_data_folder(request.path))
    metadata = read_metadata(folder, request.name)
    storage = metadata.get("data_format", "hdf5")
    if storage not in _STORAGES:
        raise RlrecError(
            f"{request.name} is stored as {storage!r}, and rlrec reads hdf5, arrow and parquet. "
            "Upgrade rlrec."
        )

    def episodes() -> Generator[StoredEpisode, None, None]:
        return hdf5_episodes(folder) if storage == "hdf5" else arrow_episodes(folder, storage)

    kept = Provenance.parse(metadata.get(exchange.PROVENANCE))
    meta = descriptions(metadata)
    if kept.sources:
        meta.pop("dataset_id", None)
    spaces = _spaces(request, metadata, kept, episodes)
    reader = _Reader(request, spaces, "_index_" if storage == "hdf5" else "", kept)
    version = metadata.get("minari_version") or "0.3"
    with contextlib.closing(episodes()) as stored:
        yield Imported(
            *spaces,
            kept.sources or [source_of(metadata)],
            meta | kept.meta,
            int(metadata.get("total_steps", 0)),
            reader.pieces(stored, int(metadata.get("total_episodes", 0))),
            f"a dataset of Minari {version} ({_STORAGES[storage]})",
            reader.uses,
            details=_details(episodes),
        )


def _details(episodes: _Episodes) -> JsonObject:
    """Returns what an export needs to give rewards their dtype and their statistics back."""
    with contextlib.closing(episodes()) as stored:
        if (first := next(stored, None)) is None or REWARDS not in first.arrays:
            return {}
        rewards = first.arrays[REWARDS]
        statistics = {name: True for name in STATISTICS if name in first.attributes}
        types = {REWARDS: [rewards.dtype.name, list(rewards.shape[1:])]}
        return {exchange.TYPES: types, "statistics": statistics}


def _refuse_options(request: Request) -> None:
    options = {
        "--episode-length": request.episode_length,
        "--split-on-timeouts": request.split_on_timeouts,
        "--key": request.keys,
        "--unknown-ends": request.unknown_ends,
        "--time-major": request.time_major,
        "--alignment after": request.alignment == AFTER,
    }
    if given := [flag for flag, value in options.items() if value]:
        raise UsageError(
            f"A Minari dataset says where and how its episodes end. Drop {' and '.join(given)}."
        )


def _spaces(
    request: Request, metadata: JsonObject, kept: Provenance, episodes: _Episodes
) -> tuple[Space, Space]:
    """Returns the observation and action spaces: of --env, of the metadata, or of the arrays."""
    if request.spaces:
        flattened = (metadata.get(f"flatten_{each}") for each in ("observation", "action"))
        observation, action = (
            flatten_space(space) if is_flat else space
            for space, is_flat in zip(request.spaces, flattened)
        )
        return observation, action
    if kept.spaces:
        return space_from_json(kept.spaces["observation"]), space_from_json(kept.spaces["action"])
    if metadata.get("observation_space") and metadata.get("action_space"):
        return space_of(metadata["observation_space"]), space_of(metadata["action_space"])
    env = recipe_of_source(source_of(metadata)).env or "ENV"
    warn(
        f"{request.name} does not describe its spaces, so they are made from its arrays. "
        f"--env {env} gives the true ones."
    )

    def actions() -> Iterator[np.ndarray]:
        return (rows[:] for each in episodes() if (rows := each.arrays[ACTIONS]).shape[0])

    with contextlib.closing(episodes()) as stored:
        if (first := next(stored, None)) is None:
            raise RlrecError(f"{request.name} holds no steps.")
        names = paths_under(first.arrays, OBSERVATIONS, ACTIONS)
        paths = ("/".join(map(escape, name.split("/"))) for name in names)
        return source.spaces_of(
            {path: first.arrays[name] for path, name in zip(paths, names)}, actions
        )


class _Reader:
    """Converts Minari's episodes to columns, one group of similar episodes at a time.

    `index` is what a Tuple's array names begin with. `_is_own` says that rlrec exported the
    dataset, and `infos` maps each info's name to 1 if it has a first row for the reset, else 0.
    """

    def __init__(
        self, request: Request, spaces: tuple[Space, Space], index: str, kept: Provenance
    ) -> None:
        self._request, self._notify, self._kept = request, request.notify, kept
        self._is_own = bool(kept.sources)
        self._encode = Encoder(spaces, request.notify).file_column
        self._leaves = leaves(spaces[0], OBSERVATIONS) | leaves(spaces[1], ACTIONS)
        self._observations, self._actions = (
            dict(exchange.minari_names(space, root, root, index, escaped=self._is_own))
            for space, root in zip(spaces, (OBSERVATIONS, ACTIONS))
        )
        self._names = self._observations | self._actions
        self._images = {p for p, leaf in self._leaves.items() if exchange.is_minari_image(leaf)}
        self._needed = {name: path for path, name in (self._names | _FLAGS).items()}
        self._needed[REWARDS] = REWARDS
        self.uses = dict(self._needed)

    def pieces(self, episodes: Iterator[StoredEpisode], expected: int) -> Iterator[EpisodeBlocks]:
        """Yields the episodes as blocks, and raises if there are fewer than `expected`."""
        sizes = (math.prod(leaf.shape or ()) for leaf in self._leaves.values())
        count = empty = 0
        for group in grouped(map(self._with_step_axes, episodes), sum(sizes)):
            count += len(group.lengths)
            self._check(group)
            if group.stops[-1]:
                yield from self._pieces_of(group)
            else:
                empty += len(group.lengths)
        if count < expected:
            raise DamagedError(
                f"{self._request.name} has {count:,} of its {expected:,} episodes. Copy it again."
            )
        if empty:
            source.warn_of_empty_episodes(self._request.name, counted(empty, "episode"))

    def _with_step_axes(self, episode: StoredEpisode) -> StoredEpisode:
        """Restores the step axis that Minari 0.5.0 left off the action of a one-step episode."""
        arrays = episode.arrays
        if REWARDS in arrays and arrays[REWARDS].shape == (1,):
            for path, name in self._actions.items():
                if name in arrays and arrays[name].shape == (self._leaves[path].shape or ()):
                    arrays[name] = np.array([arrays[name][()]])
        return episode

    def _check(self, group: EpisodeGroup) -> None:
        """Raises if a group lacks an array that the transitions need, or has a wrong row count."""
        where = f"Episode {group.index} of {self._request.name}"
        if missing := [name for name in self._needed if name not in group.first]:
            advice = "Check --env." if self._request.spaces else "Copy the dataset again."
            raise DamagedError(f"{where} lacks {', '.join(missing)}. {advice}")
        for name in self._needed:
            if group.surplus(name) not in (0, int(name in self._observations.values())):
                rows = (group.first[name].shape or (0,))[0]
                raise DamagedError(
                    f"{where} has {group.lengths[0]:,} rewards but {rows:,} rows of {name}, so "
                    "its steps cannot be lined up. Correct it, or remove the episode."
                )

    def _pieces_of(self, group: EpisodeGroup) -> Iterator[EpisodeBlocks]:
        """Yields the steps of a group of episodes in blocks, and then their episode columns."""
        infos, total, size = self._infos(group), int(group.stops[-1]), group.block_rows
        for start in range(0, total, size):
            steps = self._steps(group, infos, start, min(start + size, total))
            if start + size < total:
                yield EpisodeBlocks(steps, {})
        # With no flag on its last row, the recording stopped before the episode did.
        last_rows = group.stops - 1 - start
        unfinished = ~np.any([steps[path].values[last_rows] for path in _FLAGS], axis=0)
        steps[columns.TRUNCATEDS].values[last_rows] |= unfinished
        rows = self._episodes(group, infos, steps, unfinished)
        if total <= size:
            yield EpisodeBlocks(steps, rows)
        else:
            yield from (EpisodeBlocks(steps, {}), EpisodeBlocks({}, rows))

    def _infos(self, group: EpisodeGroup) -> dict[str, int]:
        """Returns the group's infos by name, with 1 if the first row is the reset's, and else 0."""
        infos = {}
        for name in group.first:
            if name in self._needed or name.startswith(f"{exchange.MINARI_MASKS}/"):
                continue
            if name == exchange.MINARI_STEP_TASKS and self._is_own:
                self.uses[name] = columns.STEP_TASKS
            elif (first := group.surplus(name)) is None:
                self._notify(name, f"{name} has neither T nor T+1 rows, and is not imported.")
                self.uses.setdefault(name, "not imported: it has neither T nor T+1 rows")
            else:
                infos[name] = first = 0 if self._output_path(name) else first
                roots = (columns.INFOS, columns.RESET_INFOS) if first else (columns.INFOS,)
                self.uses[name] = ", and ".join(self._info_path(name, root) for root in roots)
        return infos

    def _leaf(self, path: str, values: np.ndarray) -> Column:
        """Returns a leaf of the observations or actions as a column, with JPEG rows decoded."""
        is_raw = values.size == len(values) * math.prod(self._leaves[path].shape or ())
        if path in self._images and values.ndim <= 2 and not is_raw:
            self._notify(
                f"jpeg {path}",
                f"Minari stored {path} as JPEG, which is lossy: the imported images are not "
                "exactly those that the environment gave.",
            )
            pillow = require("PIL.Image", "Decoding Minari's JPEG images", "pillow")
            files = (io.BytesIO(bytes(row)) for row in values)
            values = np.stack([np.asarray(pillow.open(file, formats=["JPEG"])) for file in files])
        return self._encode(path, values)

    def _output_path(self, name: str) -> str | None:
        """Returns the column of a policy output that rlrec exported as an info, or else None."""
        path = name.removeprefix(f"{exchange.MINARI_OUTPUTS}/")
        is_output = path != name and columns.paths_under([path], *columns.OUTPUT_ROOTS)
        return path if self._is_own and is_output else None

    def _info_path(self, name: str, root: str) -> str:
        """Returns the column under `root` for the info that Minari stores as `name`."""
        if output := self._output_path(name):
            return output
        keys = name.removeprefix(f"{columns.INFOS}/").split("/")
        if not self._is_own:  # those of rlrec's own exports are escaped already
            keys = [escape(key) for key in keys]
        return root if name == exchange.MINARI_ALL_INFOS else "/".join([root, *keys])

    def _info(
        self, group: EpisodeGroup, name: str, root: str, read: Callable[[str], np.ndarray]
    ) -> Block:
        """Returns an info as a block. `read` gives the wanted rows of the array that it names."""
        path, mask = self._info_path(name, root), f"{exchange.MINARI_MASKS}/{name}"
        column = self._encode(path, read(name), name in self._kept.json_columns)
        return {path: under_mask(column, read(mask).astype(bool) if mask in group.first else None)}

    def _steps(self, group: EpisodeGroup, infos: dict[str, int], start: int, stop: int) -> Block:
        """Returns the step columns for the steps `start` to `stop` of a group."""
        block = {
            path: self._leaf(path, group.steps(name, start, stop))
            for path, name in self._names.items()
        }
        block[REWARDS] = source.file_rewards(group.steps(REWARDS, start, stop), None, self._is_own)
        for name, first in infos.items():
            read = functools.partial(group.steps, start=start, stop=stop, shift=first)
            block |= self._info(group, name, columns.INFOS, read)
        if exchange.MINARI_STEP_TASKS in group.first and self._is_own:
            block[columns.STEP_TASKS] = self._step_tasks(group, start, stop)
        is_last = np.isin(np.arange(start, stop) + 1, group.stops)
        for path, name in _FLAGS.items():
            flags = as_flags(group.steps(name, start, stop), name)
            block[path] = Column(flags & is_last)
            if (early := flags & ~is_last).any():
                block[f"{columns.INFOS}/early_{name}"] = Column(early, early.copy())
                self._notify(
                    name,
                    f"Some episodes go on after one of their {name}. Only a last step can have "
                    f"that flag, so the others are moved to infos/early_{name}.",
                )
        return block

    def _step_tasks(self, group: EpisodeGroup, start: int, stop: int) -> Column:
        """Returns the steps' tasks, present only where they differ from the episode's first."""
        tasks = group.steps(exchange.MINARI_STEP_TASKS, start, stop)
        column = self._encode(columns.STEP_TASKS, tasks)
        firsts = columns.text_array(each.get("task") or "" for each in group.attributes)
        episodes = group.stops.searchsorted(np.arange(start, stop), "right")
        return under_mask(column, column.values != firsts[episodes])

    def _episodes(
        self, group: EpisodeGroup, infos: dict[str, int], steps: Block, unfinished: np.ndarray
    ) -> Block:
        """Returns a group's episode columns, from its attributes and its first and last rows."""

        def attribute(name: str) -> list[Json]:
            return [each.get(name) for each in group.attributes]

        def is_set(name: str) -> np.ndarray:
            return np.array(list(map(bool, attribute(name))))

        sources = [(each or 0) if self._is_own else 0 for each in attribute("source")]
        if not 0 <= min(sources) <= max(sources) < max(1, len(self._kept.sources)):
            raise ValueError("an episode has no source")
        block = {
            columns.LENGTHS: Column(group.lengths),
            columns.UNFINISHED: Column(unfinished | is_set("unfinished")),
            columns.SOURCES: Column(np.array(sources, np.int32)),
            **self._seeds(attribute("seed")),
            **self._metadata(group),
        }
        has_finals = all(map(group.surplus, self._observations.values()))
        is_known = ~is_set(exchange.MINARI_NO_FINAL)
        for path, name in self._observations.items():
            if has_finals:
                final = self._leaf(path, group.ends(name, last=True))
                block[columns.final_path(path)] = under_mask(final, is_known)
                self.uses[name] = f"{path}, and {columns.final_path(path)}"
            else:
                block[columns.final_path(path)] = source.absent(steps[path], len(group.lengths))
        for name in (name for name, first in infos.items() if first):
            block |= self._info(
                group, name, columns.RESET_INFOS, lambda each: group.ends(each, last=False)
            )
        if not self._is_own:
            return block | reset_options_column(to_plain(attribute(OPTIONS)))
        numbers = np.array([-1 if each is None else each for each in attribute("number")], np.int64)
        block[columns.NUMBERS] = under_mask(Column(numbers), numbers >= 0)
        block |= tasks_column(attribute("task"))
        splits = [json.loads(each or "{}") for each in attribute(exchange.MINARI_SPLITS)]
        for name in dict.fromkeys(name for each in splits for name in each):
            flags = Column(np.array([bool(each.get(name)) for each in splits]))
            path = f"{columns.SPLITS}/{escape(unescape(name))}"
            block[path] = under_mask(flags, np.array([name in each for each in splits]))
        options = [json.loads(each or "{}") for each in attribute(exchange.MINARI_RESET_OPTIONS)]
        return block | reset_options_column(options)

    def _metadata(self, group: EpisodeGroup) -> Block:
        """Returns the attributes that an `EpisodeMetadataCallback` or a user has added."""
        known, block = (*_MINARIS_ATTRIBUTES, *(_RLRECS_ATTRIBUTES if self._is_own else ())), {}
        for name in dict.fromkeys(n for each in group.attributes for n in each if n not in known):
            self.uses[name] = path = f"{METADATA}/{escape(name)}"
            given = columns.text_array(each[name] for each in group.attributes if name in each)
            is_given = np.array([name in each for each in group.attributes])
            block[path] = columns.spread(self._encode(path, given), is_given)
        return block

    def _seeds(self, given: list[object]) -> Block:
        """Returns the column of seeds, and a reset info for those that are too large for it."""
        # Older versions of Minari write "None" for a missing seed.
        seeds = [int(each) if isinstance(each, int | np.integer) else -1 for each in given]
        fitting = np.array([seed if 0 <= seed <= _LARGEST_SEED else -1 for seed in seeds], np.int64)
        block = {}
        if huge := [seed for seed in seeds if seed > _LARGEST_SEED]:
            path = f"{columns.RESET_INFOS}/minari_seed"
            is_huge = np.array([seed > _LARGEST_SEED for seed in seeds])
            block[path] = columns.spread(self._encode(path, columns.text_array(huge)), is_huge)
            self._notify("seed", f"Seeds of 2**63 and more do not fit episodes/seeds. See {path}.")
        return block | {columns.SEEDS: under_mask(Column(fitting), fitting >= 0)}
