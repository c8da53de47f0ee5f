"""The goals of goal-conditioned RL: the current observation, a later one, or any one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlrec.base.checks import one_of, real_number
from rlrec.base.errors import UsageError
from rlrec.datasets.sampling.draws import Drawn

KINDS = ("current", "future", "random")
FUTURES = ("uniform", "geometric")


@dataclass(frozen=True)
class Goals:
    """How often each kind of goal is drawn, and how far ahead a future one lies."""

    shares: Mapping[str, float]
    future: str
    discount: float

    def __post_init__(self) -> None:
        one_of(self.future, "future", FUTURES)
        if not isinstance(self.shares, Mapping):
            raise UsageError(
                'goals takes shares, as in {"current": 0.2, "future": 0.5, "random": 0.3}, not '
                f"{self.shares!r:.60}."
            )
        for kind, share in self.shares.items():
            real_number(share, f"goals[{one_of(kind, 'A key of goals', KINDS)!r}]", 0, 1)
        if not math.isclose(total := sum(self.shares.values()), 1, abs_tol=1e-6):
            raise UsageError(f"The shares of goals add up to {total:g}. Make them add up to 1.")

    def draw(self, drawn: Drawn, last_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the episode and the step of each sample's goal.

        `last_steps` has for each episode the step of its last observation.
        """
        for_group, for_sample, for_kind, for_distance = drawn.uniforms(4)
        borders = np.cumsum([self.shares.get(kind, 0) for kind in KINDS])
        kinds = borders.searchsorted(for_kind * borders[-1], "right")
        later = last_steps.take(drawn.episodes) - drawn.steps
        if self.future == "uniform":
            skipped = for_distance * later
        elif self.discount < 1:
            with np.errstate(divide="ignore"):
                skipped = np.log1p(-for_distance) / np.log(self.discount)
        else:
            skipped = later
        ahead = np.minimum(1 + skipped, later).astype(np.int64) * (kinds == KINDS.index("future"))
        episodes, steps = drawn.draws.locate(drawn.draws.at_random(for_group, for_sample))
        is_random = kinds == KINDS.index("random")
        return (
            np.where(is_random, episodes, drawn.episodes),
            np.where(is_random, steps, drawn.steps + ahead),
        )
