"""The base class of rlrec's own wrappers, and the wrappers around an environment."""

from typing import Any

import gymnasium

from rlrec.values.types import Env, Wrapper


class RebuildableWrapper(Wrapper, gymnasium.utils.RecordConstructorArgs):
    """A wrapper that keeps its `arguments`, so that `gymnasium.make(env.spec)` can rebuild it."""

    def __init__(self, env: Env, **arguments: Any) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, **arguments)
        gymnasium.Wrapper.__init__(self, env)


def layers(env: Any) -> list[Any]:
    """Returns the wrappers of a single or vector environment, outermost first, and then itself."""
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return [env, *layers(env.env)] if is_wrapper else [env]
