"""An environment that a person can see and control."""

import contextlib
from dataclasses import replace
from typing import cast

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.toml import read_toml
from rlrec.base.tree import flatten
from rlrec.envs.cameras import screen_camera
from rlrec.envs.lookup import find_env
from rlrec.envs.pixels import (
    SCREEN_SIZE,
    AddCameras,
    AddFrames,
    AddPixels,
    as_rgb,
    rendering_arguments,
)
from rlrec.envs.seeding import make_seeded
from rlrec.options.checkpoint_series import HUMAN
from rlrec.policies.human import HumanPolicy
from rlrec.policies.policy import Policy
from rlrec.policies.shared import SharedModels
from rlrec.recording.play.controls import controls_from
from rlrec.recording.play.defaults import default_controls
from rlrec.recording.setup import RunSetup
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value, Wrapper


class Screen(Wrapper):
    """Draws an environment on request, and leaves its observations as they are."""

    def __init__(self, env: Env) -> None:
        frames: AddFrames | None = None
        with contextlib.suppress(RlrecError):  # MuJoCo is ten times as fast without shadows
            frames = AddCameras(env, [screen_camera(env)], SCREEN_SIZE, fast=True)
        self._frames = frames or AddPixels(env)
        self._frames.is_blank = True
        super().__init__(self._frames)
        self.observation_space = env.observation_space

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation["state"], info

    def step(self, action: Value) -> StepResult:
        observation, *rest = self.env.step(action)
        return cast(StepResult, (observation["state"], *rest))

    def frames(self) -> dict[str, Value]:
        return self._frames.frames()


class PlaySetup(RunSetup):
    """A recipe whose policy or expert is a person, built with a screen and controls."""

    def _make_env(self, seed: int | None = None) -> Env:
        if self.recipe.renders:
            return super()._make_env(seed)
        try:
            arguments = rendering_arguments(find_env(self.recipe.env), self.recipe.env_args)
            env = make_seeded(replace(self.recipe, env_args=arguments), self._build_seed, seed)
            with contextlib.ExitStack() as stack:
                stack.callback(env.close)
                screen = Screen(env)
                stack.pop_all()
        except RlrecError as error:
            if "--pixels" in str(error):
                error.add_note("(A person sees the environment as --pixels would draw it.)")
            raise
        return screen

    def _make_policy(self, models: SharedModels) -> Policy:
        self.person, self.is_expert = HumanPolicy(), HUMAN in self.recipe.expert
        self.task = replace(self.task, person=self.person)
        return super()._make_policy(models)

    def take_controls(self, path: str | None) -> None:
        """Sets `controls` to those in a file, or to the environment's defaults."""
        space = self.action_space
        if path is None:
            table = default_controls(self.env, self.task.name, bool(self.frame_rate))
            self.controls = controls_from(table, space)
            return
        table = read_toml(path, "file of controls")
        try:
            self.controls = controls_from(table, space)
        except UsageError as error:
            raise UsageError(f"The controls in {path} do not work. {error}") from None

    def picture(self, env: Env, observation: Value) -> np.ndarray:
        """Returns what the person sees: the frames that are recorded, or else the screen's."""
        frames = env.frames() if isinstance(env, Screen) else observation
        return np.hstack(list(map(as_rgb, flatten(frames["pixels"], "").values())))
