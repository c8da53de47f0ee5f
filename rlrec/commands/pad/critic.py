"""State values for a padded batch, in the units of the dataset's stored rewards."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter

import gymnasium
import numpy as np
from gymnasium.spaces import Dict

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.base.types import PathLike
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.provenance import transformed, transformer_of
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.numeric import Cast, Normalize, ScaleRewards
from rlrec.filters.specs import is_user_filter, parse_filter
from rlrec.options.stored import StoredRecipe
from rlrec.policies.make import value_function
from rlrec.policies.policy import Task
from rlrec.values.columns import (
    FINAL_OBSERVATIONS,
    OBSERVATIONS,
    REWARDS,
    SOURCES,
    VALUES,
    Block,
    Column,
    paths_under,
)
from rlrec.values.packing import unpack_batch
from rlrec.values.schema import presence
from rlrec.values.types import Batch, Space


@dataclass(frozen=True)
class Conversion:
    """The factor that scales a critic's values to the stored rewards, or why none is known."""

    factor: float = 1.0
    obstacle: str = ""
    """A clause on why no such factor is known, or empty text if it is known."""
    remedy: str = ""
    """A sentence on what to do about the obstacle, with a space after it."""


def conversion_of_raw_values(source: Source) -> Conversion:
    """Returns the factor from values of the environment's raw rewards to the stored rewards.

    It is the product of the source's reward-scaling filters. Any other change to the rewards gives
    a conversion with an `obstacle`.
    """
    if transformed(source, REWARDS):
        return _blocked_by(transformer_of(source))
    factor = 1.0
    for spec, found in _filters_of(source, REWARDS):
        # A shift changes a value by an amount that depends on how long the episode will last.
        if not isinstance(found, ScaleRewards) or found.shift:
            return _blocked_by(spec)
        factor *= found.factor
    return Conversion(factor)


def conversion_of_recorded_values(source: Source) -> Conversion:
    """Returns the factor from the recorded `values` to the stored rewards, or why it is unknown.

    `source` is the manifest's entry for the environment and policy that recorded them.
    """
    policy = source["policy"]
    if transformed(source, VALUES):
        # Values that a transform wrote are taken to fit, unless a reward filter may have come
        # later.
        filters = [spec for spec, _ in _filters_of(source, REWARDS)]
        is_in_doubt = filters and (source.get("later_filters") or not transformed(source, REWARDS))
        return _blocked_by(filters[-1]) if is_in_doubt else Conversion()
    if "statistics" in policy and "reward_scale" not in policy:
        return Conversion(
            obstacle=f"an older rlrec recorded those of {policy['name']} without undoing "
            "VecNormalize's scaling of the rewards",
            remedy="Work them out again with --value-from CHECKPOINT. ",
        )
    return conversion_of_raw_values(source)


def _changes_to_observations(source: Source) -> list[str]:
    """Names the filters and transforms that may have changed the observations' values.

    A checkpoint refuses observations of another shape, but cannot notice these changes.
    """
    changes = [transformer_of(source)] if transformed(source, OBSERVATIONS) else []
    for spec, found in _filters_of(source, OBSERVATIONS):
        rounds = isinstance(found, Cast) and found.dtype not in (np.float32, np.float64)
        if found is None or rounds or isinstance(found, Normalize):
            changes.append(spec.partition(":")[0] if found else spec)
    return changes


def _blocked_by(change: str) -> Conversion:
    """Returns a conversion that has no known factor, because `change` altered the rewards."""
    return Conversion(
        obstacle=f"{change} may have changed the rewards by more than a factor",
        remedy="Pad the dataset as it was before that. ",
    )


def _filters_of(source: Source, what: str) -> list[tuple[str, BatchFilter | None]]:
    """Returns the spec and the filter of each of a source's filters that can change `what`.

    The user's own filters are not loaded. They are all included, with None as the filter.
    """
    specs = [*recipe_of_source(source).filters, *source.get("later_filters", [])]
    parsed = [(spec, None if is_user_filter(spec) else parse_filter(spec).filter) for spec in specs]
    return [(spec, found) for spec, found in parsed if found is None or what in found.changes]


