"""The class that a user's own filter extends."""

import copy
from typing import Any, Self

from rlrec.values.types import Space


class Filter:
    """Override `observation`, `action`, `reward` or `keeps_info`; the rest passes through.

    Each episode works on fresh copies of the filter, one for its observations, one for its actions
    and one for its rewards. So state kept on `self` needs no resetting.
    """

    stateful = True
    """Set to False if each value is mapped on its own. The filter is then never copied."""

    restores_exactly = False
    """Whether `restore_action` undoes `action` bit for bit."""

    def observation_space(self, space: Space) -> Space | None:
        """The space of the stored observations. None has it worked out from an example."""
        return None

    def action_space(self, space: Space) -> Space | None:
        """The space of the stored actions. None has it worked out from an example."""
        return None

    def observation(self, observation: Any) -> Any:
        return observation

    def action(self, action: Any) -> Any:
        return action

    def reward(self, reward: Any) -> Any:
        return reward

    def restore_action(self, action: Any) -> Any:
        """A stored action as the environment takes it."""
        raise NotImplementedError

    def keeps_info(self, keys: tuple[Any, ...]) -> bool:
        """Whether to store `info[keys[0]][keys[1]]...`."""
        return True

    def start(self) -> Self:
        """The filter as an episode first meets it. Override this if a deep copy costs too much."""
        return copy.deepcopy(self) if self.stateful else self
