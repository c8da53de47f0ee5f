"""Which parts of the observations and frames go into each input of a LeRobot policy."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.tree import Tree, flatten
from rlrec.base.wording import listed
from rlrec.filters.chain import FilterChain
from rlrec.filters.images import ImageFilter
from rlrec.filters.specs import is_user_filter, parse_filter
from rlrec.policies.checkpoints.lerobot.saved import Feature
from rlrec.policies.policy import Task
from rlrec.values.columns import OBSERVATIONS, paths_under
from rlrec.values.robot_names import PIXELS, STATE, label_of, vectors_of_state
from rlrec.values.spaces import ARRAY_SPACES, leaves
from rlrec.values.types import Batch, Space

_STATE, _FRAMES = f"{OBSERVATIONS}/{STATE}", f"{OBSERVATIONS}/{PIXELS}"


class Input(NamedTuple):
    """An input of the policy, and the columns that would store what goes into it."""

    feature: Feature
    paths: list[str]

    def rows(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns a batch of this input. Images stay uint8, and get their channels first."""
        parts = [np.asarray(arrays[path]) for path in self.paths]
        shape = len(parts[0]), *self.feature.shape
        if self.feature.is_image:
            return np.broadcast_to(_channels_first(parts[0]), shape).copy()
        joined = np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)
        return joined.reshape(shape)


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    return np.moveaxis(images, -1, 1) if images.shape[-1] in (1, 3) else images


class Inputs:
    """Matches a policy's inputs with an environment's arrays, by the names that an export gives."""

    def __init__(
        self, features: list[Feature], task: Task, keys: Mapping[str, Any], name: str
    ) -> None:
        """`keys` has the columns that --policy-key gives for some inputs."""
        self._name, self._root = name, _STATE if task.pixel_space else OBSERVATIONS
        self._filters = _filters_of_own_frames(task)
        spaces = leaves(self._filters.observation_space, self._root)
        spaces |= leaves(task.pixel_space, _FRAMES) if task.pixel_space else {}
        self._shapes = {p: s.shape for p, s in spaces.items() if isinstance(s, ARRAY_SPACES)}
        self._cameras = [path for path, space in spaces.items() if _is_camera(space)]
        # TOML reads the name a.b, unless it is in quotes, as a table within a table.
        keys = {path[1:].replace("/", "."): key for path, key in flatten(dict(keys), "").items()}
        names = [each for feature in features for each in (feature.name, feature.exported_name)]
        if unknown := [key for key in keys if key not in names]:
            raise UsageError(
                f"{name} has no input {unknown[0]!r}.{suggest(unknown[0], names)} Its inputs are "
                f"{listed(each.name for each in features)}."
            )
        self._inputs = []
        for feature in features:
            key = keys.get(feature.name, keys.get(feature.exported_name))
            if key != "":
                paths = self._by_name(feature) if key is None else self._by_key(feature, key)
                self._inputs.append(self._checked(Input(feature, paths)))
        used = [path for each in self._inputs for path in each.paths]
        self.needs_frames = bool(task.pixel_space and paths_under(used, _FRAMES))

    def _by_name(self, feature: Feature) -> list[str]:
        """Returns the columns that an export gives this name by default."""
        name = feature.exported_name.removeprefix("observation.")
        if feature.is_image:
            label = "" if name == "image" else name.removeprefix("images.")
            return [path for path in self._cameras if label_of(path) == label][:1]
        if name == STATE:
            return vectors_of_state(
                [path for path, shape in self._shapes.items() if len(shape) < 2]
            )
        return [path for path in self._shapes if label_of(path) == name][:1]

    def _by_key(self, feature: Feature, key: object) -> list[str]:
        """Returns the columns that --policy-key names, by their paths or their last keys."""
        found = []
        for part in map(str.strip, str(key).split(",")):
            # Without frames, `state` is the whole observation.
            own = self._root + part.removeprefix(STATE) if paths_under([part], STATE) else part
            roots = part, f"{OBSERVATIONS}/{part}", f"{self._root}/{part}"
            by_label = [path for path in self._shapes if part and label_of(path) == part]
            paths = paths_under(self._shapes, *roots) or by_label or paths_under(self._shapes, own)
            if not paths:
                raise UsageError(
                    f"--policy-key {feature.name}={key} finds no {part!r}. {self._on_offer()}"
                )
            found += paths
        return found

    def _on_offer(self) -> str:
        paths = (path.removeprefix(f"{OBSERVATIONS}/") for path in self._shapes)
        return f"The run has {listed(paths, 40)}."

    def _checked(self, given: Input) -> Input:
        """Returns an input, or raises unless its columns have the shape that the policy takes."""
        (feature, paths), shape = given, given.feature.shape
        takes = f"{self._name} takes {feature.exported_name}"
        flag = f"--policy-key {feature.exported_name}=PATH"
        if not paths:
            lacks_frames = feature.is_image and not self._cameras
            advice = "Add --pixels or --camera NAME" if lacks_frames else f"Choose with {flag}"
            raise UsageError(f"{takes}. {self._on_offer()} {advice}.")
        if not feature.is_image:
            if (size := sum(math.prod(self._shapes[path]) for path in paths)) != math.prod(shape):
                raise UsageError(
                    f"{takes} with {math.prod(shape)} numbers, but there are {size} in "
                    f"{listed(paths)}. Use the training's environment, or give {flag},PATH..."
                )
            return given
        if len(paths) > 1 or paths[0] not in self._cameras:
            raise UsageError(f"{takes} from one camera, not from {listed(paths)}. Give {flag}.")
        sides = _channels_first(np.empty((0, *self._shapes[paths[0]]))).shape[2:]
        if sides != shape[1:]:
            raise UsageError(
                f"{takes} at {shape[2]}x{shape[1]}, but {paths[0]} is {sides[1]}x{sides[0]}. Give "
                f"--pixel-size {shape[2]}x{shape[1]}, or the filters of its training data."
            )
        return given

    def of(self, observations: Batch, pixels: Tree) -> dict[str, np.ndarray]:
        """Returns a batch of each input by its name."""
        arrays = flatten(self._filters.start().observations(observations), self._root)
        arrays |= flatten(pixels, _FRAMES) if self.needs_frames else {}
        return {each.feature.name: each.rows(arrays) for each in self._inputs}


def _filters_of_own_frames(task: Task) -> FilterChain:
    """Returns the run's filters of images, if the frames are in the environment's observation."""
    specs = () if task.pixel_space else getattr(task.settings, "filters", ())
    built_in = [spec for spec in specs if not is_user_filter(spec)]
    of_images = [spec for spec in built_in if isinstance(parse_filter(spec).filter, ImageFilter)]
    return FilterChain(of_images, task.observation_space, task.action_space)


def _is_camera(space: Space) -> bool:
    return space.dtype == np.uint8 and len(space.shape or ()) in (2, 3)
