"""Which statistics a Stable-Baselines3 zip was trained with, and how they scaled its rewards."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.policies.checkpoints import Request
from rlrec.policies.checkpoints.network import Key, parts_by_key
from rlrec.policies.checkpoints.pickles import MALFORMED, as_arrays
from rlrec.policies.checkpoints.sb3.saved import Saved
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

_Observations = dict[Key, np.ndarray]
"""An observation for each of the environments that trained together, by key. Empty if unknown."""
_CART_POLE_BOUNDS = (4.8, math.radians(24))
"""The bounds of CartPole's position and angle, by which its space is known."""
_CART_POLE_STEPS = (0.2, 0.5, 0.1, 0.9)
"""About twice the most that one step changes each of CartPole's observations."""

MATCHING_ERROR = 0.01
"""The largest error at which statistics match, as those from one step later still do."""
NEAR_ERROR, NEAR_STEPS = 0.1, 0.1
"""How far off statistics in their usual place may be: in the error, and as a share of steps."""


class Traces:
    """The evidence in a Stable-Baselines3 zip of whether it was trained inside VecNormalize.

    A property is None where the evidence does not decide. `_seen` is the zip's `_last_obs`, the
    last observation as the policy saw it, and `_raw` its `_last_original_obs`. On-policy, `_raw` is
    the raw first observation inside VecNormalize, and else None. Off-policy (`is_pair`), it is the
    raw form of `_seen` inside VecNormalize, and else the observation before. "Statistics" are a
    saved VecNormalize.
    """

    def __init__(self, saved: Saved) -> None:
        self._fields, self._leaves = saved.fields, parts_by_key(saved.observation_space)
        self._seen = _read_batch(saved, "_last_obs")
        self._raw = _read_batch(saved, "_last_original_obs")
        self._is_on_policy = "gae_lambda" in saved.fields or "n_delta" in saved.fields
        self.is_pair = not self._is_on_policy and _have_same_shapes(self._seen, self._raw)
        """Whether the zip has both the raw and the normalised form of one observation."""
        self.steps = _int_or_zero(saved.fields.get("num_timesteps"))
        self.n_envs = _int_or_zero(saved.fields.get("n_envs"))

    @property
    def normalised_observations(self) -> bool | None:
        """Whether the zip proves that VecNormalize changed the observations, or that it did not."""
        if not self._seen:
            return None
        if self._is_on_policy and self._fields.get("_last_original_obs") is None:
            return False
        # VecNormalize gives float32, whatever it is given.
        candidates = [key for key, leaf in self._seen.items() if leaf.dtype == np.float32]
        if any(key in self._raw and self._raw[key].dtype != np.float32 for key in candidates):
            return True
        if self.is_pair:
            candidates = [key for key in candidates if self._differs(key)]
        return None if candidates else False

    @property
    def was_wrapped(self) -> bool | None:
        """Whether the zip proves that training ran inside VecNormalize, or that it did not."""
        if self._is_on_policy:
            if self._fields.get("_last_original_obs") is not None:
                return True
            return False if self._seen else None
        if self.is_pair and not any(map(self._differs, self._seen)):
            return None
        return self.normalised_observations

    @property
    def looks_normalised(self) -> bool | None:
        """Whether the values of float32 observations suggest that they were normalised."""
        if not self.is_pair:
            return None
        verdict = None
        for key, leaf in self._leaves.items():
            if not (isinstance(leaf, spaces.Box) and key in self._seen and self._differs(key)):
                continue
            raw, seen = (each[key].astype(np.float64) for each in (self._raw, self._seen))
            if raw.shape[1:] != leaf.shape:
                continue
            if (keeps_angles := _keeps_angles(raw, seen)) is not None:
                if not keeps_angles:
                    return True
                verdict = False
            elif (
                _leaves_bounds(raw, seen, leaf)
                or _is_affine(raw, seen)
                or _cart_jumps(raw, seen, leaf)
            ):
                return True
        return verdict

    @property
    def looks_wrapped_for_rewards(self) -> bool:
        """Whether the raw and the seen observations are equal, as if only rewards were scaled."""
        if not self.is_pair or any(map(self._differs, self._seen)):
            return False
        return any(
            leaf.dtype.kind == "f" and (leaf != np.round(leaf, 3)).any()
            for leaf in self._seen.values()
        )

    def has_shapes_of(self, statistics: Statistics) -> bool:
        return not self._raw or statistics.fits({k: v.shape[1:] for k, v in self._raw.items()})

    def was_saved_with(self, statistics: Statistics) -> bool:
        """Returns whether these statistics were saved at the same step as the zip.

        If they are from the same run, they must then reproduce its last observation.
        """
        if "n_delta" in self._fields:  # ARS does not keep its last observation up to date
            return False
        # A callback saves in the middle of a step, before the progress has caught up.
        total, left = map(self._fields.get, ("_total_timesteps", "_current_progress_remaining"))
        is_between_steps = _int_or_zero(total) > 0 and left == 1 - self.steps / _int_or_zero(total)
        return is_between_steps and statistics.is_training and self.has_steps_of(statistics)

    def has_steps_of(self, statistics: Statistics) -> bool:
        """Returns whether the statistics cover exactly the checkpoint's steps and first reset."""
        return bool(statistics.means) and statistics.count == self.steps + self.n_envs

    def error_of(self, statistics: Statistics) -> float | None:
        """Returns the error between the raw observation, normalised, and the one the policy saw.

        An on-policy zip lacks that raw observation, so the one saved with the statistics is used.
        Returns None if the two cannot be compared.
        """
        raw = self._raw if self.is_pair else statistics.last_observation
        errors = []
        for key in statistics.means:
            if (
                key not in raw
                or key not in self._seen
                or raw[key].shape[1:] != statistics.means[key].shape
            ):
                return None
            # Of a stack that was made after normalising, the latest frame is the last.
            seen = self._seen[key][..., -raw[key].shape[-1] :]
            if seen.shape != raw[key].shape:
                return None
            errors.append(_relative_error(statistics.normalise(key, raw[key]), seen))
        return max(errors, default=None)

    def error_without(self, statistics: Statistics) -> float:
        """Returns the error between the raw and the seen observation, with no normalisation."""
        return max(_relative_error(self._raw[key], self._seen[key]) for key in statistics.means)

    def _differs(self, key: Key) -> bool:
        return not np.array_equal(self._seen[key], self._raw[key])


