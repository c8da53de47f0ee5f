"""JAX simulators keep the promises of every loop, compiled or a step at a time."""

import pytest

from tests.core.recording.test_every_loop import *  # noqa: F403
from tests.core.recording.test_every_loop import PUSHES, Loop
from tests.jax import own

OWN = own.__file__
LOOPS = {
    "compiled": ({"env": "gymnax/CartPole-v1", "num_envs": 5}, {"force_mag": [5.0, 10.0]}),
    "a step at a time": (
        {"env": f"{OWN}:Drift", "policy": f"{OWN}:homing_in_numpy", "num_envs": 5}, PUSHES,
    ),
}  # fmt: skip


@pytest.fixture(scope="module", params=LOOPS)
def loop(request, tmp_path_factory):
    return Loop(*LOOPS[request.param], tmp_path_factory.mktemp("loop"))
