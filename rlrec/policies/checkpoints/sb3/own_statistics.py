"""Which statistics a Stable-Baselines3 zip was trained with, and how they scaled its rewards."""

import math
from dataclasses import dataclass
from pathlib import Path

from rlrec.base.errors import RlrecError
from rlrec.policies.checkpoints import statistics_files as files
from rlrec.policies.checkpoints.network import Request
from rlrec.policies.checkpoints.sb3.traces import Traces
from rlrec.policies.checkpoints.sb3.zoo import Settings
from rlrec.policies.checkpoints.statistics import Statistics, ValueUnit, readable_statistics

MATCHING_ERROR = 0.01
"""Statistics from the step after the checkpoint's, which a callback saves, come this near."""
NEAR_ERROR, NEAR_STEPS = 0.1, 0.1
"""How far off those in its usual place may be: in deviations, or as a share of its steps."""


@dataclass(frozen=True)
class _Candidate:
    statistics: Statistics
    error: float
    """Of its last observation, in deviations. It is infinite if that cannot be measured."""
    objection: str | None
    """Why they cannot be taken for the checkpoint's own, as the end of a sentence about them."""


def own_statistics(
    path: Path, request: Request, traces: Traces, settings: Settings | None
) -> Statistics | None:
    """The statistics to act with, or None if it needs none. Refuses where that is in doubt."""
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
    places = files.usual_places(path) if not settings or settings.may_normalise else []
    is_callbacks = places == [files.callbacks_file(path)]
    placed = [_judge(Statistics(file, request.trusted), traces, is_callbacks) for file in places]
    if is_callbacks and not placed[0].objection:
        return placed[0].statistics
    further = [file for file in files.statistics_beside(path) if file not in places]
    others = [_judge(each, traces, False) for each in readable_statistics(further)]
    unclaimed = set(files.unclaimed_statistics(path))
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
    """Any file that matches; else one in a usual place; else the only loose one of its step."""
    matching = [c for c in [*placed, *others] if not c.objection and c.error <= MATCHING_ERROR]
    if matching:
        return min(matching, key=lambda candidate: candidate.error)
    of_its_step = [c for c in loose if not c.objection and traces.has_steps_of(c.statistics)]
    usual = [candidate for candidate in placed if not candidate.objection]
    exact = [candidate for candidate in usual if traces.has_steps_of(candidate.statistics)]
    return next(iter(exact or (of_its_step if len(of_its_step) == 1 else usual)), None)


def _proof_against(statistics: Statistics, traces: Traces) -> str | None:
    """What shows beyond doubt that a training run other than the checkpoint's saved them."""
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
    """Why it cannot run without statistics. Proof counts first, then settings, then signs."""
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
    if doubtful:
        nearest = min(doubtful, key=lambda each: abs(each.statistics.count - traces.steps))
        file = nearest.statistics.path
        problem = f"the statistics in {file} {nearest.objection or 'may be those of another'}"
        remedy = "Name its own with --vecnormalize FILE"
        if not _proof_against(nearest.statistics, traces):
            remedy += f", or take those anyway with --vecnormalize {file}"
    else:
        expected = files.expected_place(path, settings.path if settings else None)
        problem = f"{expected} is {'for other observations' if expected.exists() else 'missing'}"
        remedy = "Name the file that VecNormalize.save wrote for it with --vecnormalize FILE"
    if not traces.normalised_observations:
        remedy += ". If its observations were not normalised, give --vecnormalize none"
    return RlrecError(f"{cause}, but {problem}. {remedy}.")


def value_unit(
    statistics: Statistics | None, request: Request, traces: Traces, settings: Settings | None
) -> ValueUnit:
    """What VecNormalize made of the rewards that the checkpoint learnt its values from."""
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
