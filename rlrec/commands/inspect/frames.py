"""Finding the images among stored observations, and converting them to RGB pictures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import recipe_of_source
from rlrec.values.columns import OBSERVATIONS, final_path
from rlrec.values.schema import presence
from rlrec.values.spaces import leaves

_MIN_SIDE = 16
"""An array with a shorter side is taken as a grid of symbols, like MiniGrid's, and no image."""
_CHANNELS = (1, 3, 4)
_MAX_PLANES = 16


class Camera(NamedTuple):
    """A column of images."""

    path: str
    space: spaces.Box
    stacked: bool
    """Whether each row is a stack of recent frames, of which only the last is shown."""

    def is_named(self, name: str) -> bool:
        """Returns whether the name is the column's path, or the end of it."""
        return f"/{self.path}".endswith(f"/{name}")

    def picture(self, row: np.ndarray) -> np.ndarray:
        """Returns one row as uint8 of shape (height, width, 3). Several planes lie side by side."""
        row = row[-1] if self.stacked and row.ndim > 2 else row
        planes = _planes(self._as_bytes(row))
        return np.concatenate(list(np.broadcast_to(planes, (*planes.shape[:3], 3))), axis=1)

    def _as_bytes(self, row: np.ndarray) -> np.ndarray:
        """Scales a row to uint8, by the space's bounds if those fit, or else by its own range."""
        low, high = float(self.space.low.min()), float(self.space.high.max())
        if row.dtype == np.uint8 and high == 255:
            return row
        values = np.nan_to_num(row.astype(np.float64), posinf=0, neginf=0)
        if not high - low < 2**16 or row.dtype != self.space.dtype:
            low, high = values.min(), values.max()
        return np.clip((values - low) * 255 / (high - low or 1), 0, 255).round().astype(np.uint8)

    def pictures(
        self, contents: Contents, episode: int, steps: range | None = None
    ) -> Iterator[np.ndarray]:
        """Yields the pictures of an episode's steps. The one after its last is the final one."""
        view = contents.view
        start, stop = view.offsets[episode : episode + 2].tolist()
        steps = range(stop - start + 1) if steps is None else steps
        for _, block in view.step_blocks(
            [self.path], start + steps.start, min(start + steps.stop, stop)
        ):
            yield from map(self.picture, block[self.path].values)
        if stop - start not in steps:
            return
        (final,) = view.read_episodes(episode, episode + 1, [final_path(self.path)]).values()
        if presence(final)[0]:
            yield self.picture(final.values[0])


def _planes(image: np.ndarray) -> np.ndarray:
    """Reshapes an image, or a stack of them, to (planes, height, width, 1 or 3)."""
    if image.ndim > 2 and image.shape[-1] in _CHANNELS:
        return image.reshape(-1, *image.shape[-3:])[..., :3]
    if image.ndim > 2 and image.shape[-3] == 3:
        return np.moveaxis(image.reshape(-1, *image.shape[-3:]), 1, -1)
    if image.ndim > 2 and image.shape[-1] < _MIN_SIDE:
        image = np.moveaxis(image, -1, 0)
    return image.reshape(-1, *image.shape[-2:], 1)


def cameras(contents: Contents) -> list[Camera]:
    """Returns the observation columns that hold images, with rendered frames first."""
    found = []
    for path, space in leaves(contents.observation_space, OBSERVATIONS).items():
        if isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4 and all(space.shape):
            count, height, width, _ = _planes(np.broadcast_to(np.uint8(0), space.shape)).shape
            if _is_rendered(path) or (min(height, width) >= _MIN_SIDE and count <= _MAX_PLANES):
                found.append(Camera(path, space, _stacks_frames(contents, space.shape[0])))
    return sorted(found, key=lambda camera: not _is_rendered(camera.path))


def _is_rendered(path: str) -> bool:
    return "pixels" in path.split("/")[-2:]


def _stacks_frames(contents: Contents, count: int) -> bool:
    """Returns whether the Atari preset or a `stack` filter stacked `count` frames in a row."""
    recipe = recipe_of_source(contents.manifest.sources[0])
    by_filter = any(spec.partition(",")[0] == f"stack:{count}" for spec in recipe.filters)
    return by_filter or (recipe.preset == "atari" and count < _MIN_SIDE)
