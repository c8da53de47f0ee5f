"""Several policies in one run, each playing whole episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from math import lcm

from rlrec.base.types import JsonObject
from rlrec.options.recipe import as_written
from rlrec.policies.policy import Choice, Policy, Turn


class MixturePolicy(Policy):
    """Has one of several policies play each episode.

    `choose` maps an episode's number to the index of its policy, which is kept as `turn.source`.
    """

    def __init__(self, policies: Sequence[Policy], choose: Callable[[int], int]) -> None:
        self.policies, self._choose = policies, choose
        self.inherit_needs(*policies)
        # A script's draws from the global generators repeat only if episodes run one at a time.
        self.batch_size = 1 if self.runs_user_code else max(p.batch_size for p in policies)

    def start(self, turn: Turn) -> None:
        turn.source = self._choose(turn.number)
        self.policies[turn.source].start(turn)

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        groups: dict[int, list[Turn]] = defaultdict(list)
        for turn in turns:
            groups[turn.source].append(turn)
        answers = {
            source: iter(self.policies[source].act(group)) for source, group in groups.items()
        }
        return [next(answers[turn.source]) for turn in turns]

    def final_value(self, turn: Turn) -> float | None:
        return self.policies[turn.source].final_value(turn)

    def describe(self) -> list[JsonObject]:
        return [entry for policy in self.policies for entry in policy.describe()]


class WeightedMixture(MixturePolicy):
    """A mixture whose policies play episodes in a fixed order, in proportion to their weights."""

    def __init__(self, policies: Sequence[Policy], weights: Sequence[Fraction]) -> None:
        self.shares = shares = whole_shares(weights)
        super().__init__(policies, lambda number: place_of(number, shares)[0])

    def describe(self) -> list[JsonObject]:
        total = sum(self.shares)
        entries = zip(super().describe(), self.shares)
        return [{**entry, "weight": share / total} for entry, share in entries]


def whole_shares(weights: Sequence[float | Fraction]) -> list[int]:
    """Returns integers in the proportions of the weights, read as they were written."""
    fractions = list(map(as_written, weights))
    scale = lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]


def place_of(number: int, shares: Sequence[int]) -> tuple[int, int]:
    """Returns which policy of a mixture plays episode `number`, and how many it played before.

    `shares` are the policies' weights. The episodes are divided between two halves of the list, and
    so on within each half. Of the first n episodes a half gets its share of n, rounded, so every
    prefix of a run is in proportion.
    """
    if len(shares) == 1:
        return 0, number
    middle = len(shares) // 2
    left, total = sum(shares[:middle]), sum(shares)
    before, after = ((2 * count * left + total) // (2 * total) for count in (number, number + 1))
    if after > before:
        return place_of(before, shares[:middle])
    source, place = place_of(number - before, shares[middle:])
    return middle + source, place


def number_of(source: int, place: int, shares: Sequence[int]) -> int:
    """Returns the number in the run of the episode that policy `source` plays after `place` others.

    This is the inverse of `place_of`. `shares` are the weights of the mixture's policies.
    """
    if len(shares) == 1:
        return place
    middle = len(shares) // 2
    left, total = sum(shares[:middle]), sum(shares)
    if source < middle:
        return (total * (2 * number_of(source, place, shares[:middle]) + 1) - 1) // (2 * left)
    in_half = number_of(source - middle, place, shares[middle:])
    return total * (2 * in_half + 1) // (2 * (total - left))
