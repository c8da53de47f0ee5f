"""Gymnasium's Atari preprocessing, with the same results at about the emulator's own speed."""

import copy
import dataclasses
import itertools
import math
import operator
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import ale_py
import cv2
import gymnasium
import numpy as np
from ale_py.env import AtariEnv
from gymnasium import wrappers

from rlrec.values.types import Env, Info, ResetOptions, ResetResult, StepResult, Value, Wrapper

_GENERATOR = re.compile(rb"(?<![\d ])(?:\d++ ){624}624")
"""Matches a Mersenne Twister that has just been seeded, as C++ prints it."""
_PAYLOAD = 28
"""The offset of the nested part of a saved state. Its length is in the four bytes before."""
_TRIAL_FRAMES = 24
_can_reseed: dict[tuple[object, ...], bool] = {}
"""For each game's settings, whether restoring a saved state equals a seeded reset."""
_MOST_REMEMBERED_BYTES = 1 << 23
_resized_bands: dict[tuple[int, ...], dict[bytes, bytes]] = {}
"""For each screen shape and frame size, the resized bytes of recent bands of rows."""


def is_plain_game(env: Any) -> bool:
    """Returns whether `env` is a bare ALE game, with discrete actions and no window."""
    return type(env) is AtariEnv and not env.action_space.shape and env.render_mode != "human"


def _settings_of(game: Any) -> tuple[object, ...]:
    """Returns the settings that the next loading of the ROM would apply."""
    ale = game.ale
    return (
        game._game, game._game_mode, game._game_difficulty, ale.getBool("color_averaging"),
        ale.getFloat("repeat_action_probability"), ale.getInt("frame_skip"),
        ale.getInt("max_num_frames_per_episode"),
    )  # fmt: skip


class _LoadedState:
    """The emulator's state just after loading the ROM. Restoring it makes a fast seeded reset.

    ALE's own seeded reset loads the ROM again. This splices a freshly seeded random generator into
    the saved state's bytes instead.
    """

    def __init__(self, game: Any) -> None:
        saved = game.ale.cloneState(include_rng=True).serialize()
        self._game, self._bytes_around_rng = game, None
        if found := list(_GENERATOR.finditer(saved, _PAYLOAD + 4))[-1:]:
            start, end = found[0].span()
            self._bytes_around_rng = saved[: _PAYLOAD - 4], saved[_PAYLOAD : start - 4], saved[end:]
            self._size = int.from_bytes(saved[_PAYLOAD - 4 : _PAYLOAD], "little") - (end - start)

    def _with_seed(self, seed: int) -> bytes:
        """Returns the saved state, with its random generator freshly seeded with `seed`."""
        assert self._bytes_around_rng
        words = np.random.RandomState(seed).get_state(legacy=False)["state"]["key"].tolist()
        text = " ".join(map(str, [*words, 624])).encode()
        outer, inner = (n.to_bytes(4, "little") for n in (self._size + len(text), len(text)))
        return b"".join(
            [
                self._bytes_around_rng[0],
                outer,
                self._bytes_around_rng[1],
                inner,
                text,
                self._bytes_around_rng[2],
            ]
        )

    def reset(self, seed: int, options: ResetOptions | None) -> Info:
        """Resets the game as `reset(seed=seed)` would, and returns the info."""
        game = self._game
        gymnasium.Env.reset(game, seed=seed)
        seeds = game.seed_game(seed)
        game.ale.restoreState(ale_py.ALEState(self._with_seed(int(seeds[1]))))
        return {**game.reset(options=options)[1], "seeds": seeds}

    def is_exact(self) -> bool:
        """Tests whether this `reset` matches the game's own, which ALE does not promise."""
        game = self._game
        if not self._bytes_around_rng:
            return False
        seed = int(game.seed_game(1)[1])
        game.load_game()
        # First the bytes, since the emulator may crash on a state that is laid out otherwise.
        if game.ale.cloneState(include_rng=True).serialize() != self._with_seed(seed):
            return False
        real = [game.reset(seed=2)[1], *self._play_fixed_frames()]
        return real == [self.reset(2, None), *self._play_fixed_frames()]

    def _play_fixed_frames(self) -> Iterator[object]:
        """Plays some frames with fixed actions, and yields their results and the final state."""
        game = self._game
        for frame in range(_TRIAL_FRAMES):
            screen, *rest = game.step(frame % game.action_space.n)
            yield screen.tobytes(), rest
        yield game.ale.cloneState(include_rng=True).serialize()


def _indices_that_differ(new: Sequence[bytes], old: Sequence[bytes]) -> list[int]:
    return list(itertools.compress(itertools.count(), map(operator.ne, new, old)))


