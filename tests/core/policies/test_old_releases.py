"""Checkpoints that real 1.x releases saved with gym and the PyTorch of their day."""

import pytest
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.policies.policy import Task
from tests.core.policies.helpers import CHOICE, OLD, TORQUES, VECTOR, check_old_case, policy_for

CASES = {
    "1.0-shared": (VECTOR, CHOICE),
    "1.0-all-shared": (spaces.Discrete(5), spaces.MultiDiscrete([2, 3])),
    "1.0-switches": (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)),
    "1.0-sde-net": (VECTOR, TORQUES),
    "1.0-sde-bare": (VECTOR, TORQUES),
    # The environment's keys are in another order than the checkpoint's.
    "1.1.0-dict": (spaces.Dict([("b", VECTOR), ("a", CHOICE)]), TORQUES),
    "1.1.0-dict-td3": (spaces.Dict({"b": VECTOR, "a": VECTOR}), TORQUES),
    "1.4.0-ars": (VECTOR, TORQUES),
    "1.4.0-ars-unsquashed": (VECTOR, TORQUES),
    "1.7.0-shared": (VECTOR, TORQUES),
    "1.7.0-tqc": (VECTOR, TORQUES),
}


@pytest.mark.parametrize("name", CASES)
def test_acts_as_its_release_did(name):
    check_old_case(name, *CASES[name])


def test_a_cnn_asks_for_trust():
    task = Task("Custom", spaces.Box(0, 255, (4, 36, 36), "uint8"), CHOICE)
    with pytest.raises(RlrecError, match=r"CnnPolicy.*--trust-checkpoint"):
        policy_for(OLD / "1.0-cnn-dqn.zip", task)
