"""What every kind of checkpoint is loaded as."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.tree import map_leaves
from rlrec.policies.checkpoints.inputs import Inputs
from rlrec.policies.checkpoints.statistics import ValueUnit
from rlrec.policies.devices import CPU
from rlrec.policies.distributions import Distribution

Memory = dict[str, Any]
"""What a checkpoint keeps from one step of an episode to the next."""
GPU_ROWS = 64
"""A GPU gets this many rows however few there are, so that no result depends on their number."""


def filled_up(inputs: Any, rows: int) -> Any:
    """A batch with its last row repeated until there are `rows`."""
    return map_leaves(lambda leaf: leaf.take(np.arange(rows), 0, mode="clip"), inputs)


class NeedsTrust(RlrecError):
    """Only running code from the file would load it. The message says what asks for that."""


@dataclass(frozen=True)
class Request:
    """A checkpoint as the user named it."""

    spec: str
    vecnormalize: str = "auto"
    """A file of statistics, `auto` to look for one, or `none`."""
    trusted: bool = False
    squashed: bool | None = None
    """Whether an exported model's actions go from -1 to 1, or None if the user has not said."""
    device: str | None = None
    """As --device gives it."""


class Network(ABC):
    can_sample = False
    has_values = False
    recurrent = False
    needs_mask = False
    batch_size = 1
    """How many episodes to run at once by default."""
    most_rows: int | None = 1
    """That `evaluate` takes. A runtime's last bits change with the size of a batch."""
    device = CPU

    @abstractmethod
    def evaluate(
        self, inputs: Any, memories: Sequence[Memory]
    ) -> tuple[Distribution, np.ndarray | None]:
        """The distribution over actions, and the values, for a batch of prepared observations."""


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    inputs: Inputs
    description: dict[str, Any] = field(default_factory=dict)
    """Its entry in the manifest."""
    unit: ValueUnit = field(default_factory=ValueUnit)