class _Resizer:
    """Cuts a screen into bands of rows, and resizes only those that it has not seen lately.

    It works on bytes, since a call of NumPy is slow once the emulator has emptied the caches.
    """

    def __init__(self, screen: np.ndarray, size: int) -> None:
        self._row_shape, self._frame_shape = screen.shape[1:], (size, size, *screen.shape[2:])
        self._size, bands = size, math.gcd(len(screen), size)
        rows = size // bands
        # Otherwise OpenCV's weights are rounded, and so depend on a row's place.
        is_exact = size < min(screen.shape[:2]) and rows.bit_count() == 1
        bands = bands if is_exact and 1 / (size / len(screen)) == len(screen) / size else 1
        self._split = struct.Struct(f"{screen.size // bands}s" * bands).unpack
        self._bands: Sequence[bytes] = [b""] * bands
        self._resized = [b""] * bands
        self._cache = _resized_bands.setdefault((*screen.shape, size), {})
        self._cache_limit = _MOST_REMEMBERED_BYTES * bands // screen.size if bands > 1 else 0

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        last, self._bands, unseen = self._bands, self._split(screen.data), []
        for band in _indices_that_differ(self._bands, last):
            if self._cache_limit and (small := self._cache.get(self._bands[band])):
                self._resized[band] = small
            else:
                unseen.append(band)
        if unseen:
            self._resize(unseen)
        return np.ndarray(self._frame_shape, np.uint8, bytearray().join(self._resized))

    def _resize(self, bands: list[int]) -> None:
        """Resizes the bands with these indices in one call, and caches the results."""
        rows = np.frombuffer(b"".join([self._bands[band] for band in bands]), np.uint8)
        size = self._size, self._size * len(bands) // len(self._bands)
        small = cv2.resize(
            rows.reshape(-1, *self._row_shape), size, interpolation=cv2.INTER_AREA
        ).tobytes()
        if len(self._cache) > self._cache_limit:
            self._cache.clear()
        each = len(small) // len(bands)
        for band, start in zip(bands, range(0, len(small), each)):
            self._resized[band] = small[start : start + each]
            if self._cache_limit:  # a whole screen seldom comes again, and is slow to look up
                self._cache[self._bands[band]] = self._resized[band]


class _NamedAsGymnasiums(Wrapper):
    """A faster wrapper that appears in `spec` as Gymnasium's wrapper of the same name."""

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec with Gymnasium's own wrapper in place of this one, for exports."""
        if not (spec := copy.copy(super().spec)):
            return None
        *inner, own = spec.additional_wrappers
        entry_point = f"{getattr(wrappers, own.name).__module__}:{own.name}"
        spec.additional_wrappers = (*inner, dataclasses.replace(own, entry_point=entry_point))
        return spec


class FrameStackObservation(_NamedAsGymnasiums, wrappers.FrameStackObservation[Any, Any, Any]):
    """Gymnasium's frame stack, with a faster `step`."""

    def step(self, action: Value) -> StepResult:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self.obs_queue.append(frame)
        return np.array(self.obs_queue), reward, terminated, truncated, info


class AtariPreprocessing(_NamedAsGymnasiums, wrappers.AtariPreprocessing):
    """Gymnasium's Atari preprocessing, made faster by calling the emulator directly.

    Gymnasium's own fetches a screen and an info for each skipped frame.
    """

    def __init__(self, env: Env, **settings: Any) -> None:
        super().__init__(env, **settings)
        self._resize = _Resizer(self.obs_buffer[0], settings["screen_size"])
        self._loaded, self._settings = _LoadedState(env), _settings_of(env)

    def step(self, action: Value) -> StepResult:
        game: Any = self.env
        ale, move, reward = game.ale, game._action_set[action], 0.0
        for left in range(self.frame_skip - 1, -1, -1):
            reward += ale.act(move)
            if ale.game_over():  # or truncated
                break
            if left < 2:
                self._fetch_screen(left)
        self.game_over = ale.game_over(with_truncation=False)
        return self._get_obs(), reward, self.game_over, ale.game_truncated(), game._get_info()

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        game: Any = self.env
        info = self._reset_game(seed, options)
        for _ in range(game.np_random.integers(1, self.noop_max + 1) if self.noop_max else 0):
            game.ale.act(game._action_set[0])
            info |= game._get_info()
            if game.ale.game_over():
                info = self._reset_game(seed, options)
        self.lives = game.ale.lives()
        self._fetch_screen(0)
        self.obs_buffer[1].fill(0)
        return self._get_obs(), info

    def _reset_game(self, seed: int | None, options: ResetOptions | None) -> Info:
        """Resets the game and returns the info, from a saved state where that is known exact."""
        game: Any = self.env
        if self._settings != _settings_of(game):  # the user's code has changed them
            self._settings = ()
        if seed is not None and self._settings:
            if self._settings not in _can_reseed:
                _can_reseed[self._settings] = self._loaded.is_exact()
            if _can_reseed[self._settings]:
                return self._loaded.reset(seed, options)
        return self.env.reset(seed=seed, options=options)[1]

    def _fetch_screen(self, index: int) -> None:
        ale = self.env.ale  # type: ignore[attr-defined]
        (ale.getScreenGrayscale if self.grayscale_obs else ale.getScreenRGB)(self.obs_buffer[index])

    def _get_obs(self) -> np.ndarray:
        if self.frame_skip > 1:
            np.maximum(self.obs_buffer[0], self.obs_buffer[1], out=self.obs_buffer[0])
        return self._resize(self.obs_buffer[0])
