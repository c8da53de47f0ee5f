"""Which statistics a Stable-Baselines3 zip was trained with, and how they scaled its rewards."""

import math
from dataclasses import dataclass
from pathlib import Path

from rlrec.base.errors import RlrecError
from rlrec.policies.checkpoints.network import Request
from rlrec.policies.checkpoints.sb3.traces import Traces
from rlrec.policies.checkpoints.sb3.zoo import Settings
from rlrec.policies.checkpoints.statistics import (
    Statistics,
    ValueUnit,
    callbacks_file,
    expected_place,
    readable_statistics,
    statistics_beside,
    unclaimed_statistics,
    usual_places,
)

MATCHING_ERROR = 0.01
"""The largest error at which statistics match, as those from one step later still do."""
NEAR_ERROR, NEAR_STEPS = 0.1, 0.1
"""How far off statistics in their usual place may be: in deviations, and as a share of steps."""


@dataclass(frozen=True)
class _Candidate:
    """A file of statistics that may be a checkpoint's own."""

    statistics: Statistics
    error: float
    """The deviations by which the statistics miss the last observation, or infinity."""
    objection: str | None
    """Why the statistics are not the checkpoint's, as a clause that follows "they", or None."""


def own_statistics(
    path: Path, request: Request, traces: Traces, settings: Settings | None
) -> Statistics | None:
    """Returns the statistics to act with, or None if none are needed. Raises if in doubt."""
    if request.vecnormalize == "none":
        return None
    if request.vecnormalize != "auto":
        named = Statistics(Path(request.vecnormalize).expanduser(), request.trusted)
        if proof := _proof_against(named, traces):
            raise RlrecError(
                f"The statistics in {named.path} are not those of {request.spec}: they {proof}. "
                "Give --vecnormalize its own, or none if it has none. With several checkpoints, "
                "give it once for each."
            )
        return named
    if traces.was_wrapped is False:
        return None
    places = usual_places(path) if not settings or settings.may_normalise else []
    is_callbacks = places == [callbacks_file(path)]
    placed = [_judge(Statistics(file, request.trusted), traces, is_callbacks) for file in places]
    if is_callbacks and not placed[0].objection:
        return placed[0].statistics
    further = [file for file in statistics_beside(path) if file not in places]
    others = [_judge(each, traces, False) for each in readable_statistics(further)]
    unclaimed = set(unclaimed_statistics(path))
    loose = [each for each in others if each.statistics.path in unclaimed]
    if chosen := _choose(placed, others, loose, traces):
        return Statistics(chosen.statistics.path, request.trusted)
    doubtful = [each for each in [*placed, *loose] if traces.has_shapes_of(each.statistics)]
    if cause := _why_needed(request.spec, traces, settings, bool(doubtful)):
        raise _refusal(cause, path, traces, settings, doubtful)
    return None


def _choose(
    placed: list[_Candidate], others: list[_Candidate], loose: list[_Candidate], traces: Traces
) -> _Candidate | None:
    """Returns the statistics that are the checkpoint's, or None if none clearly are.

    Any file that matches comes first. `placed` are in a usual place, `others` are the rest of the
    folder, and `loose` are those others that are not named for another checkpoint.
    """
    matching = [c for c in [*placed, *others] if not c.objection and c.error <= MATCHING_ERROR]
    if matching:
        return min(matching, key=lambda candidate: candidate.error)
    of_its_step = [c for c in loose if not c.objection and traces.has_steps_of(c.statistics)]
    usual = [candidate for candidate in placed if not candidate.objection]
    exact = [candidate for candidate in usual if traces.has_steps_of(candidate.statistics)]
    return next(iter(exact or (of_its_step if len(of_its_step) == 1 else usual)), None)


def _proof_against(statistics: Statistics, traces: Traces) -> str | None:
    """Returns a clause that proves statistics to be of another training run, or None."""
    if not (statistics.means and statistics.last_observation):  # else it may be built by hand
        return None
    if traces.normalised_observations is False:
        return "normalise observations, and it was trained on raw ones"
    error = traces.error_of(statistics)
    if traces.is_pair and traces.was_saved_with(statistics) and error and error > MATCHING_ERROR:
        return "are from another run of the same length"
    return None


