"""Asking a user's function about a draft: an episode whose frames are not rendered yet."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from rlrec.base.errors import USERS_ERRORS
from rlrec.datasets.episode import Episode

_WITH_FRAMES = ("observations", "next_observations", "final_observation")


class _NeedsFrames(BaseException):
    """Not an `Exception`, which the function might catch."""


def may_qualify(function: Callable[[Any], Any]) -> Callable[[Episode], Any]:
    """A function that could have seen the frames is asked again once they are there."""

    def ask(episode: Episode) -> Any:
        try:
            return function(_Draft(episode))
        except (*USERS_ERRORS, _NeedsFrames):
            return True

    return ask


class _Draft:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._episode, name)
        return _StateOnly(value) if name in _WITH_FRAMES else value

    def __len__(self) -> int:
        return len(self._episode)

    def __getitem__(self, steps: Any) -> NoReturn:
        raise _NeedsFrames


class _StateOnly(Mapping[str, Any]):
    def __init__(self, observations: Any) -> None:
        self._observations = observations

    def __getitem__(self, key: str) -> Any:
        if key != "state":
            raise _NeedsFrames
        return self._observations[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._observations)

    def __len__(self) -> int:
        return len(self._observations)
