"""What a chain is made of: the built-in filters, and an adapter around each of the user's."""

from typing import Any, Self

import numpy as np

from rlrec.values.types import Space


class BatchFilter:
    """One link of a chain. It maps many rows at once, with time as the first axis."""

    changes: frozenset[str] = frozenset()
    stateful = False
    restores_exactly = True
    log_prob_shift = 0.0

    def bind(self, observation_space: Space, action_space: Space) -> tuple[Space, Space]:
        """Called once with the spaces that come in. Returns those that go out."""
        return observation_space, action_space

    def start(self) -> Self:
        """The filter with the state of a new episode."""
        return self

    def observations(self, batch: Any) -> Any:
        return batch

    def actions(self, batch: Any) -> Any:
        return batch

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        return rewards

    def restore_actions(self, batch: Any) -> Any:
        return batch

    def keeps_info(self, keys: tuple[Any, ...]) -> bool:
        return True
