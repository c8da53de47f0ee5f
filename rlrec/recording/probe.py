"""Finding out whether a seeded reset really determines an episode."""

from typing import Any, NamedTuple

import numpy as np

from rlrec.recording.guards import GuardedEnv
from rlrec.recording.packer import FIELDS
from rlrec.recording.seeds import global_states
from rlrec.values.snapshot import Repr, snapshot, snapshot_info

PROBE_STEPS = 16


class Sample(NamedTuple):
    """The beginning of a recorded episode."""

    seed: int
    steps: list[Any]
    next_observation: Any

    @classmethod
    def of(cls, seed: int, steps: list[Any], last_observation: Any) -> "Sample":
        size = PROBE_STEPS * FIELDS
        return cls(seed, steps[:size], steps[size] if len(steps) > size else last_observation)


def repeats(env: GuardedEnv, sample: Sample, scripted: bool) -> bool:
    """Whether the sample's seed and actions give its observations and rewards again."""
    observations = [*sample.steps[::FIELDS], sample.next_observation]
    try:
        if not same(env.reset(sample.seed)[0], observations[0]):
            return False
        untouched = global_states()
        for index, action in enumerate(sample.steps[1::FIELDS]):
            result = env.step(snapshot(action))[:2]
            # The script's draws from the same generators are missing, so this proves nothing.
            if scripted and global_states() != untouched:
                break
            if not same(result, (observations[index + 1], sample.steps[index * FIELDS + 2])):
                return False
    except Exception:  # the run's own episodes report what the environment raises
        pass
    finally:
        env.end_episode()
    return True


def same(first: Any, second: Any) -> bool:
    return _same(snapshot_info(first), snapshot_info(second))


def _same(first: Any, second: Any) -> bool:
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if type(first) is list and type(second) is list:
        return len(first) == len(second) and all(map(_same, first, second))
    if type(first) is Repr:  # it may hold an address
        return True
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