class Critic:
    """A checkpoint's value function, applied to the observations of one dataset.

    Its values are in the units of the stored rewards, unless `values_fit` leaves them as they are.
    """

    def __init__(
        self,
        contents: Contents,
        spec: PathLike,
        trust_checkpoint: bool,
        vecnormalize: PathLike | None,
        values_fit: bool,
    ) -> None:
        self._view, self._space = contents.view, contents.observation_space
        sources, self._key = contents.manifest.sources, ""
        renders = recipe_of_source(sources[0]).renders
        if renders and isinstance(self._space, Dict) and "state" in self._space.spaces:
            self._space, self._key = self._space["state"], "/state"  # the policy saw no frames
        self._sources = self._view.column(SOURCES).values
        self._factors = np.ones(len(sources))
        # Sources may need different value functions, since their wrappers and time limits can
        # differ.
        self._functions: list[Callable[[Batch, np.ndarray], np.ndarray]] = []
        self._function_of, tasks = np.zeros(len(sources), int), []
        for number in np.unique(self._sources):
            if not values_fit:
                self._factors[number] = _checked_factor(sources[number])
            task = _task_of(recipe_of_source(sources[number]), contents, self._space)
            if task not in tasks:
                tasks.append(task)
                self._functions.append(
                    value_function(spec, task, trust_checkpoint, vecnormalize, values_fit)
                )
            self._function_of[number] = tasks.index(task)

    def step_values(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(first step's index, values)` for the steps' observations, in blocks."""
        root, offsets = OBSERVATIONS + self._key, self._view.offsets
        for first, block in self._view.step_blocks(paths_under(self._view.schema, root)):
            rows = first + np.arange(len(next(iter(block.values())).values))
            episodes = self._view.episodes_at(rows)
            yield (
                first,
                self._evaluate(block, root, rows - offsets[episodes], self._sources[episodes]),
            )

    def final_values(self) -> Column:
        """Returns the value of each episode's final observation, masked where that is absent."""
        root = FINAL_OBSERVATIONS + self._key
        values, known = np.empty(len(self._view), np.float32), np.empty(len(self._view), bool)
        for first, block in self._view.episode_blocks(paths_under(self._view.schema, root)):
            present = presence(next(iter(block.values())))
            rows = slice(first, first + len(present))
            values[rows] = self._evaluate(
                block, root, self._view.lengths[rows], self._sources[rows]
            )
            known[rows] = present
        return Column(values, known)

    def _evaluate(
        self, block: Block, root: str, steps: np.ndarray, sources: np.ndarray
    ) -> np.ndarray:
        """Returns the values of the observations under `root`, given each row's step and source."""
        bare = {path: column._replace(mask=None) for path, column in block.items()}
        batch, values = unpack_batch(self._space, bare, root), np.empty(len(steps))
        for number, function in enumerate(self._functions):
            rows = np.flatnonzero(self._function_of[sources] == number)
            part = batch if len(rows) == len(steps) else map_leaves(itemgetter(rows), batch)
            values[rows] = function(part, steps[rows])
        values *= self._factors[sources]
        return values.astype(np.float32)


def _checked_factor(source: Source) -> float:
    """Returns the factor that scales a checkpoint's values to a source's stored rewards.

    Raises if the source's observations or rewards were changed in a way that spoils the values.
    """
    advice = "If it was trained on what is stored, add --values-fit."
    if changes := _changes_to_observations(source):
        raise RlrecError(
            f"--value-from would be given the observations as they are after {listed(changes)}, "
            f"which the checkpoint may not expect. {advice}"
        )
    conversion = conversion_of_raw_values(source)
    if conversion.obstacle:
        raise RlrecError(
            "The values of --value-from cannot be brought to the units of the stored rewards: "
            f"{conversion.obstacle}. {conversion.remedy}{advice}"
        )
    return conversion.factor


def _task_of(recipe: StoredRecipe, contents: Contents, observation_space: Space) -> Task:
    """Describes a recorded environment to a checkpoint, without building the environment."""
    name = recipe.env or str(contents.place)
    wrappers = []
    if recipe.preset == "atari":
        wrappers.append("AtariPreprocessing")
    if recipe.preset_args.get("clip_rewards"):
        wrappers.append("RewardSign")
    wrappers += [re.sub(r"\(.*", "", each).split(":")[-1] for each in recipe.wrappers]
    limit = recipe.max_episode_steps or recipe.env_args.get("max_episode_steps")
    limit = limit or getattr(gymnasium.registry.get(name), "max_episode_steps", None)
    spaces = observation_space, contents.action_space
    return Task(name, *spaces, limit, tuple(reversed(wrappers)), values_only=True)
