"""Drawing an episode that has no stored frames, by running it again."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from rlrec.base.errors import RlrecError, WarnOnce, ignore
from rlrec.base.types import Keywords
from rlrec.datasets.contents import Contents
from rlrec.datasets.provenance import specs_changing, transformed, why_not_rebuilt
from rlrec.datasets.trims import trimmed_steps
from rlrec.envs import traits
from rlrec.envs.cameras import FREE, screen_camera
from rlrec.envs.pixels import SCREEN_SIZE, as_rgb
from rlrec.envs.rebuild import Trust, settings_of
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import NOT_RENDERED, EnvSettings
from rlrec.recording.reruns.loop import RerunLoop, Results
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.values.columns import (
    OBSERVATIONS,
    REWARDS,
    SEEDS,
    SOURCES,
    Block,
    final_path,
    paths_under,
)
from rlrec.values.schema import presence
from rlrec.writing.encoder import Encoder
from rlrec.writing.filtering import BlockFilter
from rlrec.writing.segmenter import Segmenter

Show = Callable[[int, np.ndarray], None]
"""A function of a step and its picture. The steps come in order, and may begin again at 0."""


class Drawing(RerunPlan):
    """The plan that runs one stored episode again, with rendering switched on."""

    def __init__(
        self,
        contents: Contents,
        episode: int,
        camera: str | None,
        trust: Trust,
        lack: str,
        is_fast: bool = False,
    ) -> None:
        """Raises if the episode cannot be drawn, with `lack` as the start of the message."""
        self._camera, self._is_fast = camera, is_fast
        contents = contents.select(np.array([episode]))
        self.trimmed_start = trimmed_steps(contents.view)[0].item(0)
        source = contents.manifest.sources[contents.view.column(SOURCES).values[0]]
        reason = why_not_rebuilt(source)
        if not reason and not presence(contents.view.column(SEEDS))[0]:
            reason = "no seed is stored"
        if reason:
            advice = "" if source["policy"]["kind"] == "imported" else " Record with --pixels."
            raise RlrecError(f"{lack}, and its episodes cannot be replayed: {reason}.{advice}")
        settings_of(source["recipe"], trust)  # raises if --trust-code or a credential is needed
        try:
            super().__init__(contents, trust, WarnOnce())
        except RlrecError as error:
            raise RlrecError(f"{lack}, and its environment gives none. {error}") from error

    @classmethod
    def quick(cls, contents: Contents, episode: int, trust: Trust) -> Self:
        """Returns the drawing that is quickest to make: without shadows, if MuJoCo allows that."""
        lack = "The dataset holds no frames"
        if any("mujoco" in source["versions"] for source in contents.manifest.sources):
            with contextlib.suppress(RlrecError):
                with cls(contents, episode, FREE, trust, lack, is_fast=True) as first:
                    camera = screen_camera(first.setups[0].env)
                return cls(contents, episode, camera, trust, lack, is_fast=True)
        return cls(contents, episode, None, trust, lack)

    def changed(self, recorded: EnvSettings) -> EnvSettings:
        """Returns the recorded environment settings, changed to render one camera or view."""
        own_view: Keywords = {"pixels": True, "pixel_size": recorded.pixel_size}
        own_view |= {"cameras": (self._camera,), "pixels": False} if self._camera else {}
        own_view |= {"fast_frames": True, "pixel_size": SCREEN_SIZE} if self._is_fast else {}
        return replace(recorded, **NOT_RENDERED | own_view)

    def is_as_recorded(self, setup: int) -> bool:
        """Returns False, since the added frames make the observations differ from the stored."""
        return False

    @property
    def frame_rate(self) -> float | None:
        return traits.frame_rate(self.setups[0].env)

    def draw(self, show: Show) -> None:
        """Shows each observation and the final one, or raises if the episode goes otherwise."""
        forms, furthest = self.policy.forms, 0
        for _ in range(len(forms)):
            if (step := self._first_differing_step(show)) is None:
                return
            furthest = max(furthest, step - self.trimmed_start)
            forms.append(forms.pop(0))
        raise RlrecError(
            f"From step {furthest} on, the replay is not the stored episode, so it cannot be "
            "shown. `rlrec verify --replay` says more. --pixels stores the frames as it records."
        )

    def _first_differing_step(self, show: Show) -> int | None:
        frames, results = _CheckedFrames(self, show), Results(self.backwards())
        try:
            with RerunLoop(self, Encoder(self.chain.given_spaces, ignore), frames) as loop:
                loop.run(results)
        except _Differs as differs:
            return differs.step
        return results.failures[0].step if results.failures else None


class _Differs(Exception):
    """A step of the replay is not the stored one."""

    def __init__(self, step: int) -> None:
        self.step = step


class _CheckedFrames(Segmenter):
    """Takes a replay's steps in place of storage, and shows their frames as they come.

    Only the length and the approximate rewards are compared, since the frames are only for show.
    """

    def __init__(self, plan: Drawing, show: Show) -> None:
        self._plan, self._show, self.scratch = plan, show, tempfile.gettempdir()
        specs = specs_changing(plan.recorded_filters(0), REWARDS)
        self._filters = BlockFilter(FilterChain(specs, *plan.chain.given_spaces), ignore)
        self.discard(0)

    def discard(self, number: int) -> None:
        self._done, self._state = 0, self._filters.chain.start()

    def add(self, numbers: Sequence[int], steps: Block, episodes: Block) -> None:
        (path,) = paths_under(steps, f"{OBSERVATIONS}/pixels")
        frames, view = list(steps[path].values), self._plan.view
        first, self._done = self._done, self._done + len(frames)
        if not transformed(self._plan.recorded[0], REWARDS):
            with self._plan.reading:
                stored = view.read_steps(first, self._done, [REWARDS])[REWARDS].values
            rewards = self._filters.steps(steps, self._state)[REWARDS].values
            is_close = np.isclose(rewards, stored, 1e-3, 1e-6) | np.isnan(stored)
            if not (matches := is_close.reshape(len(frames), -1).all(axis=1)).all():
                raise _Differs(first + int(matches.argmin()))
        if episodes:
            if self._done < view.steps:
                raise _Differs(self._done - 1)
            frames.append(episodes[final_path(path)].values[0])
        for step, frame in enumerate(frames, first - self._plan.trimmed_start):
            if 0 <= step <= self._plan.stored.view.steps:
                self._show(step, as_rgb(frame))
