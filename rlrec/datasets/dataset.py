"""A dataset, as programs read it."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np

from rlrec.base.checks import as_tuple, check_flags, lenient_flag, whole_number
from rlrec.base.errors import RlrecError, UsageError, suggest, warn
from rlrec.base.tree import nest
from rlrec.base.types import PathLike, Progress, silent
from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents, load
from rlrec.datasets.episode import Episode, episode_at, episodes_of, unpack
from rlrec.datasets.members import as_one, load_members, natural_order
from rlrec.datasets.privacy import trust_for
from rlrec.datasets.provenance import warn_of_transforms
from rlrec.datasets.sampling.batches import MEMORY_BYTES, Batches
from rlrec.datasets.sampling.cutters import OptionalColumns, Transitions, Windows
from rlrec.envs.rebuild import env_as_stored
from rlrec.stores.kinds import place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.values import columns
from rlrec.values.packing import unpack_column
from rlrec.values.spaces import space_leaves


class Dataset:
    """A sequence of episodes that reads only what is asked of it. `rlrec.open` makes one."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def path(self) -> str:
        return str(self._contents.place)

    @property
    def steps(self) -> int:
        return self._contents.view.steps

    @property
    def digest(self) -> str | None:
        """Names the transitions. For a part of a dataset, it is worked out by reading them."""
        return self._contents.digest

    @property
    def complete(self) -> bool:
        """False for a run that was stopped, or is still going."""
        return self._contents.complete

    @property
    def observation_space(self) -> Any:
        return self._contents.observation_space

    @property
    def action_space(self) -> Any:
        return self._contents.action_space

    @property
    def manifest(self) -> dict[str, Any]:
        return copy.deepcopy(self._contents.manifest.to_dict())

    @property
    def meta(self) -> dict[str, Any]:
        return self._contents.manifest.notes

    @property
    def columns(self) -> list[str]:
        return list(self._contents.view.schema)

    @property
    def lengths(self) -> np.ndarray:
        return self._contents.view.lengths.copy()

    @property
    def returns(self) -> np.ndarray:
        return self.column(columns.RETURNS) if len(self) else np.zeros(0)

    @property
    def seeds(self) -> np.ndarray:
        return self.column(columns.SEEDS) if len(self) else np.zeros(0, np.int64)

    def column(self, path: str) -> Any:
        """All the rows of a column, such as `rewards`, or of a group, such as `observations`."""
        view = self._contents.view
        block = {each: view.column(each) for each in columns.paths_under(view.schema, path)}
        if path in columns.STEP_ROOTS + columns.EPISODE_ROOTS:
            found = unpack(self._contents, block, path)
        else:
            spaces = space_leaves(self.observation_space, self.action_space)
            unpacked = {each: unpack_column(block[each], spaces.get(each)) for each in block}
            found = nest(unpacked, path) if block else None
        if found is None:
            raise UsageError(f"{self.path} has no column {path!r}.{suggest(path, view.schema)}")
        return found

    def filter(self, keep: Callable[[Episode], object]) -> "Dataset":
        """The episodes for which `keep` is true. Nothing is copied."""
        return self[[episode.index for episode in self if keep(episode)]]

    def transitions(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        n_step: int = 1,
        discount: float = 0.99,
        next_actions: bool = False,
        log_probs: bool = False,
        values: bool = False,
        extras: str | Sequence[str] = (),
        infos: str | Sequence[str] = (),
        serve: str = "auto",
        memory: int = MEMORY_BYTES,
        cache: PathLike | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterable[dict[str, Any]]:
        """Endless minibatches of transitions, drawn uniformly."""
        optional = OptionalColumns(log_probs, values, as_tuple(extras), as_tuple(infos))
        cutter = Transitions(n_step, discount, lenient_flag("next_actions", next_actions), optional)
        return Batches(
            self._contents, cutter, batch_size, seed, serve, memory, cache, rank, world_size
        )

    def windows(
        self,
        batch_size: int,
        length: int,
        *,
        seed: int = 0,
        discount: float = 1.0,
        pad: bool = False,
        log_probs: bool = False,
        values: bool = False,
        extras: str | Sequence[str] = (),
        infos: str | Sequence[str] = (),
        serve: str = "auto",
        memory: int = MEMORY_BYTES,
        cache: PathLike | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterable[dict[str, Any]]:
        """Endless minibatches of `length` consecutive steps, each from within one episode."""
        optional = OptionalColumns(log_probs, values, as_tuple(extras), as_tuple(infos))
        cutter = Windows(length, discount, lenient_flag("pad", pad), optional)
        return Batches(
            self._contents, cutter, batch_size, seed, serve, memory, cache, rank, world_size
        )

    def make_env(
        self,
        source: int = 0,
        *,
        trust_code: bool = False,
        env_args: Mapping[str, Any] | None = None,
    ) -> Any:
        """A source's environment, which shows and takes values as they are stored.

        `env_args` gives the credentials among its arguments, which a dataset does not store.
        """
        sources = self._contents.manifest.sources
        own = sources[whole_number(source, "source", 0, len(sources) - 1)]
        if "agent" in own:
            raise RlrecError(
                f"This is the view of {own['agent']} alone, and its environment needs every "
                "agent's action. Call make_env on the dataset of all the agents."
            )
        warn_of_transforms([own], "this environment")
        return env_as_stored(own["recipe"], trust_for(self._contents, trust_code, env_args))

    def __len__(self) -> int:
        return len(self._contents.view)

    @overload
    def __getitem__(self, which: int | np.integer) -> Episode: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, which: Any) -> "Episode | Dataset":
        """An episode by its index, or a dataset of those that a slice, indices or flags choose."""
        if isinstance(which, slice):
            return Dataset(self._contents.select(which))
        if np.ndim(which) and not isinstance(which, tuple):
            return Dataset(self._contents.select(np.asarray(which) if len(which) else slice(0)))
        index = operator.index(which)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no episode {index}: {self.path} has {len(self)}.")
        return episode_at(self._contents, index % len(self))

    def __iter__(self) -> Iterator[Episode]:
        return episodes_of(self._contents)

    def close(self) -> None:
        """Let go of open files. Reading opens them again."""
        self._contents.view.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self.complete else ", incomplete"
        return f"<Dataset {self.path}: {len(self)} episodes, {self.steps} steps{state}>"


Input = PathLike | Dataset | Sequence[PathLike | Dataset]


def open(path: Input) -> Dataset:
    """Open a dataset, or the committed episodes of an incomplete run.

    A folder, a glob or a list of datasets is opened as one, in natural order.
    """
    contents = contents_of(path)
    if contents.parts and not contents.complete:
        warn(f"{contents.place} is incomplete. {contents.note}")
    return Dataset(contents)


def contents_of(dataset: Input) -> Contents:
    if isinstance(dataset, Dataset):
        return dataset._contents
    if isinstance(dataset, str | os.PathLike):
        return contents_in_order([dataset])
    if not (isinstance(dataset, list | tuple) and dataset):
        raise UsageError(f"Give a dataset, its path, or a list of these, not {dataset!r:.60}.")
    # A shell and glob.glob give paths in orders of their own.
    are_paths = not any(isinstance(each, Dataset) for each in dataset)
    return contents_in_order(sorted(dataset, key=natural_order) if are_paths else dataset)


def contents_in_order(
    inputs: Sequence[Input], allow_mixed: bool = False, progress: Progress = silent
) -> Contents:
    """The inputs end to end. A single dataset stays what it is, even if it is a shard."""
    parts: list[Contents] = []
    folders: list[Place] = []
    for each in inputs:
        if not isinstance(each, str | os.PathLike):
            contents = contents_of(each)
            if not inputs[1:]:
                return contents
            parts += contents.parts or [contents]
            folders += contents.folders
        elif (members := load_members(place := place_of(each))) is not None:
            parts += members
            folders.append(place)
        else:
            parts.append(load(each))
        progress("inputs opened", len(parts), max(len(parts), len(inputs)))
    if not inputs[1:] and not folders:
        return parts[0]
    is_several = inputs[1:] and parts
    name = LocalPlace(f"{parts[0].place} and {len(parts) - 1:,} more") if is_several else folders[0]
    return replace(as_one(parts, name, allow_mixed), folders=tuple(folders))


def input_contents(dataset: Input, allow_incomplete: bool = False) -> Contents:
    """The episodes that a command works on, of which there must be some."""
    check_flags(allow_incomplete=allow_incomplete)
    contents = contents_of(dataset)
    if not len(contents.view):
        raise RlrecError(f"{contents.place} holds no episodes. {contents.note or ''}".strip())
    if not (contents.complete or allow_incomplete):
        raise RlrecError(
            f"{contents.place} is incomplete. {contents.note} To take the "
            f"{counted(len(contents.view), 'episode')} that it has, add --allow-incomplete."
        )
    contents.view.check_wide_rows_too()
    return contents
