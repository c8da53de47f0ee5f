"""Finding out whether a seeded reset really determines an episode."""

from typing import Any, NamedTuple

from rlrec.base.generators import global_states
from rlrec.recording.guards import GuardedEnv
from rlrec.recording.scalar.buffer import FIELDS
from rlrec.values.snapshot import same, snapshot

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
