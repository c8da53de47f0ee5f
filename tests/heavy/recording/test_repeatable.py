"""Real libraries whose randomness, or whose steps, are not what Gymnasium's interface says."""

import numpy as np
import pytest
import torch

import rlrec
from tests.support.shell import run, run_json

SCRIPTS = {
    "draws": "import torch\ndef act(observation): return int(torch.randint(2, ()))",
    "imports late": "def act(observation):\n import torch\n return int(torch.randint(2, ()))",
    "builds a network": (
        "import torch\nnetwork = torch.nn.Linear(4, 2)\n"
        "def act(observation): return int(network(torch.tensor(observation)).argmax())"
    ),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_draws_from_pytorch_repeats(tmp_path, script):
    (tmp_path / "p.py").write_text(SCRIPTS[script])
    arguments = "collect", "CartPole-v1", "--episodes", 9, "--policy", f"{tmp_path}/p.py:act"
    here = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=9, policy=arguments[-1])
    assert run_json(*arguments, "-o", tmp_path / "b.h5", "--workers", 2)["digest"] == here.digest


def test_the_callers_pytorch_generator_is_left_alone(out):
    before = torch.get_rng_state()
    rlrec.collect("CartPole-v1", out, episodes=2, policy=lambda _: int(torch.randint(2, ())))
    assert torch.equal(before, torch.get_rng_state())


def test_gymnasiums_jax_simulator_is_refused_while_it_skips_steps(tmp_path):
    arguments = "phys2d/CartPole-v1", "--vector", "--num-envs", 32, "--episodes", 64
    done = run("collect", *arguments, "-o", tmp_path / "a.h5", status=1)
    assert "skips the step of its other environments" in done.stderr
    assert "--resume" not in done.stderr
    assert not (tmp_path / "a.h5").exists()


@pytest.mark.filterwarnings("ignore")
def test_meta_world_gives_other_episodes_in_each_shard_and_the_same_again(tmp_path):
    options = {"env_args": {"env_name": "reach-v3"}, "max_episode_steps": 3, "episodes": 2}
    env = "metaworld:Meta-World/MT1"
    whole = rlrec.collect(env, tmp_path / "a.h5", **options)
    second = rlrec.collect(env, tmp_path / "b.h5", **options, shard="1/2")
    np.testing.assert_array_equal(second[0].observations, whole[1].observations)
    assert (whole[0].observations[0] != whole[1].observations[0]).any()
