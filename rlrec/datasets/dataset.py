"""A dataset, as programs read it."""

import copy
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack, overload

import numpy as np

from rlrec.base.checks import check_flags, lenient_flag, whole_number
from rlrec.base.errors import RlrecError, UsageError, suggest, warn
from rlrec.base.tree import Tree, nest
from rlrec.base.types import JsonObject, PathLike, Progress, silent
from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents, load
from rlrec.datasets.episode import Episode, episode_at, episodes_of, unpack
from rlrec.datasets.manifest import build_seed_of
from rlrec.datasets.members import as_one, load_members, natural_order
from rlrec.datasets.privacy import trust_for
from rlrec.datasets.provenance import what_was_transformed
from rlrec.datasets.sampling.cutters import Chunks, Transitions, Windows
from rlrec.datasets.sampling.goals import Goals
from rlrec.datasets.sampling.sampler import Sampler, SamplerOptions
from rlrec.envs.rebuild import env_as_stored
from rlrec.stores.kinds import place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.values import columns
from rlrec.values.packing import unpack_column
from rlrec.values.spaces import space_leaves
from rlrec.values.types import Env, Space


class Dataset:
    """A sequence of episodes that reads only what is asked of it. `rlrec.open` makes one."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def path(self) -> str:
        """The path that the dataset was opened from."""
        return str(self._contents.place)

    @property
    def steps(self) -> int:
        """The number of steps in all the episodes."""
        return self._contents.view.steps

    @property
    def digest(self) -> str | None:
        """A hash of all the transitions. For a part of a dataset, they are read to work it out."""
        return self._contents.digest

    @property
    def complete(self) -> bool:
        """Whether the run has finished. It is False for one that was stopped or is still going."""
        return self._contents.complete

    @property
    def observation_space(self) -> Space:
        """The Gymnasium space of the stored observations."""
        return self._contents.observation_space

    @property
    def action_space(self) -> Space:
        """The Gymnasium space of the stored actions."""
        return self._contents.action_space

    @property
    def manifest(self) -> JsonObject:
        """A copy of the manifest, with the recipe, the history and the columns, as JSON."""
        return copy.deepcopy(self._contents.manifest.to_dict())

    @property
    def meta(self) -> dict[str, Any]:
        """The notes that were given with `--meta`."""
        return self._contents.manifest.notes

    @property
    def columns(self) -> list[str]:
        """The paths of all the columns."""
        return list(self._contents.view.schema)

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return self._contents.view.lengths.copy()

    @property
    def returns(self) -> np.ndarray:
        """The undiscounted return of each episode."""
        return self.column(columns.RETURNS) if len(self) else np.zeros(0)

    @property
    def seeds(self) -> np.ndarray:
        """The seed that each episode's `reset` was given, masked where it had none."""
        return self.column(columns.SEEDS) if len(self) else np.zeros(0, np.int64)

    def column(self, path: str) -> Tree:
        """Returns all the rows of a column as an array, or those of a group as nested arrays.

        Args:
            path: A column, such as `rewards`, or a group of them, such as `observations`.
        """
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
        """Returns a dataset of the episodes that pass a test. Nothing is copied.

        Args:
            keep: A function of an `Episode` that is true for those to keep.
        """
        return self[[episode.index for episode in self if keep(episode)]]

    def transitions(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        next_actions: bool = False,
        goals: Mapping[str, float] | None = None,
        future: str = "uniform",
        **options: Unpack[SamplerOptions],
    ) -> Sampler:
        """Returns a sampler of transitions.

        A minibatch is a dict of `observations`, `actions`, `rewards`, `next_observations`,
        `terminateds` and `truncateds`, and of `episode_indices`, `timesteps` and `sources`.

        Args:
            batch_size: The number of transitions in a minibatch.
            n_step: How many steps a transition spans at most. Above 1, it also has `discounts`.
            discount: The discount of the rewards of several steps, and of a geometric future.
            next_actions: Whether to add `next_actions` and `has_next_action`.
            goals: The shares of "current", "future" and "random" observations among `goals`.
            future: How far ahead a future goal lies: "uniform" or "geometric".
            **options: `seed`, `epochs`, `weights`, `serve` and the rest. See `rlrec.Sampler`.
        """
        if goals is None and future != "uniform":
            raise UsageError('future says how goals are drawn. Add goals={"future": 1}.')
        of_goals = None if goals is None else Goals(goals, future, discount)
        cutter = Transitions(n_step, discount, lenient_flag("next_actions", next_actions), of_goals)
        return Sampler(self._contents, cutter, batch_size, **options)

    def windows(
        self,
        batch_size: int,
        length: int,
        *,
        discount: float = 1.0,
        pad: bool = False,
        final_observation: bool = False,
        **options: Unpack[SamplerOptions],
    ) -> Sampler:
        """Returns a sampler of consecutive steps from within one episode.

        A minibatch is a dict of arrays shaped (batch_size, length, ...): `observations`, `actions`,
        `rewards`, `terminateds`, `truncateds`, `returns_to_go`, `timesteps` and `mask`. It also has
        each window's `episode_indices` and `sources`.

        Args:
            batch_size: The number of windows in a minibatch.
            length: The number of steps in a window.
            discount: The discount of `returns_to_go`.
            pad: Whether a window may run past its episode's end, where `mask` is then false.
            final_observation: Whether to add the observation after the last step, and an
                `observation_mask`.
            **options: `seed`, `epochs`, `weights`, `serve` and the rest. See `rlrec.Sampler`.
        """
        flags = lenient_flag("pad", pad), lenient_flag("final_observation", final_observation)
        return Sampler(self._contents, Windows(length, discount, *flags), batch_size, **options)

    def chunks(
        self, batch_size: int, horizon: int, history: int = 1, **options: Unpack[SamplerOptions]
    ) -> Sampler:
        """Returns a sampler of the observations up to a step, with the actions from that step on.

        A minibatch is a dict of `observations` and `observation_mask`, shaped (batch_size, history,
        ...), `actions` and `action_mask`, shaped (batch_size, horizon, ...), and `task`,
        `episode_indices`, `timesteps` and `sources`. Past an episode's edge, its value is repeated
        and the mask is false.

        Args:
            batch_size: The number of chunks in a minibatch.
            horizon: The number of actions in a chunk.
            history: The number of observations in a chunk.
            **options: `seed`, `epochs`, `weights`, `serve` and the rest. See `rlrec.Sampler`.
        """
        return Sampler(self._contents, Chunks(horizon, history), batch_size, **options)

    def make_env(
        self,
        source: int = 0,
        *,
        trust_code: bool = False,
        env_args: Mapping[str, Any] | None = None,
    ) -> Env:
        """Returns the environment that was recorded, showing and taking values as they are stored.

        Args:
            source: Which of the dataset's sources to make, if it has several.
            trust_code: Whether to load Python code that the dataset names.
            env_args: The environment's arguments that hold credentials, which are never stored.
        """
        sources = self._contents.manifest.sources
        own = sources[whole_number(source, "source", 0, len(sources) - 1)]
        if "agent" in own:
            raise RlrecError(
                f"This is the view of {own['agent']} alone, and its environment needs every "
                "agent's action. Call make_env on the dataset of all the agents."
            )
        if changes := what_was_transformed([own], *columns.TRANSITION_ROOTS):
            warn(f"{changes}, which this environment gives unchanged.")
        recipe = own["recipe"] | ({"seed": build_seed_of(own)} if "starts" in own else {})
        return env_as_stored(recipe, trust_for(self._contents, trust_code, env_args))

    def __len__(self) -> int:
        return len(self._contents.view)

    @overload
    def __getitem__(self, which: int | np.integer) -> Episode: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, which: Any) -> "Episode | Dataset":
        """Returns the episode at an index, or a dataset for a slice, indices or flags."""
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
        """Closes the open files. Reading from the dataset opens them again."""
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
    """Returns the dataset at a path, or the committed episodes of an incomplete run.

    Args:
        path: A dataset's path. A folder, a glob or a list of datasets is opened as one, with its
            paths in natural order, so that part-2 comes before part-10.
    """
    contents = contents_of(path)
    if contents.parts and not contents.complete:
        warn(f"{contents.place} is incomplete. {contents.note}")
    return Dataset(contents)


def contents_of(dataset: Input) -> Contents:
    """Opens whatever a command takes as a dataset: a path, a `Dataset`, or a list of these."""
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
    """Opens the inputs and joins them in this order. A single dataset is returned as it is."""
    parts: list[Contents] = []
    folders: list[Place] = []
    for each in inputs:
        if not isinstance(each, str | os.PathLike):
            contents = contents_of(each)
            if len(inputs) == 1:
                return contents
            parts += contents.parts or [contents]
            folders += contents.folders
        elif (members := load_members(place := place_of(each))) is not None:
            parts += members
            folders.append(place)
        else:
            parts.append(load(each))
        progress("inputs opened", len(parts), max(len(parts), len(inputs)))
    if len(inputs) == 1 and not folders:
        return parts[0]
    is_several = len(inputs) > 1 and parts
    name = LocalPlace(f"{parts[0].place} and {len(parts) - 1:,} more") if is_several else folders[0]
    return replace(as_one(parts, name, allow_mixed), folders=tuple(folders))


def input_contents(dataset: Input, allow_incomplete: bool = False) -> Contents:
    """Opens a command's input, and refuses one that is empty or, unless allowed, incomplete."""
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