def _judge(statistics: Statistics, traces: Traces, is_callbacks: bool) -> _Candidate:
    error = traces.error_of(statistics)
    objection = _objection(statistics, traces, error, is_callbacks)
    return _Candidate(statistics, math.inf if error is None else error, objection)


def _objection(
    statistics: Statistics, traces: Traces, error: float | None, is_callbacks: bool
) -> str | None:
    """Returns why statistics seem not to be the checkpoint's, as a clause, or else None."""
    if not traces.has_shapes_of(statistics):
        return "are for observations of another shape"
    if traces.normalised_observations is (not statistics.means):
        return "differ from its training in whether they normalise observations"
    if error is not None and error > MATCHING_ERROR and traces.was_saved_with(statistics):
        return "are from another run of the same length"
    when = ""
    slack = NEAR_STEPS * traces.steps + 2 * traces.lanes
    if traces.steps and statistics.count and abs(statistics.count - traces.steps) > slack:
        when = f"are from step {statistics.count:,}, and it is from step {traces.steps:,}"
    if traces.is_pair and traces.normalised_observations is not False:
        # A callback's have seen one more step, which counts for much at the start of a run.
        limit = NEAR_ERROR + (10 * traces.lanes / max(1, traces.steps) if is_callbacks else 0)
        # Two raw observations in a row are near each other, so statistics must do better.
        if error is None or error > min(limit, traces.error_without(statistics) / 2):
            return when or "do not give the last observation that it saw"
        return None
    # A run that goes on from another counts its steps anew, but its statistics do not.
    is_vouched_for = is_callbacks or (error is not None and error <= MATCHING_ERROR)
    return None if is_vouched_for else when or None


def _why_needed(
    name: str, traces: Traces, settings: Settings | None, has_doubtful: bool
) -> str | None:
    """Returns why a checkpoint cannot run without statistics, or None if it can."""
    if traces.normalised_observations is False:
        return None
    if settings and settings.normalises_observations:
        return f"{name} needs its observation statistics, says {settings.path}"
    if traces.normalised_observations:
        return f"{name} was trained inside VecNormalize"
    if settings and settings.normalises_rewards:  # and nothing else
        return None
    if traces.was_wrapped:
        return f"{name} was trained inside VecNormalize"
    if settings and not settings.may_normalise:
        return None
    if traces.looks_normalised:
        return f"By its last observation, {name} was trained inside VecNormalize"
    if has_doubtful and traces.looks_normalised is None:
        return f"{name} may have been trained inside VecNormalize"
    return None


def _refusal(
    cause: str, path: Path, traces: Traces, settings: Settings | None, doubtful: list[_Candidate]
) -> RlrecError:
    """Returns the error for missing statistics, which names the nearest doubtful file."""
    if doubtful:
        nearest = min(doubtful, key=lambda each: abs(each.statistics.count - traces.steps))
        file = nearest.statistics.path
        problem = f"the statistics in {file} {nearest.objection or 'may be those of another'}"
        remedy = "Name its own with --vecnormalize FILE"
        if not _proof_against(nearest.statistics, traces):
            remedy += f", or take those anyway with --vecnormalize {file}"
    else:
        expected = expected_place(path, settings.path if settings else None)
        problem = f"{expected} is {'for other observations' if expected.exists() else 'missing'}"
        remedy = "Name the file that VecNormalize.save wrote for it with --vecnormalize FILE"
    if not traces.normalised_observations:
        remedy += ". If its observations were not normalised, give --vecnormalize none"
    return RlrecError(f"{cause}, but {problem}. {remedy}.")


def value_unit(
    statistics: Statistics | None, request: Request, traces: Traces, settings: Settings | None
) -> ValueUnit:
    """Returns how a checkpoint's values convert to raw rewards, given its VecNormalize."""
    said = settings.normalises_rewards if settings and settings.may_normalise else None
    if statistics:
        return statistics.value_unit(said)
    if traces.was_wrapped is False or said is False:
        return ValueUnit()
    is_suspect = (
        traces.looks_wrapped_for_rewards and not settings and request.vecnormalize == "auto"
    )
    if traces.was_wrapped or said or is_suspect:
        return ValueUnit(
            None,
            "it seems to have learnt from rewards that VecNormalize had scaled, and runs without "
            "its statistics. Name them with --vecnormalize FILE",
        )
    return ValueUnit()
