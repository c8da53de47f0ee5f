"""The Atari preset: the preprocessing of DQN, as Gymnasium's wrappers do it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlrec.base.checks import check_flag, whole_number
from rlrec.base.errors import UsageError, suggest
from rlrec.base.optional import require
from rlrec.base.types import Keywords
from rlrec.envs.lookup import FoundEnv
from rlrec.envs.wrapper import RebuildableWrapper
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value

RAW_REWARD = "raw_reward"
_USUAL_STICKY = 0.25
_NOT_ATARI = "--preset atari is for the games of ale-py, such as ALE/Pong-v5."


@dataclasses.dataclass(frozen=True)
class AtariPreset:
    """The settings of --preset atari, which applies DQN's preprocessing to an ALE game."""

    size: int = 84
    stack: int = 4
    grey: bool = True
    frame_skip: int = 4
    noops: int = 30
    sticky: float | None = None
    """The chance that a frame repeats the action before. None leaves it to the game's id."""
    fire: bool = False
    clip_rewards: bool = False

    default_cap = 27_000

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "AtariPreset":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in arguments:
            if name not in names:
                raise UsageError(
                    f"The atari preset has no setting {name!r}.{suggest(str(name), names)} "
                    f"Its settings are {', '.join(names)}."
                )
        return cls(**arguments)

    def __post_init__(self) -> None:
        whole_number(self.size, "--preset-arg size", 1, 512)
        whole_number(self.stack, "--preset-arg stack", 1, 64)
        whole_number(self.frame_skip, "--preset-arg frame_skip", 1, 1000)
        whole_number(self.noops, "--preset-arg noops", 0, 1000)
        for name in ("grey", "fire", "clip_rewards"):
            check_flag(f"--preset-arg {name}", getattr(self, name))
        sticky = self.sticky
        if sticky is not None and not (isinstance(sticky, int | float) and 0 <= sticky <= 1):
            raise UsageError(f"--preset-arg sticky is a probability such as 0.25, not {sticky!r}.")

    @property
    def reward_infos(self) -> tuple[str, ...]:
        """The keys of the info that hold rewards, which --action-repeat must sum."""
        return (RAW_REWARD,) if self.clip_rewards else ()

    def env_arguments(self, found: FoundEnv, user_arguments: Mapping[str, Any]) -> Keywords:
        """Returns the game's arguments: the user's, and those that the preset needs."""
        if not isinstance(found, EnvSpec):
            if self.sticky is not None:
                raise UsageError(
                    "--preset-arg sticky needs a registered id. "
                    "In a factory, pass repeat_action_probability to the game yourself."
                )
            return dict(user_arguments)
        if "game" not in found.kwargs and "game" not in user_arguments:
            raise UsageError(_NOT_ATARI)
        needed: dict[str, Any] = {"frameskip": 1, "obs_type": "grayscale" if self.grey else "rgb"}
        if self.sticky is not None:
            needed["repeat_action_probability"] = (
                _USUAL_STICKY if self.sticky is True else float(self.sticky)
            )
        for name, setting in zip(needed, ("frame_skip", "grey", "sticky")):
            if user_arguments.get(name, needed[name]) != needed[name]:
                raise UsageError(
                    f"--env-arg {name} goes against the preset. Use --preset-arg {setting} instead."
                )
        # The emulator's own limit counts the no-ops, so it would come just before the preset's.
        return {"max_num_frames_per_episode": None, **user_arguments, **needed}

    def wrap(self, env: Env, is_registered: bool) -> Env:
        """Wraps a game in the preprocessing. A plain registered game gets faster wrappers."""
        self._check_game(env)
        require("cv2", "--preset atari", "opencv-python-headless")
        game: Any = env.unwrapped
        wrappers: Any = gymnasium.wrappers
        if is_registered:  # a factory may have done anything to the emulator
            from rlrec.envs import atari_fast

            if atari_fast.is_plain_game(env):
                wrappers = atari_fast
        env = wrappers.AtariPreprocessing(
            env,
            noop_max=int(self.noops),
            frame_skip=int(self.frame_skip),
            screen_size=int(self.size),
            grayscale_obs=self.grey,
        )
        if self.fire and game.get_action_meanings()[1] == "FIRE":
            env = FireAtReset(env)
        if self.clip_rewards:
            env = RewardSign(env)
        return cast(Env, wrappers.FrameStackObservation(env, int(self.stack)))

    def _check_game(self, env: Env) -> None:
        game: Any = env.unwrapped
        if not hasattr(game, "ale"):
            raise UsageError(_NOT_ATARI)
        if game._frameskip != 1:
            raise UsageError("The preset skips frames itself. Make the game with frameskip=1.")
        screen, shape = tuple(game.ale.getScreenDims()), env.observation_space.shape
        if shape != (*screen, 3) and not (self.grey and shape == screen):
            raise UsageError(f"The preset needs the plain screen, not {env.observation_space}.")
        if (self.noops or self.fire) and not isinstance(
            env.action_space, gymnasium.spaces.Discrete
        ):
            raise UsageError(
                "With continuous actions, set --preset-arg noops=0 and leave fire off."
            )
        if self.noops and game.get_action_meanings()[0] != "NOOP":
            raise UsageError("This game has no no-op action. Add --preset-arg noops=0.")


class FireAtReset(RebuildableWrapper):
    """Starts a game that waits for FIRE, with the two steps that Stable-Baselines3 takes."""

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        observation, info = self.env.reset(seed=seed, options=options)
        for action in (1, 2):
            observation, _, terminated, truncated, step_info = self.env.step(action)
            info = {**info, **step_info}
            if terminated or truncated:
                observation, info = self.env.reset(seed=seed, options=options)
        return observation, info


class RewardSign(RebuildableWrapper):
    """Clips rewards to -1, 0 or 1, and keeps the game's own in the info as `raw_reward`."""

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        raw = float(reward)
        return observation, float(np.sign(raw)), terminated, truncated, {**info, RAW_REWARD: raw}
