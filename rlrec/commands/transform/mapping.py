"""Calling the user's function on episodes, in this process or in a worker."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlrec.base.errors import USERS_ERRORS, RlrecError, WarnOnce, describe_error
from rlrec.base.generators import seed_globals
from rlrec.base.loading import load_function, name_of
from rlrec.commands.transform.changes import ChangeReader, Changes
from rlrec.datasets.contents import Contents
from rlrec.datasets.episode import Episode, episodes_between
from rlrec.datasets.view import BLOCK_BYTES
from rlrec.values.schema import join_blocks


class Changed(NamedTuple):
    """Some episodes that are kept, and whose changes are to the same columns."""

    episodes: list[int]
    changes: Changes


class EpisodeMapper:
    """It loads the function when it is first called, so that a parent of workers never does."""

    def __init__(self, contents: Contents, function: Any) -> None:
        self._contents, self._given = contents, function

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        seed_globals(0)
        return load_function(self._given)

    @functools.cached_property
    def _reader(self) -> ChangeReader:
        return ChangeReader(self._contents, WarnOnce())

    def __call__(self, episodes: range) -> Iterator[Changed]:
        waiting: dict[int, Changes] = {}
        last_form, size = None, 0
        for episode in episodes_between(self._contents, episodes.start, episodes.stop):
            if (changes := self._changes_of(episode)) is None:
                continue
            columns = changes.steps | changes.episodes
            form = changes.replaced, [(p, c.values.shape[1:]) for p, c in columns.items()]
            if waiting and (form != last_form or size > BLOCK_BYTES):
                yield _joined(waiting)
                waiting, size = {}, 0
            waiting[episode.index], last_form = changes, form
            size += sum(each.values.nbytes for each in columns.values())
        if waiting:
            yield _joined(waiting)

    def _changes_of(self, episode: Episode) -> Changes | None:
        function, where = self._function, f"Episode {episode.index}: {name_of(self._given)}"
        seed_globals(episode.index)
        try:
            result = function(episode)
        except USERS_ERRORS as error:
            raise RlrecError(
                f"{where} raised {describe_error(error)}. --debug shows where."
            ) from error
        try:
            return None if result is None else self._reader.read(result, episode)
        except RlrecError as error:
            raise RlrecError(f"{where} {error}.") from None


def _joined(waiting: dict[int, Changes]) -> Changed:
    replaced, *blocks = zip(*waiting.values())
    steps, episodes = (join_blocks(each) if each[0] else {} for each in blocks)
    return Changed(list(waiting), Changes(replaced[0], steps, episodes))
