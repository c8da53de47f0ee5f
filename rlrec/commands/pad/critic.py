"""A checkpoint's values for the observations of a dataset."""

import re
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.base.wording import listed
from rlrec.commands.pad.units import changes_to_numbers, from_environment
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.policies.make import value_function
from rlrec.policies.policy import Task
from rlrec.values.columns import (
    FINAL_OBSERVATIONS,
    OBSERVATIONS,
    SOURCES,
    Block,
    Column,
    paths_under,
)
from rlrec.values.packing import unpack_batch
from rlrec.values.schema import presence
from rlrec.values.spaces import members


class Critic:
    """Its values are in the units of the stored rewards."""

    def __init__(
        self,
        contents: Contents,
        spec: Any,
        trust_checkpoint: bool,
        vecnormalize: Any,
        values_fit: bool,
    ) -> None:
        self._view, self._space = contents.view, contents.observation_space
        sources, self._key = contents.manifest.sources, ""
        if recipe_of_source(sources[0]).renders and "state" in (members(self._space) or ()):
            self._space, self._key = self._space["state"], "/state"
        self._sources = self._view.column(SOURCES).values
        self._factors = np.ones(len(sources))
        # Sources can differ in their wrappers, and in the limit that a time feature counts from.
        self._functions: list[Callable[[Any, np.ndarray], np.ndarray]] = []
        self._function_of, tasks = np.zeros(len(sources), int), []
        for number in np.unique(self._sources):
            if not values_fit:
                self._factors[number] = _checked_factor(sources[number])
            task = _task_of(sources[number]["recipe"], contents, self._space)
            if task not in tasks:
                tasks.append(task)
                self._functions.append(
                    value_function(spec, task, trust_checkpoint, vecnormalize, values_fit)
                )
            self._function_of[number] = tasks.index(task)

    def step_values(self) -> Iterator[tuple[int, np.ndarray]]:
        """In blocks, each with the number of its first row."""
        root, offsets = OBSERVATIONS + self._key, self._view.offsets
        for first, block in self._view.step_blocks(paths_under(self._view.schema, root)):
            rows = first + np.arange(len(next(iter(block.values())).values))
            episodes = self._view.episodes_at(rows)
            yield first, self._of(block, root, rows - offsets[episodes], self._sources[episodes])

    def final_values(self) -> Column:
        root = FINAL_OBSERVATIONS + self._key
        values, known = np.empty(len(self._view), np.float32), np.empty(len(self._view), bool)
        for first, block in self._view.episode_blocks(paths_under(self._view.schema, root)):
            present = presence(next(iter(block.values())))
            rows = slice(first, first + len(present))
            values[rows] = self._of(block, root, self._view.lengths[rows], self._sources[rows])
            known[rows] = present
        return Column(values, known)

    def _of(self, block: Block, root: str, steps: np.ndarray, sources: np.ndarray) -> np.ndarray:
        bare = {path: column._replace(mask=None) for path, column in block.items()}
        batch, values = unpack_batch(self._space, bare, root), np.empty(len(steps))
        for number, function in enumerate(self._functions):
            rows = np.flatnonzero(self._function_of[sources] == number)
            part = batch if len(rows) == len(steps) else map_leaves(itemgetter(rows), batch)
            values[rows] = function(part, steps[rows])
        return (values * self._factors[sources]).astype(np.float32)


def _checked_factor(source: Source) -> float:
    settles = "If it was trained on what is stored, add --values-fit."
    if changes := changes_to_numbers(source):
        raise RlrecError(
            f"--value-from would be given the observations as they are after {listed(changes)}, "
            f"which the checkpoint may not expect. {settles}"
        )
    conversion = from_environment(source)
    if conversion.obstacle:
        raise RlrecError(
            "The values of --value-from cannot be brought to the units of the stored rewards: "
            f"{conversion.obstacle}. {conversion.remedy}{settles}"
        )
    return conversion.factor


def _task_of(recipe: dict[str, Any], contents: Contents, observation_space: Any) -> Task:
    name = recipe.get("env") or str(contents.place)
    registered = gymnasium.registry.get(name)
    wrappers = ["AtariPreprocessing"] if recipe.get("preset") == "atari" else []
    wrappers += ["RewardSign"] if recipe.get("preset_args", {}).get("clip_rewards") else []
    wrappers += [re.sub(r"\(.*", "", each).split(":")[-1] for each in recipe.get("wrappers", [])]
    return Task(
        name,
        observation_space,
        contents.action_space,
        recipe.get("max_episode_steps")
        or recipe.get("env_args", {}).get("max_episode_steps")
        or getattr(registered, "max_episode_steps", None),
        tuple(reversed(wrappers)),
        values_only=True,
    )
