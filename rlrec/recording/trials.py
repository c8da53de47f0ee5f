"""Running episodes without recording them, to compare their traces with those of others."""

import functools
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from rlrec.base.errors import RlrecError, ignore
from rlrec.datasets.fingerprints import Traces, divergences, trace_of
from rlrec.datasets.journal.segment import Segment
from rlrec.datasets.journal.segment_table import view_of
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.old_versions import is_before_0_3
from rlrec.datasets.view import View
from rlrec.options.run import MAX_EPISODES
from rlrec.recording.driver import loop_for
from rlrec.recording.plan import RunPlan
from rlrec.recording.schedule import NO_LIMIT, Assignment, Failure, FixedQueue
from rlrec.values.columns import NUMBERS, OBSERVATIONS, SOURCES
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter

TRIAL_EPISODES, TRIAL_STEPS = 8, 16
_MOST_TRIAL_SOURCES = 32
_TRIAL_SECONDS = 1.0
# For each pass of a check: how many episodes of each source to run, and for how many steps.
_ROUNDS = ((1, 16), (4, 64), (8, 512), (16, 4096))
_ROUNDS_AFTER_AN_EDIT = (*_ROUNDS, *((4**power, NO_LIMIT) for power in range(2, 10)))
CHECK_SECONDS, SECONDS_AFTER_AN_EDIT = 2.0, 30.0
_CANDIDATES = 1024
_DRAWN_STEPS = 2
"""The steps in which frames are compared, in one episode of each source. Rendering is slow."""


class Trial:
    """Runs some episodes without storing them, and keeps their failures and their traces.

    A trace is a short numeric summary of an episode's steps, by which two runs of it are compared.
    """

    def __init__(self, plan: RunPlan, limits: Mapping[int, int], draws: bool = False) -> None:
        """`limits` has the steps to run by episode number. With `draws`, frames are rendered."""
        self.traces: Traces = {}
        self.sources: dict[str, int] = {}
        self._limits, self.ignored = limits, [] if draws else _optional_frames(plan)
        queue = FixedQueue(_assignments(plan, limits, is_draft=bool(self.ignored)))
        encoder = Encoder(plan.chain.given_spaces, ignore)
        segmenter = Segmenter(plan.chain, ignore, tempfile.gettempdir(), self._trace)
        try:
            with loop_for(plan, encoder, segmenter) as loop:
                loop.run(queue)
        except RlrecError as error:  # of a whole batch
            for number in limits.keys() - set(map(int, self.traces)):
                queue.failed(Failure(number, plan.seed_of(number), 0, str(error).rstrip(".")))
        self.failures = {str(number): each for number, each in queue.failures.items()}

    def _trace(self, segment: Segment) -> None:
        """Keeps the trace and the source of each episode in a segment of recorded episodes."""
        with segment.payload:
            view = view_of(segment)
            sources = view.column(SOURCES).values.tolist()
            for index, number in enumerate(segment.header["numbers"]):
                steps = self._limits.get(number, 0)
                if steps:
                    self.traces[str(number)] = trace_of(view, index, steps, self.ignored)
                    self.sources[str(number)] = sources[index]

    def disagreements(self, other: "Trial") -> set[str]:
        """Returns the numbers of the episodes that went another way in the other trial."""
        diverged = {each.number for each in divergences(self.traces, other.traces)}
        failed_in_only_one = (self.failures.keys() & other.traces) | (
            other.failures.keys() & self.traces
        )
        return diverged | failed_in_only_one


def _assignments(plan: RunPlan, limits: Mapping[int, int], is_draft: bool) -> Iterator[Assignment]:
    """Groups the episodes in `limits` that must run together, and yields a request for each group.

    A group runs for the largest step limit among its episodes.
    """
    by_unit = defaultdict(list)
    for number in limits:
        by_unit[plan.units.unit_of(number).numbers.item(0) if plan.units else number].append(number)
    for numbers in by_unit.values():
        yield Assignment(0, max(map(limits.__getitem__, numbers)), is_draft).only(numbers)


def _trial_numbers(plan: RunPlan, count: int) -> list[int]:
    """Returns the highest episode numbers that need no other episode to be run before them."""
    downwards = itertools.count(MAX_EPISODES - 1, -1)
    free = filter(plan.units.is_in_first_round, downwards) if plan.units else downwards
    return sorted(itertools.islice(free, count))


def _quick_to_run(plan: RunPlan, view: View, episodes: np.ndarray) -> np.ndarray:
    """Picks, of these stored episodes, some that can rerun without other episodes running first.

    If there are none, it returns the first episode.
    """
    if plan.units is None:
        return episodes
    some = np.union1d(episodes[:_CANDIDATES], spread(episodes, _CANDIDATES))
    numbers = view.select(some).column(NUMBERS).values.tolist()
    quick = some[list(map(plan.units.is_in_first_round, numbers))]
    return quick if len(quick) else episodes[:1]


def _optional_frames(plan: RunPlan) -> list[str]:
    """Returns the image columns that a check need not render: none if a filter may move them."""
    if not plan.can_skip_frames or "observations" in plan.chain.changes:
        return []
    return [f"{OBSERVATIONS}/pixels", f"{OBSERVATIONS}/depth"]