def _read_batch(saved: Saved, field: str) -> _Observations:
    """Returns the observations in a field of the zip, or none if they cannot be read."""
    try:
        batch = as_arrays(saved.read(field, any_name=True))
    except MALFORMED:  # acting does not need the field
        return {}
    # The replay buffer adds an axis to the Discrete parts of a dict, in place.
    parts = parts_by_key(saved.observation_space)
    flat = [key for key, space in parts.items() if isinstance(space, spaces.Discrete)]
    return {key: leaf.ravel() if key in flat else leaf for key, leaf in batch.items()}


def _int_or_zero(value: object) -> int:
    return value if isinstance(value, int) else 0


def _have_same_shapes(first: _Observations, second: _Observations) -> bool:
    shapes = [{key: leaf.shape for key, leaf in batch.items()} for batch in (first, second)]
    return bool(first) and shapes[0] == shapes[1]


def _relative_error(found: np.ndarray, seen: np.ndarray) -> float:
    """Returns the root mean square of the differences, each as a share of `seen` or of 1."""
    errors = (found.astype(np.float64) - seen) / np.maximum(1, np.abs(seen))
    error = float(np.sqrt(np.mean(errors**2)))
    return math.inf if math.isnan(error) else error


def _keeps_angles(raw: np.ndarray, seen: np.ndarray) -> bool | None:
    """Returns whether the (cos, sin) pairs of `raw` are still on the unit circle in `seen`.

    Normalisation would move them off it. Returns None if `raw` has no such pairs.
    """
    if raw.ndim != 2:
        return None
    raw_radii, seen_radii = (np.hypot(each[:, :-1], each[:, 1:]) for each in (raw, seen))
    # A flag of 1 beside a tiny number is no angle, and a stack of frames begins with zeros.
    is_inner = (np.abs(raw) > 1e-3) & (np.abs(raw) < 1) & (seen != 0)
    is_angle = is_inner[:, :-1] & is_inner[:, 1:] & (np.abs(raw_radii - 1) < 3e-7)
    if not is_angle.any():
        return None
    return bool((np.abs(seen_radii[is_angle] - 1) < 1e-4).all())


