"""The guard around an environment, which enforces the order of reset, step and close."""

from collections.abc import Callable
from typing import Any, NoReturn

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.generators import seed_globals
from rlrec.envs.pixels import AddFrames
from rlrec.values.numbers import show
from rlrec.values.snapshot import snapshot
from rlrec.values.types import Env, ResetOptions, ResetResult, StepResult, Value


class GuardedEnv:
    """An environment that steps only inside an episode, and closes once."""

    step: Callable[[Value], StepResult]
    """The environment's own `step` within an episode, and else one that raises."""

    def __init__(
        self,
        env: Env,
        options: ResetOptions,
        seeds_globals: bool,
        build_seeded: Callable[[int], Env] | None = None,
    ) -> None:
        """With `build_seeded`, each episode gets a new environment, built with its seed."""
        self.env, self._options, self._seeds_globals = env, options, seeds_globals
        self._build_seeded = build_seeded
        self._closed = False
        self.end_episode()

    def reset(
        self, seed: int, options: ResetOptions | None = None, is_draft: bool = False
    ) -> ResetResult:
        """Starts an episode. `options` replace the default ones. `is_draft` skips rendering."""
        if self._closed:
            self._refuse(None)
        if self._build_seeded:
            self.close()
            self.env, self._closed = self._build_seeded(seed), False
        if isinstance(self.env, AddFrames):
            self.env.is_blank = is_draft
        if self._seeds_globals:
            seed_globals(seed)
        if options := options or self._options:
            result = self.env.reset(seed=seed, options=snapshot(options))
        else:
            result = self.env.reset(seed=seed)
        if type(result) is not tuple or len(result) != 2:
            raise RlrecError(f"reset returned {show(result)}, not (observation, info)")
        self.step = self.env.step
        return result

    def end_episode(self) -> None:
        """Makes `step` raise until the next reset."""
        self.step = self._refuse

    def _refuse(self, action: Value) -> NoReturn:
        raise RlrecError(
            "The environment is closed."
            if self._closed
            else "No episode is under way: reset first."
        )

    def close(self) -> None:
        self.end_episode()
        if not self._closed:
            self._closed = True
            close_quietly(self.env)


def close_quietly(env: Any) -> None:
    """Closes an environment, and only warns if that fails, so as not to lose a finished run."""
    try:
        env.close()
    except Exception as error:
        warn(f"Closing the environment raised {describe_error(error)}")
