"""The episode numbers of a run, as series that are each settled in order.

A run has one series, unless its sources have counts of their own. Then they take turns over the
numbers, and each has its series.
"""

from typing import NamedTuple

from rlrec.datasets.manifest import Run, SkippedEpisode
from rlrec.options.run import MAX_EPISODES

_ATTEMPTS_FOR_EACH, _LEAST_ATTEMPTS = 100, 1000


class Series(NamedTuple):
    """A range of episode numbers that a run works through in order."""

    numbers: range
    """The episode numbers that the series may attempt."""
    wanted: int | None = None
    """How many episodes a search must keep, or None if the run keeps every episode."""

    @property
    def default_attempts(self) -> int:
        """How many episodes a run with conditions may try, without --max-attempts."""
        return max(_LEAST_ATTEMPTS, _ATTEMPTS_FOR_EACH * (self.wanted or 0))


class Settled(NamedTuple):
    """The first episode numbers of a run whose outcomes are final, with their totals."""

    numbers: range
    episodes: int
    steps: int
    failures: list[SkippedEpisode]


def series_of(run: Run) -> list[Series]:
    """Returns a run's episode numbers: as one range, or one for each source with its own count.

    Sources with their own counts take turns over the numbers. A run with conditions ("searches")
    gets all the numbers that it may try, with the count of episodes to keep.
    """
    first, shard = run["first"], run.get("shard")
    counts = run.get("quotas", [run["episodes"]])
    stop = MAX_EPISODES
    if shard and run.get("searches"):
        stop = first_of_search(shard["index"] + 1, shard["count"])
    series = []
    for source, count in enumerate(counts):
        numbers = range(first + (source - first) % len(counts), stop, len(counts))
        series.append(Series(numbers, count) if run.get("searches") else Series(numbers[:count]))
    return series


def first_of_search(shard: int, shards: int) -> int:
    """Returns a shard's first episode number in a run with conditions. Each has its own range."""
    return MAX_EPISODES * shard // shards


def finished_run(run: Run, settled: list[Settled]) -> Run:
    """Returns `run` with its failures and, if it had conditions, its attempts and success rate."""
    failures = [failure for each in settled for failure in each.failures]
    run = run | {"failures": sorted(failures, key=lambda failure: failure["episode"])}
    if run.get("searches"):
        run["searched"] = [len(each.numbers) for each in settled]
        run["attempts"] = sum(run["searched"])
        run["success_rate"] = sum(each.episodes for each in settled) / max(1, run["attempts"])
    return run


def is_past_default_bound(run: Run) -> bool:
    """Returns whether a run with conditions tried more episodes than the default limit allows."""
    searched = zip(run.get("searched", ()), series_of(run))
    return any(attempts > series.default_attempts for attempts, series in searched)