def _leaves_bounds(raw: np.ndarray, seen: np.ndarray, space: spaces.Box) -> bool:
    """Returns whether the raw batch is within the space's bounds and the seen one is not."""
    low, high = space.low, space.high
    # VecFrameStack repeats each bound in place, though it lays whole frames side by side.
    width = low.shape[-1] if low.ndim else 0
    for depth in (each for each in range(2, width + 1) if width % each == 0):
        frame = [bound[..., ::depth] for bound in (space.low, space.high)]
        if np.array_equal(np.repeat(frame, depth, -1), [space.low, space.high]):
            low = np.minimum(low, np.tile(frame[0], depth))
            high = np.maximum(high, np.tile(frame[1], depth))

    def is_within(batch: np.ndarray, margin: float) -> bool:
        return bool((((batch >= low - margin) & (batch <= high + margin)) | (batch == 0)).all())

    return is_within(raw, 1e-6) and not is_within(seen, 0.01)


def _cart_jumps(raw: np.ndarray, seen: np.ndarray, space: spaces.Box) -> bool:
    """Returns whether `seen` cannot follow `raw` in CartPole, by one step or a reset.

    That shows `seen` to be normalised. For any other observation space it returns False.
    """
    if space.shape != (4,) or not np.allclose(space.high[::2], _CART_POLE_BOUNDS):
        return False
    is_reset = (np.abs(seen) <= 0.05).all(axis=1)
    is_step = (np.abs(seen - raw) <= _CART_POLE_STEPS).all(axis=1)
    return not (is_reset | is_step).all()


def _is_affine(raw: np.ndarray, seen: np.ndarray) -> bool:
    """Returns whether a shift and a stretch of each dimension map the raw rows to the seen."""
    raw, seen = (each.reshape(len(each), -1) for each in (raw, seen))
    varies = (np.diff(np.sort(raw, axis=0), axis=0) > 0).sum(axis=0) >= 2
    if not varies.any():
        return False
    raw, seen = (each[:, varies] - each[:, varies].mean(axis=0) for each in (raw, seen))
    slopes = (raw * seen).sum(axis=0) / (raw * raw).sum(axis=0)
    # A clock that goes on by one step is affine too, with a slope of 1.
    return bool(np.abs(seen - slopes * raw).max() < 1e-5 and np.abs(slopes - 1).max() > 1e-2)


@dataclass(frozen=True)
class _Candidate:
    """A VecNormalize file that may belong to a checkpoint, and how well it matches."""

    statistics: Statistics
    error: float
    """How far off they normalise the last observation, in standard deviations, or infinity."""
    objection: str | None
    """Why the statistics are not the checkpoint's, as a clause that follows "they", or None."""


def own_statistics(
    path: Path, request: Request, traces: Traces, settings: Settings | None
) -> Statistics | None:
    """Returns the VecNormalize statistics that a checkpoint was trained with, or None if none.

    It takes the file that --vecnormalize names, or else looks beside the checkpoint. It raises if
    statistics seem to be needed and no file clearly fits.
    """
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
    is_from_callback = places == [callbacks_file(path)]
    in_usual_place = [
        _judge(Statistics(file, request.trusted), traces, is_from_callback) for file in places
    ]
    if is_from_callback and not in_usual_place[0].objection:
        return in_usual_place[0].statistics
    further = [file for file in statistics_beside(path) if file not in places]
    others = [_judge(each, traces, False) for each in readable_statistics(further)]
    unclaimed = set(unclaimed_statistics(path))
    unowned = [each for each in others if each.statistics.path in unclaimed]
    if chosen := _choose(in_usual_place, others, unowned, traces):
        return Statistics(chosen.statistics.path, request.trusted)
    doubtful = [
        each for each in [*in_usual_place, *unowned] if traces.has_shapes_of(each.statistics)
    ]
    if cause := _why_needed(request.spec, traces, settings, bool(doubtful)):
        raise _refusal(cause, path, traces, settings, doubtful)
    return None


