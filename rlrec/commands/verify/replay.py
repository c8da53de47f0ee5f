"""`verify --replay`, which compares stored episodes with what their environments give now."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, WarnOnce, describe_error, ignore
from rlrec.base.generators import globals_restored
from rlrec.base.types import Progress
from rlrec.base.wording import counted, listed
from rlrec.commands.results import FirstDifference, ReplayResult
from rlrec.datasets.contents import Contents
from rlrec.datasets.criteria import sample_of
from rlrec.datasets.fingerprints import edits, upgrades
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import transformed, why_not_rebuilt
from rlrec.envs.rebuild import Trust
from rlrec.filters.chain import FilterChain, runs_user_code
from rlrec.recording.reruns.comparison import Diverged, Mismatch
from rlrec.recording.reruns.loop import RerunLoop, Results
from rlrec.recording.reruns.plan import RerunPlan, environment_of
from rlrec.recording.schedule import Failure
from rlrec.recording.setup import RunSetup
from rlrec.recording.workers.mapping import in_processes
from rlrec.values.columns import (
    ACTIONS,
    INFOS,
    OBSERVATIONS,
    RESET_OPTIONS,
    REWARDS,
    SEEDS,
    SOURCES,
)
from rlrec.values.schema import presence
from rlrec.values.space_difference import pair_difference
from rlrec.writing.encoder import Encoder

_SPACES_DIFFER = "The spaces differ: {} is {} in the dataset, but {} in the environment."


class Played(NamedTuple):
    """The result of replaying a batch of episodes. It names each by its index in the dataset."""

    episodes: int
    mismatches: dict[int, Mismatch]
    infos: dict[str, tuple[int, Mismatch]]
    """For each info column that differs, the first such episode and its difference."""


@dataclass
class _Player:
    """A callable that replays episodes of one environment, here or in a worker."""

    contents: Contents
    trust: Trust
    tolerance: float

    def plan(self, episodes: np.ndarray) -> RerunPlan:
        """Returns a plan that rebuilds the environment of these episodes, to run them again."""
        return RerunPlan(self.contents.select(episodes), self.trust, WarnOnce())

    def __call__(self, episodes: np.ndarray, report: Callable[[int], None]) -> Iterator[Played]:
        with self.plan(episodes) as plan:
            plan.report_steps = report
            yield from self.play(plan, episodes)

    def play(self, plan: RerunPlan, episodes: np.ndarray) -> Generator[Played, None, None]:
        """Replays episodes from the last to the first, and yields the result of each batch."""
        encoder = Encoder(plan.chain.given_spaces, ignore)
        with RerunLoop(plan, encoder, tolerance=self.tolerance) as loop:
            for assignment in plan.backwards():
                loop.run(results := Results([assignment]))
                failures, infos = results.failures.items(), loop.comparisons[0].infos.items()
                yield Played(
                    len(assignment.numbers),
                    {episodes.item(index): _mismatch_of(failure) for index, failure in failures},
                    {path: (episodes.item(index), each) for path, (index, each) in infos},
                )


def _mismatch_of(failure: Failure) -> Mismatch:
    """Describes a failed episode as the step and column that differ, or the error raised."""
    if isinstance(cause := failure.cause, Diverged):
        return Mismatch(failure.step, cause.column, str(cause))
    return Mismatch(
        failure.step, None, f"the replay raised {describe_error(cause or RlrecError())}"
    )


class Replay:
    """A replay of a dataset. After `run`, its `problems` and `warnings` say what it found."""

    def __init__(
        self,
        contents: Contents,
        trust: Trust,
        tolerance: float,
        processes: int,
        progress: Progress,
    ) -> None:
        self._tolerance, self._processes = tolerance, processes
        self._contents, self._trust, self._progress = contents, trust, progress
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self._replayed = self._differing = self._total = 0
        self._first: tuple[int, Mismatch, str] | None = None
        """The earliest episode that differs, its difference, and a sentence on what has changed."""
        self._infos: dict[str, tuple[int, Mismatch]] = {}
        self._skipped: Counter[str] = Counter()

    def run(self, sample: float | None, seed: int) -> ReplayResult:
        """Replays every episode that can be replayed, or a `sample` of them, and returns counts."""
        episodes = self._replayable()
        if sample is not None:
            episodes = sample_of(episodes, sample, seed)
        self._total = len(episodes)
        with globals_restored():
            for source, own in self._by_environment(episodes):
                try:
                    self._replay_environment(source, own)
                except DamagedError:
                    raise
                except RlrecError as error:
                    self.problems.append(f"Episode {own[0]} cannot be replayed. {error}")
                    break  # the other environments would most likely fail in the same way
        self._write_findings(is_sample=sample is not None)
        first = None
        if self._first:
            episode, mismatch, _ = self._first
            first = FirstDifference(episode=episode, step=mismatch.step, column=mismatch.column)
        return {
            "episodes": self._replayed,
            "skipped": self._skipped.total(),
            "differing": self._differing,
            "first_difference": first,
        }

    def _replayable(self) -> np.ndarray:
        """Returns the indices of the replayable episodes, and counts the others by reason."""
        view = self._contents.view
        reasons = [why_not_rebuilt(source) for source in self._contents.manifest.sources]
        sources = view.column(SOURCES).values
        for reason, count in zip(reasons, np.bincount(sources).tolist()):
            if reason and count:
                self._skipped[reason] += count
        rebuilt = np.array([reason is None for reason in reasons])[sources]
        seeded = presence(view.column(SEEDS))
        if unseeded := int(np.count_nonzero(rebuilt & ~seeded)):
            self._skipped["no seed is stored"] = unseeded
        replayable = rebuilt & seeded
        if RESET_OPTIONS in view.schema:
            has_object = np.array(
                ['"%object"' in text for text in view.column(RESET_OPTIONS).values]
            )
            if count := int(np.count_nonzero(replayable & has_object)):
                self._skipped["the reset options could not be stored"] = count
            replayable &= ~has_object
        return np.flatnonzero(replayable)

    def _by_environment(self, episodes: np.ndarray) -> Iterator[tuple[Source, np.ndarray]]:
        """Yields `(manifest's source entry, episodes)` for each different environment.

        The policies of a mixture shared one environment, so their episodes are replayed together.
        """
        sources = self._contents.manifest.sources
        alike: dict[str, list[int]] = defaultdict(list)
        for number, source in enumerate(sources):
            alike[environment_of(source)].append(number)
        source_of = self._contents.view.column(SOURCES).values[episodes]
        for numbers in alike.values():
            if len(own := episodes[np.isin(source_of, numbers)]):
                yield sources[numbers[0]], own

    def _replay_environment(self, source: Source, episodes: np.ndarray) -> None:
        """Replays episodes that ran in the environment of `source`, after comparing its spaces."""
        contents, player = self._contents, _Player(self._contents, self._trust, self._tolerance)
        with player.plan(episodes) as plan:
            (setup,), chain = plan.setups, plan.recorded_chain(0)
            plan.report_steps = lambda steps: self._report(f" ({steps:,} steps)")
            stored = contents.observation_space, contents.action_space
            made = chain.observation_space, chain.action_space
            if transformed(source, OBSERVATIONS):
                made = stored[0], made[1]
            if changed := transformed(source, OBSERVATIONS, REWARDS, INFOS):
                self._warn(f"A transform changed {listed(changed)}, so the replay cannot check it.")
            if found := pair_difference(stored, made, bounds=False):
                raise RlrecError(_SPACES_DIFFER.format(*found) + _changes_since(source, setup))
            if found := pair_difference(stored, made, bounds=True):
                self._warn(f"{_SPACES_DIFFER.format(*found)} Only bounds do, so it is replayed.")
            self._check_actions_restorable(chain)
            count = min(self._processes, len(episodes))
            if count > 1:
                shares = np.array_split(episodes, count)
                results = in_processes(player, shares, count, False, plan.report_steps)
            else:
                results = player.play(plan, episodes)
            with contextlib.closing(results):
                for played in results:
                    self._add_result(played)
            if self._first and self._first[0] in episodes:
                self._first = *self._first[:2], _changes_since(source, setup)

    def _check_actions_restorable(self, chain: FilterChain) -> None:
        """Raises if a filter changed the actions irreversibly, unless there is a tolerance."""
        if chain.actions_restore_exactly or self._tolerance:
            return
        specs = [link.spec for link in chain.changing(ACTIONS)]
        way_out = (
            "Give the filter a restore_action that is exact."
            if runs_user_code(specs)
            else "To replay the nearest ones, add --tolerance 1e-4."
        )
        raise RlrecError(
            f"The filter {listed(specs)} cannot give back the exact actions. {way_out}"
        )

    def _add_result(self, played: Played) -> None:
        """Adds a batch's differences to the totals, keeping the earliest episode of each kind."""
        self._differing += len(played.mismatches)
        for episode, mismatch in played.mismatches.items():
            if self._first is None or episode < self._first[0]:
                self._first = episode, mismatch, ""
        for path, found in played.infos.items():
            self._infos[path] = min(self._infos.get(path, found), found)
        self._replayed += played.episodes
        self._report()

    def _report(self, detail: str = "") -> None:
        self._progress(f"episodes replayed{detail}", self._replayed, self._total)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _write_findings(self, is_sample: bool) -> None:
        """Turns the differences and the skipped episodes into `problems` and `warnings`."""
        if self._first:
            episode, mismatch, changes = self._first
            self.problems.append(
                f"The replay differs in {self._differing:,} of {counted(self._replayed, 'episode')}"
                f", first at episode {episode}, step {mismatch.step}: {mismatch.text}. Either the "
                "data was changed; or a seeded reset does not determine this environment, as when "
                "state leaks from one episode to the next; or the policy or a wrapper changed the "
                f"environment other than by its actions, as with env.set_goal(...).{changes}"
            )
        if self._infos:
            episode, mismatch = min(self._infos.values())
            self.warnings.append(
                f"The replay gives other infos in {listed(self._infos)}, first at episode "
                f"{episode}, step {mismatch.step}: {mismatch.text}."
            )
        for reason, count in self._skipped.items():
            finding = f"{counted(count, 'episode')} cannot be replayed: {reason}."
            if not self._total:
                self.problems.append(finding)
            elif is_sample:
                self.warnings.append(finding)
            else:
                self.problems.append(f"{finding} To replay only the others, add --sample 1.0.")


def _changes_since(source: Source, setup: RunSetup) -> str:
    """Returns a sentence on the packages and files that changed since the recording, or ""."""
    now = setup.sources()
    changes = upgrades([source], now) + edits([source], now)
    return f" Since the recording, {listed(changes)}." if changes else ""