def take_traces(plan: RunPlan) -> Traces:
    """Runs the first steps of some spare episodes, and returns a numeric summary (trace) of each.

    Their numbers are so high that no run records them. Each is run twice, and a source whose two
    runs differ is left out, since its traces can prove nothing.
    """
    if not plan.can_be_tried or plan.carried_statistics:
        return {}
    count = min(len(plan.policy.describe()), _MOST_TRIAL_SOURCES)
    numbers = _trial_numbers(plan, count + max(TRIAL_EPISODES, 2 * count))
    for_frames, numbers = numbers[:count], numbers[count:]
    started = time.monotonic()
    trials = [Trial(plan, dict.fromkeys(numbers[:count], TRIAL_STEPS))]
    if (time.monotonic() - started) * len(numbers) / count < _TRIAL_SECONDS:
        trials.append(Trial(plan, dict.fromkeys(numbers, TRIAL_STEPS)))
    last = trials[-1]
    again = Trial(plan, dict.fromkeys(sorted(map(int, last.traces), reverse=True), TRIAL_STEPS))
    erratic_sources = {
        last.sources.get(number) for each in trials for number in each.disagreements(again)
    }
    traces = {
        n: trace for n, trace in last.traces.items() if last.sources[n] not in erratic_sources
    }
    if _optional_frames(plan):
        limits = dict.fromkeys(for_frames, _DRAWN_STEPS)
        rendered, again = (Trial(plan, limits, draws=True) for _ in range(2))
        erratic_sources |= {
            rendered.sources.get(number) for number in rendered.disagreements(again)
        }
        traces |= {
            n: trace
            for n, trace in rendered.traces.items()
            if rendered.sources[n] not in erratic_sources
        }
    return dict(sorted(traces.items()))


def change_since(
    plan: RunPlan, view: View, of: Mapping[int, Source], is_edited: bool
) -> str | None:
    """Reruns some stored episodes, and describes the first that now differs, or returns None.

    Only the episodes of the sources in `of` count. After an edit to the user's code, more episodes
    are run, and no difference is put down to rounding or to chance.
    """
    if not plan.can_be_tried or not len(view):
        return None
    sources, first_source = view.column(SOURCES).values, min(of)
    later = (each for each in np.unique(sources) if each >= first_source)
    episodes_by_source = [
        _quick_to_run(plan, view, np.flatnonzero(sources == each)) for each in later
    ]
    rounds = _ROUNDS_AFTER_AN_EDIT if is_edited else _ROUNDS
    rerun = functools.partial(
        _change_in_rounds, plan, view, episodes_by_source, is_edited=is_edited
    )
    change = rerun(rounds, draws=is_edited, is_exact=is_edited)
    if change or is_edited or not _optional_frames(plan):
        return change
    # Before 0.3, cameras drew some details otherwise, by as little as a renderer's rounding.
    is_exact = any(is_before_0_3(each) and recipe_of_source(each).cameras for each in of.values())
    return rerun([(1, _DRAWN_STEPS)], draws=True, is_exact=is_exact)


def _change_in_rounds(
    plan: RunPlan,
    view: View,
    episodes_by_source: list[np.ndarray],
    rounds: Iterable[tuple[int, int]],
    *,
    is_edited: bool,
    draws: bool,
    is_exact: bool,
) -> str | None:
    """Reruns ever more stored episodes until time is up. Describes a change, or returns None.

    Each of `rounds` says how many episodes of each source to run, and for how many steps. Unless
    code `is_edited`, a difference counts only if the episode comes out the same in further reruns.
    """
    numbers = view.column(NUMBERS).values
    deadline = time.monotonic() + (SECONDS_AFTER_AN_EDIT if is_edited else CHECK_SECONDS)
    trials: list[Trial] = []
    last_limits: dict[int, int] = {}
    seconds_per_step = 0.0

    def limits_of(episodes: Iterable[int], steps: int) -> dict[int, int]:
        return {int(numbers[each]): min(steps, int(view.lengths[each])) for each in episodes}

    for count, steps in rounds:
        chosen = [spread(of_source, count) for of_source in episodes_by_source]
        limits = limits_of(itertools.chain(*chosen), steps)
        started, total = time.monotonic(), sum(limits.values())
        if not limits or (trials and started + seconds_per_step * total > deadline):
            break
        if limits == last_limits:
            continue
        trials.append(trial := Trial(plan, limits, draws))
        last_limits, seconds_per_step = limits, (time.monotonic() - started) / total
        consistent = []
        for of_source, tried in zip(episodes_by_source, chosen):
            stored = {str(numbers[e]): trace_of(view, e, steps, trial.ignored) for e in tried}
            if not (change := _first_change(stored, trial, is_exact)):
                consistent.append(of_source)
                continue
            number, clause = change
            others = limits_of(spread(of_source, TRIAL_EPISODES), steps)
            if is_edited or _repeats(plan, trials, {number: limits[number]}, others, draws):
                return clause
        episodes_by_source = consistent  # the other sources never repeated
    return None


def spread(episodes: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` of the episodes, evenly from the first to the last."""
    places = np.linspace(0, len(episodes) - 1, min(count, len(episodes)))
    return np.asarray(episodes[places.round().astype(int)])


def _first_change(stored: Traces, trial: Trial, is_exact: bool) -> tuple[int, str] | None:
    """Returns the number of an episode that differs or now fails, and a description, or None."""
    for number, step, what in divergences(stored, trial.traces, is_exact):
        return int(number), f"at step {step} of episode {number}, {what}"
    for number in filter(trial.failures.__contains__, stored):
        return int(number), f"episode {number} now fails: {trial.failures[number].error}"
    return None


def _repeats(
    plan: RunPlan,
    earlier: list[Trial],
    changed: dict[int, int],
    others: dict[int, int],
    draws: bool,
) -> bool:
    """Returns whether the `changed` episodes come out alike alone, among `others`, and reordered.

    Both hold a step limit by episode number. The reruns must also agree with the `earlier` ones.
    """
    together = others | changed
    orders = together, dict(reversed(together.items())), changed, changed
    trials = [Trial(plan, limits, draws) for limits in orders]
    return not any(
        one.disagreements(other)
        for index, one in enumerate(trials)
        for other in earlier + trials[:index]
    )