def _choose(
    placed: list[_Candidate], others: list[_Candidate], loose: list[_Candidate], traces: Traces
) -> _Candidate | None:
    """Returns the VecNormalize file that belongs to the checkpoint, or None if none clearly does.

    A file that reproduces the last observation comes first, then one saved at the same step.
    `placed` are in a usual place, `others` are the rest of the folder, and `loose` are those others
    that are not named for another checkpoint.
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


def _judge(statistics: Statistics, traces: Traces, is_from_callback: bool) -> _Candidate:
    """Returns statistics as a candidate, with their error and any reason to reject them."""
    error = traces.error_of(statistics)
    objection = _objection(statistics, traces, error, is_from_callback)
    return _Candidate(statistics, math.inf if error is None else error, objection)


def _objection(
    statistics: Statistics, traces: Traces, error: float | None, is_from_callback: bool
) -> str | None:
    """Returns why VecNormalize statistics seem not to be the checkpoint's, or else None.

    The reason is a clause that follows "they". `error` is how far off they normalise its last
    observation, and `is_from_callback` says that CheckpointCallback saved them with it.
    """
    if not traces.has_shapes_of(statistics):
        return "are for observations of another shape"
    if traces.normalised_observations is (not statistics.means):
        return "differ from its training in whether they normalise observations"
    if error is not None and error > MATCHING_ERROR and traces.was_saved_with(statistics):
        return "are from another run of the same length"
    step_mismatch = ""
    slack = NEAR_STEPS * traces.steps + 2 * traces.n_envs
    if traces.steps and statistics.count and abs(statistics.count - traces.steps) > slack:
        step_mismatch = f"are from step {statistics.count:,}, and it is from step {traces.steps:,}"
    if traces.is_pair and traces.normalised_observations is not False:
        # A callback's statistics have seen one more step, which matters at the start of a run.
        limit = NEAR_ERROR + (10 * traces.n_envs / max(1, traces.steps) if is_from_callback else 0)
        # Two raw observations in a row are near each other, so statistics must do better.
        if error is None or error > min(limit, traces.error_without(statistics) / 2):
            return step_mismatch or "do not give the last observation that it saw"
        return None
    # A run that goes on from another counts its steps anew, but its statistics do not.
    is_vouched_for = is_from_callback or (error is not None and error <= MATCHING_ERROR)
    return None if is_vouched_for else step_mismatch or None


def _why_needed(
    name: str, traces: Traces, settings: Settings | None, has_doubtful: bool
) -> str | None:
    """Returns why a checkpoint cannot run without VecNormalize statistics, or None if it can."""
    if traces.normalised_observations is False:
        return None
    if settings and settings.normalises_observations:
        return f"{name} needs its observation statistics, says {settings.path}"
    if traces.normalised_observations:
        return f"{name} was trained inside VecNormalize"
    if settings and settings.normalises_rewards:  # training normalised only the rewards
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
    """Returns the error for needed statistics that were not found. `doubtful` are near misses."""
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
    """Returns the factor from a checkpoint's values to raw rewards, or why it is unknown.

    The factor differs from 1 if VecNormalize scaled the rewards in training.
    """
    config_scales_rewards = (
        settings.normalises_rewards if settings and settings.may_normalise else None
    )
    if statistics:
        return statistics.value_unit(config_scales_rewards)
    if traces.was_wrapped is False or config_scales_rewards is False:
        return ValueUnit()
    is_suspect = (
        traces.looks_wrapped_for_rewards and not settings and request.vecnormalize == "auto"
    )
    if traces.was_wrapped or config_scales_rewards or is_suspect:
        return ValueUnit(
            None,
            "it seems to have learnt from rewards that VecNormalize had scaled, and runs without "
            "its statistics. Name them with --vecnormalize FILE",
        )
    return ValueUnit()
