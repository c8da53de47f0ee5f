"""The ids of the form envpool/ID, which name EnvPool's tasks."""

from collections.abc import Callable
from typing import Any

from rlrec.base.errors import RlrecError, suggest
from rlrec.base.optional import require
from rlrec.base.threads import thread_count
from rlrec.options.recipe import ENVPOOL


def envpool_ids() -> list[str]:
    return [ENVPOOL + each for each in require("envpool", f"{ENVPOOL}ID").list_all_envs()]


def envpool_factory(name: str) -> Callable[..., Any]:
    """Finds the factory for an id of the form envpool/ID."""
    envpool = require("envpool", name)
    if name not in (ids := envpool_ids()):
        advice = suggest(name, ids) or " `rlrec envs envpool` lists them."
        raise RlrecError(f"EnvPool has no task {name.removeprefix(ENVPOOL)!r}.{advice}")

    def make(
        num_envs: int = 1, seed: int = 0, max_episode_steps: int | None = None, **arguments: Any
    ) -> Any:
        arguments.setdefault("num_threads", min(num_envs, thread_count()))
        if max_episode_steps is not None:
            arguments["max_episode_steps"] = max_episode_steps
        task = name.removeprefix(ENVPOOL)
        return envpool.make_gymnasium(task, num_envs=num_envs, seed=seed, **arguments)

    return make
