"""A D4RL-style file: flat columns in HDF5 or npz."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError, warn
from rlrec.base.keys import escape
from rlrec.base.plain import to_plain
from rlrec.base.tree import nest
from rlrec.base.wording import listed
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.provenance import distinct
from rlrec.datasets.view import BLOCK_BYTES, MAX_BLOCK_ROWS
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing.boundaries import (
    Boundaries,
    find_boundaries,
    flag_rows,
    jumps,
    stops_of,
)
from rlrec.formats.importing.flat_files import is_npz, open_arrays
from rlrec.formats.importing.source import (
    Imported,
    Provenance,
    Request,
    absent,
    masked,
    unknown_source,
)
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    EXTRAS,
    INFOS,
    OBSERVATIONS,
    REWARDS,
    Block,
    Column,
    final_path,
    is_episode_path,
    paths_under,
)
from rlrec.values.spaces import leaves, space_from_json
from rlrec.writing.derive import EpisodeBlocks
from rlrec.writing.encoder import Encoder

_TERMINALS = ("terminals", "terminateds", "terminations")
_TIMEOUTS = ("timeouts", "truncateds", "truncations")
_GOAL_FLAG = f"{INFOS}/terminals"
_POLICY_COLUMNS = (columns.LOG_PROBS, columns.VALUES)
_KEPT_EPISODE_ROOTS = (
    columns.SEEDS,
    columns.UNFINISHED,
    columns.SOURCES,
    columns.RESET_INFOS,
    columns.RESET_OPTIONS,
)


def recognises(path: str) -> bool:
    return os.path.isfile(path) and (is_npz(path) or h5py.is_hdf5(path))


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    with open_arrays(request) as (arrays, provenance):
        yield _FlatFile(request, arrays, Provenance.parse(provenance)).source()


class _FlatFile:
    def __init__(self, request: Request, arrays: dict[str, Any], kept: Provenance) -> None:
        self._request, self._arrays, self._kept = request, arrays, kept
        self._terminals, self._timeouts = (
            next((name for name in names if name in arrays), "")
            for names in (_TERMINALS, _TIMEOUTS)
        )
        roots = (OBSERVATIONS, ACTIONS, REWARDS, NEXT_OBSERVATIONS)
        self._core = paths_under(arrays, *roots, self._terminals, self._timeouts)
        self._steps = self._count_steps()
        self._names = {self._path(name): name for name in arrays}
        self._free = self._free_columns()
        row_bytes = sum(
            arrays[name].dtype.itemsize * math.prod(arrays[name].shape[1:])
            for name in [*self._core, *self._free.values()]
        )
        self._block_rows = min(max(1, BLOCK_BYTES // row_bytes), MAX_BLOCK_ROWS)
        self._spaces = self._find_spaces()
        self._leaves = leaves(self._spaces[0], OBSERVATIONS) | leaves(self._spaces[1], ACTIONS)
        self._encode = Encoder(self._spaces, request.notify).file_column
        self._following = self._match_leaves()
        self._ends = self._find_ends()
        self._of_episodes = self._episode_columns()

    def source(self) -> Imported:
        sources = self._kept.sources
        if not sources or (sources[1:] and columns.SOURCES not in self._of_episodes):
            recipes = distinct(source["recipe"] for source in sources)
            sources = [unknown_source(recipes[0] if len(recipes) == 1 else {})]
        meta = self._kept.meta | self._leftovers()
        return Imported(*self._spaces, sources, meta, self._steps, self._pieces())

    def _path(self, name: str) -> str:
        """The names in rlrec's own exports are escaped already."""
        return name if self._kept.spaces else "/".join(map(escape, name.split("/")))

    def _count_steps(self) -> int:
        arrays, name = self._arrays, self._request.name
        missing = [
            each for each in (OBSERVATIONS, ACTIONS, REWARDS) if not paths_under(arrays, each)
        ]
        if missing == [REWARDS] and self._terminals:
            raise RlrecError(
                f"{name} has no rewards. If it is OGBench's, its terminals mark each episode's "
                "final observation and not a termination, so it cannot be read as D4RL's. Write a "
                "file with rewards, next_observations and timeouts, and import that."
            )
        if missing or REWARDS not in arrays:
            found = listed(dict.fromkeys(each.partition("/")[0] for each in arrays))
            raise RlrecError(
                f"{name} lacks {', '.join(missing or [REWARDS])}. It holds {found or 'no arrays'}. "
                "A D4RL-style file has observations, actions and rewards, a row for each step."
            )
        if pickled := [each for each in self._core if arrays[each] is None]:
            raise RlrecError(
                f"{pickled[0]} in {name} is pickled, and loading it could run code. "
                "Save it as an array of numbers."
            )
        counts = {each: (arrays[each].shape or (0,))[0] for each in self._core}
        steps = counts[REWARDS]
        for each, count in counts.items():
            if count != steps:
                raise RlrecError(
                    f"{name} has {steps:,} rewards but {count:,} rows of {each}. "
                    "Each column needs one row for each step."
                )
        if not steps:
            raise RlrecError(f"{name} holds no steps.")
        if arrays[REWARDS].dtype.kind not in "biuf" or len(arrays[REWARDS].shape) > 2:
            raise RlrecError(
                f"The rewards of {name} are neither numbers nor vectors. Correct them."
            )
        return steps

    def _free_columns(self) -> dict[str, str]:
        """By path, the names of the other arrays that have a row for each step."""
        free = {}
        for path, name in self._names.items():
            array = self._arrays[name]
            if array is None or (array.shape or ())[:1] != (self._steps,) or name in self._core:
                continue
            is_own_mask = bool(self._kept.spaces) and name.startswith("masks/")
            if is_own_mask or is_episode_path(name) or name.startswith("metadata/"):
                continue
            is_policys = path in _POLICY_COLUMNS and (array.dtype, array.shape[1:]) == ("f4", ())
            is_whole = path in (INFOS, EXTRAS) and name in self._kept.json_columns
            in_place = is_policys or is_whole or path.startswith((f"{INFOS}/", f"{EXTRAS}/"))
            free[path if in_place else f"{EXTRAS}/{path}"] = name
        return free

    def _find_spaces(self) -> tuple[Any, Any]:
        if self._request.spaces:
            return self._request.spaces
        if kept := self._kept.spaces:
            return space_from_json(kept["observation"]), space_from_json(kept["action"])
        observations, actions = (
            _as_space(nest({p: self._leaf_space(p) for p in paths_under(self._names, root)}, root))
            for root in (OBSERVATIONS, ACTIONS)
        )
        return observations, actions

    def _leaf_space(self, path: str) -> Any:
        """The file has no spaces, so bounds are those of the dtype."""
        array = self._arrays[self._names[path]]
        dtype, shape = array.dtype.newbyteorder("="), array.shape[1:]
        if dtype.kind not in "biuf":
            raise RlrecError(f"{path} is not numbers, so its space is unknown. Give --env.")
        if dtype.kind == "f":
            return spaces.Box(-np.inf, np.inf, shape, dtype)
        if dtype.kind == "b":
            return spaces.Box(0, 1, shape, dtype)
        if path == ACTIONS and shape in ((), (1,)):
            starts = range(0, self._steps, MAX_BLOCK_ROWS)
            blocks = (array[start : start + MAX_BLOCK_ROWS] for start in starts)
            lows, highs = zip(*((int(block.min()), int(block.max())) for block in blocks))
            first = min(0, *lows)
            return spaces.Discrete(max(highs) - first + 1, start=first)
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    def _match_leaves(self) -> dict[str, str]:
        """The name of the next observations of each leaf, if the file has them."""
        name, found = self._request.name, paths_under(self._names, OBSERVATIONS, ACTIONS)
        if set(found) != set(self._leaves):
            raise RlrecError(
                f"{name} has {', '.join(found)}, but the environment has "
                f"{', '.join(self._leaves)}. Check --env."
            )
        following = {
            OBSERVATIONS + path.removeprefix(NEXT_OBSERVATIONS): self._names[path]
            for path in paths_under(self._names, NEXT_OBSERVATIONS)
        }
        shapes = {p: self._arrays[self._names[p]].shape for p in paths_under(found, OBSERVATIONS)}
        if following and {p: self._arrays[each].shape for p, each in following.items()} != shapes:
            raise RlrecError(
                f"The next_observations of {name} are not shaped like its observations. "
                "Correct them, or remove them."
            )
        return following

    def _find_ends(self) -> Boundaries:
        arrays, request = self._arrays, self._request
        terminals, timeouts = (
            stops_of(arrays.get(n), n) for n in (self._terminals, self._timeouts)
        )
        pairs = [(arrays[self._names[p]], arrays[name]) for p, name in self._following.items()]
        present = self._mask_array(next(iter(self._following.values()), ""))
        jumped = jumps(pairs, present, self._steps, self._block_rows)
        ends = find_boundaries(request, self._steps, terminals, timeouts, jumped)
        may_be_maze = not (request.split_on_timeouts or self._kept.spaces)
        if may_be_maze and (repeated := np.count_nonzero(np.diff(terminals) == 1)):
            warn(
                f"Terminals in consecutive rows make one-step episodes: {repeated:,} of "
                f"{len(ends.stops):,}. If terminals mark a goal, as in D4RL's mazes, add "
                "--split-on-timeouts."
            )
        if not (self._timeouts or self._following or request.episode_length):
            warn(
                f"{request.name} has no timeouts, so an episode that met a time limit runs on into "
                f"the next. The longest has {np.diff(ends.stops, prepend=0).max():,} steps. "
                "If there was a limit, give it with --episode-length N."
            )
        return ends

    def _episode_columns(self) -> list[str]:
        """Those of an npz export, as long as the episodes are still the same."""
        lengths = self._arrays.get(columns.LENGTHS) if self._kept.spaces else None
        if lengths is None or not np.array_equal(np.cumsum(lengths[:]), self._ends.stops):
            return []
        return paths_under(self._arrays, *_KEPT_EPISODE_ROOTS)

    def _leftovers(self) -> dict[str, Any]:
        """Single values, such as D4RL's metadata/algorithm. Other arrays get a warning."""
        used = {*self._core, *self._free.values()}
        if self._of_episodes:
            used |= set(filter(is_episode_path, self._arrays))
        if self._kept.spaces:
            used |= set(map(mask_name, used))
        meta, left_out = {}, []
        for name, array in self._arrays.items():
            if name in used:
                continue
            if array is not None and array.shape == () and array.dtype.kind in "biufSUO":
                value = array[()]
                value = value.decode(errors="replace") if isinstance(value, bytes) else value
                meta[name.removeprefix("metadata/")] = value
            else:
                left_out.append(name)
        if left_out:
            warn(
                "These arrays are pickled or have no row for each step, and are not imported: "
                f"{listed(left_out)}."
            )
        return to_plain(meta)

    def _pieces(self) -> Iterator[EpisodeBlocks]:
        stops, size = self._ends.stops, self._block_rows
        episode = start = 0
        while episode < len(stops):
            last = max(episode + 1, int(stops.searchsorted(start + size, "right")))
            stop = int(stops[last - 1])
            if stop - start <= size:
                steps = self._read_steps(start, stop)
                yield EpisodeBlocks(steps, self._read_episodes(episode, last, start, steps))
            else:
                for first in range(start, stop, size):
                    yield EpisodeBlocks(
                        steps := self._read_steps(first, min(first + size, stop)), {}
                    )
                yield EpisodeBlocks({}, self._read_episodes(episode, last, start, steps))
            episode, start = last, stop

    def _mask_array(self, name: str) -> Any:
        return self._arrays.get(mask_name(name)) if self._kept.spaces else None

    def _read_free(self, path: str, name: str, start: int, stop: int) -> Column:
        mask, is_json = self._mask_array(name), name in self._kept.json_columns
        mask = None if mask is None else mask[start:stop]
        return masked(self._encode(path, self._arrays[name][start:stop], is_json), mask)

    def _read_leaf(self, path: str, name: str, values: np.ndarray) -> Column:
        return self._encode(path, values, name in self._kept.json_columns)

    def _read_steps(self, start: int, stop: int) -> Block:
        arrays, ends = self._arrays, self._ends
        block = {
            path: self._read_leaf(path, self._names[path], arrays[self._names[path]][start:stop])
            for path in self._leaves
        }
        rewards = np.asarray(arrays[REWARDS][start:stop], np.float64)
        is_column = rewards.shape[1:] == (1,) and not self._kept.spaces
        block[REWARDS] = Column(rewards[:, 0] if is_column else rewards)
        ending = slice(*ends.stops.searchsorted((start, stop), "right"))
        for path, flags in (
            (columns.TERMINATEDS, ends.terminated),
            (columns.TRUNCATEDS, ends.truncated),
        ):
            block[path] = Column(np.zeros(stop - start, bool))
            block[path].values[ends.stops[ending] - 1 - start] = flags[ending]
        block |= {
            path: self._read_free(path, name, start, stop) for path, name in self._free.items()
        }
        if self._request.split_on_timeouts and self._terminals:
            path = f"{EXTRAS}/terminals" if _GOAL_FLAG in block else _GOAL_FLAG
            block[path] = Column(flag_rows(arrays[self._terminals], self._terminals, start, stop))
        return block

    def _read_episodes(self, first: int, last: int, start: int, steps: Block) -> Block:
        stops, count = self._ends.stops[first:last], last - first
        block = {
            columns.LENGTHS: Column(np.diff(stops, prepend=start)),
            columns.SEEDS: Column(np.zeros(count, np.int64), np.zeros(count, bool)),
            columns.UNFINISHED: Column(self._ends.unfinished[first:last]),
            columns.SOURCES: Column(np.zeros(count, np.int32)),
        }
        span, rows = slice(int(stops[0]) - 1, int(stops[-1])), stops - stops[0]
        for path in paths_under(self._leaves, OBSERVATIONS):
            if name := self._following.get(path):
                final = self._read_leaf(path, name, self._arrays[name][span][rows])
                mask = self._mask_array(name)
                block[final_path(path)] = masked(final, None if mask is None else mask[span][rows])
            else:
                block[final_path(path)] = absent(steps[path], count)
        return block | {
            path: self._read_free(path, path, first, last) for path in self._of_episodes
        }


def _as_space(tree: Any) -> Any:
    if isinstance(tree, dict):
        return spaces.Dict([(key, _as_space(member)) for key, member in tree.items()])
    return tree
