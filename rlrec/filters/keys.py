"""Filters that keep or drop keys of the observation or of the infos."""

from rlrec.base.errors import UsageError
from rlrec.base.tree import KeyPath, part_at, split_key
from rlrec.filters.batch_filter import BatchFilter, find_path
from rlrec.values.spaces import AgentDict, leaves_by_keys, members, with_members
from rlrec.values.types import Batch, Space


def _starts_with(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


class _KeyFilter(BatchFilter):
    def __init__(self, *keys: str) -> None:
        if not keys:
            raise UsageError("Name one key or more, after a colon.")
        self.keys = keys


class Keep(_KeyFilter):
    """Keeps only the named keys of the observation. `Drop` inverts it by `keeps_named`."""

    changes = frozenset({"observations"})
    keeps_named = True

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        named = [find_path(observation_space, key) for key in self.keys]
        # Every path that leads to a leaf that stays.
        self.kept = {
            path[:depth]
            for path, _ in leaves_by_keys(observation_space)
            if any(_starts_with(path, each) for each in named) == self.keeps_named
            for depth in range(len(path) + 1)
        }
        if not self.kept:
            raise UsageError("Nothing of the observation would be left.")
        return self._prune_space(observation_space, ()), action_space

    def observations(self, batch: Batch) -> Batch:
        return self._prune(batch, ())

    def _prune_space(self, space: Space, path: KeyPath) -> Space:
        if (inside := members(space)) is None:
            return space
        kept = {
            key: self._prune_space(member, (*path, key))
            for key, (_, member) in inside.items()
            if (*path, key) in self.kept
        }
        return with_members(space, kept)

    def _prune(self, batch: Batch, path: KeyPath) -> Batch:
        """Returns the part of a batch at `path`, without the members that are not kept."""
        if type(batch) not in (dict, tuple):
            return batch
        parts = batch.items() if type(batch) is dict else enumerate(batch)
        kept = {
            key: self._prune(member, (*path, key))
            for key, member in parts
            if (*path, key) in self.kept
        }
        return kept if type(batch) is dict else tuple(kept.values())


class Drop(Keep):
    """Removes the named keys from the observation."""

    keeps_named = False


class Pick(BatchFilter):
    """Makes one part of the observation the whole observation."""

    changes = frozenset({"observations"})

    def __init__(self, key: str) -> None:
        self.key = key

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.path = find_path(observation_space, self.key)
        return part_at(observation_space, self.path), action_space

    def observations(self, batch: Batch) -> Batch:
        return part_at(batch, self.path)


class _InfoFilter(_KeyFilter):
    """A filter that chooses which keys of the infos are stored."""

    changes = frozenset({"infos"})

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        self.named = list(map(split_key, self.keys))
        if isinstance(action_space, AgentDict):  # a key also names that key in each agent's info
            self.named += [(str(agent), *path) for agent in action_space for path in self.named]
        return observation_space, action_space


class KeepInfos(_InfoFilter):
    """Stores only the named keys of the infos."""

    def keeps_info(self, keys: KeyPath) -> bool:
        path = tuple(map(str, keys))
        # A parent stays too: where its value is not always a dict, it is one column.
        return any(_starts_with(path, named) or _starts_with(named, path) for named in self.named)


class DropInfos(_InfoFilter):
    """Stores all but the named keys of the infos."""

    def keeps_info(self, keys: KeyPath) -> bool:
        path = tuple(map(str, keys))
        return not any(_starts_with(path, named) for named in self.named)
