"""A checkpoint's values for the observations of a dataset."""

import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from rlrec.base.errors import warn
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.provenance import changes_to
from rlrec.options.recipe import has_frames
from rlrec.policies.make import value_function
from rlrec.policies.policy import Task
from rlrec.values.columns import FINAL_OBSERVATIONS, OBSERVATIONS, Block, Column, paths_under
from rlrec.values.packing import unpack_batch
from rlrec.values.schema import presence
from rlrec.values.spaces import members


class Critic:
    def __init__(
        self, contents: Contents, spec: Any, trust_checkpoint: bool, vecnormalize: Any
    ) -> None:
        self._view, self._space = contents.view, contents.observation_space
        recipe, self._key = contents.manifest.sources[0]["recipe"], ""
        if has_frames(recipe) and "state" in (members(self._space) or ()):
            self._space, self._key = self._space["state"], "/state"
        name = recipe.get("env") or str(contents.place)
        registered = gymnasium.registry.get(name)
        task = Task(
            name,
            self._space,
            contents.action_space,
            recipe.get("max_episode_steps") or getattr(registered, "max_episode_steps", None),
            tuple(re.sub(r"\(.*", "", each).split(":")[-1] for each in recipe.get("wrappers", [])),
            values_only=True,
        )
        self._values = value_function(spec, task, trust_checkpoint, vecnormalize)
        if changing := changes_to(contents.manifest.sources, OBSERVATIONS):
            warn(
                f"--value-from is given the observations as they are stored, after "
                f"{listed(changing)}. Its values are right only if it expects those."
            )

    def step_values(self) -> Iterator[tuple[int, np.ndarray]]:
        """In blocks, each with the number of its first row."""
        root, offsets = OBSERVATIONS + self._key, self._view.offsets
        for first, block in self._view.step_blocks(paths_under(self._view.schema, root)):
            rows = first + np.arange(len(next(iter(block.values())).values))
            steps = rows - offsets[self._view.episodes_at(rows)]
            yield first, self._of(block, root, steps)

    def final_values(self) -> Column:
        root = FINAL_OBSERVATIONS + self._key
        values, known = np.empty(len(self._view), np.float32), np.empty(len(self._view), bool)
        for first, block in self._view.episode_blocks(paths_under(self._view.schema, root)):
            present = presence(next(iter(block.values())))
            rows = slice(first, first + len(present))
            values[rows], known[rows] = self._of(block, root, self._view.lengths[rows]), present
        return Column(values, known)

    def _of(self, block: Block, root: str, steps: np.ndarray) -> np.ndarray:
        bare = {path: column._replace(mask=None) for path, column in block.items()}
        return self._values(unpack_batch(self._space, bare, root), steps)
