"""Neither the batch nor the number of threads changes a bit."""

import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from rlrec.policies.checkpoints.layers import ACTIVATIONS, Linear
from rlrec.policies.policy import Task
from tests.core.policies.helpers import CHOICE, OLD, TORQUES, VECTOR, columns, policy_for, started

SHAPES = [(1, 1), (3, 11), (1, 256), (64, 64), (256, 256), (300, 400), (1001, 777), (3, 30_000)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_of_a_layer_ignores_its_batch(shape):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=shape).astype("f"), rng.normal(size=shape[0]).astype("f")
    rows = rng.normal(size=(13, shape[1])).astype("f")
    layer = Linear(weight, bias)
    np.testing.assert_allclose(layer(rows), rows.astype("d") @ weight.T + bias, atol=2e-3)
    alone = np.concatenate([layer(row[None].copy()) for row in rows])
    assert alone.tobytes() == layer(rows).tobytes()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_row_of_an_activation_ignores_its_batch(name):
    rows = np.random.default_rng(0).normal(0, 4, (37, 11)).astype("f")
    together = ACTIVATIONS[name](rows)
    assert together.dtype == np.float32
    assert (
        np.concatenate([ACTIVATIONS[name](r[None]) for r in rows]).tobytes() == together.tobytes()
    )


def test_layers_ignore_the_number_of_threads():
    code = f"""
import hashlib, numpy as np
from rlrec.policies.checkpoints.layers import Linear
rng = np.random.default_rng(0)
for shape in {SHAPES}:
    rows = rng.normal(size=(3, shape[1])).astype("f")
    print(hashlib.sha256(Linear(rng.normal(size=shape))(rows).tobytes()).hexdigest())
"""
    one, two = (
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "OPENBLAS_NUM_THREADS": threads}
        )
        for threads in "12"
    )
    assert one == two


@pytest.mark.parametrize(
    ("name", "seen", "done", "options"),
    [
        ("1.0-shared", VECTOR, CHOICE, {}),
        ("1.0-switches", spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), {}),
        ("1.0-sde-net", VECTOR, TORQUES, {}),
        ("1.7.0-shared", VECTOR, TORQUES, {"action_noise": 0.1}),
        ("1.7.0-tqc", VECTOR, TORQUES, {}),
    ],
)
def test_an_episode_ignores_its_batch(name, seen, done, options):
    task = Task("Custom", seen, done)
    policy = policy_for(OLD / f"{name}.zip", task, stochastic=True, epsilon=0.2, **options)
    seen.seed(0)
    observations = [seen.sample() for _ in range(11)]

    def play(numbers):
        turns = [started(policy, observations[number], number) for number in numbers]
        return [columns(episode) for episode in zip(*(policy.act(turns) for _ in range(70)))]

    np.testing.assert_equal(play(range(11)), [play([number])[0] for number in range(11)])
