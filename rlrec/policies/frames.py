"""Showing a policy the frames of --pixels or --camera, as they are stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from rlrec.base.tree import split_key
from rlrec.filters.chain import EpisodeFilters, FilterChain
from rlrec.filters.keys import Pick
from rlrec.policies.policy import Choice, Policy, PolicyWrapper, Turn
from rlrec.values.robot_names import PIXELS
from rlrec.values.types import Value


def frames_in(chain: FilterChain, stored: Any, rendered: Any) -> Any:
    """Returns the frames in an observation or its space, given after and before the filters.

    If the filters leave none to store, it returns the rendered ones.
    """
    picks = (link.filter for link in chain.links if isinstance(link.filter, Pick))
    if (pick := next(picks, None)) and split_key(pick.key)[0] == PIXELS:
        return stored
    is_kept = isinstance(stored, Mapping | spaces.Dict) and PIXELS in stored.keys()  # noqa: SIM118
    return (stored if is_kept else rendered)[PIXELS]


class WithFrames(PolicyWrapper):
    """Sets each turn's `pixels` before a policy acts. A turn is a running episode."""

    def __init__(self, inner: Policy, chain: FilterChain) -> None:
        super().__init__(inner)
        self._chain = chain
        self._filters: dict[Turn, EpisodeFilters] = {}

    def start(self, turn: Turn) -> None:
        self._filters[turn] = self._chain.start()
        turn.pixels = self._frames(turn)
        self.inner.start(turn)

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        for turn in turns:
            if turn.step:  # a filter with memory must see each observation once
                turn.pixels = self._frames(turn)
        return self.inner.act(turns)

    def final_value(self, turn: Turn) -> float | None:
        turn.pixels = self._frames(turn)
        return self.inner.final_value(turn)

    def _frames(self, turn: Turn) -> Value:
        rendered = turn.recorded_observation()
        return frames_in(self._chain, self._filters[turn].observation(rendered), rendered)
