"""The guards: what may be done to an environment, and what may come out of it."""

from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.generators import seed_globals
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import ACTIONS, Block
from rlrec.values.infos import Notify
from rlrec.values.numbers import BadValue, show
from rlrec.values.snapshot import snapshot


class GuardedEnv:
    """An environment that steps only inside an episode, and closes once."""

    step: Callable[[Any], Any]
    """Swapped, not checked, so that the guard costs nothing on each step."""

    def __init__(self, env: gymnasium.Env, options: dict[str, Any], seeds_globals: bool) -> None:
        self.env, self._options, self.seeds_globals = env, options, seeds_globals
        self._closed = False
        self.end_episode()

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        if self._closed:
            self._refuse(None)
        if self.seeds_globals and seed is not None:
            seed_globals(seed)
        if self._options:
            result = self.env.reset(seed=seed, options=snapshot(self._options))
        else:
            result = self.env.reset(seed=seed)
        if type(result) is not tuple or len(result) != 2:
            raise RlrecError(f"reset returned {show(result)}, not (observation, info)")
        self.step = self.env.step
        return result

    def end_episode(self) -> None:
        self.step = self._refuse

    def _refuse(self, action: Any) -> NoReturn:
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
    """A failure to close must not cost a finished run, nor hide the error that ended one."""
    try:
        env.close()
    except Exception as error:
        warn(f"Closing the environment raised {describe_error(error)}")


class Notices:
    """Passes on the first warning of each topic."""

    def __init__(self, deliver: Notify = lambda topic, message: warn(message)) -> None:
        self._deliver = deliver
        self._seen: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._seen:
            self._seen.add(topic)
            self._deliver(topic, message)


class BoundsGuard:
    """Warns of values that are out of bounds or NaN, or refuses them if it is strict."""

    def __init__(self, finder: AnomalyFinder, strict: bool, notify: Notify) -> None:
        self._finder, self._strict, self._notify = finder, strict, notify

    def check(self, block: Block, where: Callable[[str, int], str]) -> None:
        for anomaly in self._finder.find(block):
            row, path = int(anomaly.rows[0]), anomaly.path
            value = block[path].values[row : row + 1].tolist()[0]
            problem = f"{anomaly.problem}: {show(value)}"
            if self._strict:
                raise BadValue(row, path, f"{problem}, which --strict refuses")
            self._notify(
                f"{anomaly.kind} {path.replace('episodes/final_', '')}",
                f"{where(path, row)}: {path} {problem}. Such values are recorded as they are, and "
                "`rlrec inspect` counts them. --strict makes them an error.",
            )


class Refusal(RlrecError):
    """A value that cannot be stored."""


def refusal(where: str, bad: BadValue) -> Refusal:
    culprit = "policy" if bad.path.startswith(ACTIONS) else "environment"
    return Refusal(f"{where}: {bad}. Mend the {culprit}, or the space that it declares.")


def place_in_run(number: int, seed: int | None, step: int) -> str:
    return f"Episode {number}{'' if seed is None else f' (seed {seed})'}, step {step}"
