import gymnasium
import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.shell import run


@pytest.mark.parametrize(
    ("module", "name", "steps"),
    [
        ("gymnasium", "Hopper-v5", 150),
        ("gymnasium", "HalfCheetah-v5", 1050),
        ("ale_py", "ALE/Breakout-v5", 300),
        ("minigrid", "MiniGrid-DoorKey-5x5-v0", 300),
        ("gymnasium_robotics", "PointMaze_UMaze-v3", 350),
        ("highway_env", "highway-fast-v0", 25),
        ("mo_gymnasium", "deep-sea-treasure-v0", 150),
    ],
)
def test_equals_a_plain_loop(module, name, steps, out):
    # In a process of its own, where nothing has imported the family yet.
    assert (
        "Warning: This run"
        not in run("collect", name, "--steps", steps, "-o", out, cwd=out.parent).stderr
    )
    env = gymnasium.make(f"{module}:{name}", disable_env_checker=True)
    plain.assert_matches_a_plain_loop(out, env, ["action"] if module == "highway_env" else [])
    assert [each.name for each in out.parent.iterdir()] == [out.name]


def test_an_environment_that_draws_from_numpys_global_generator(tmp_path):
    digests = [
        rlrec.collect("minecart-v0", tmp_path / f"{workers}.h5", episodes=6, workers=workers).digest
        for workers in (1, 2)
    ]
    assert digests[0] == digests[1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_own_vector_environment(mode, tmp_path):
    arguments = {"autoreset_mode": mode, "max_num_frames_per_episode": 400}
    dataset, again = (
        rlrec.collect(
            "ALE/Pong-v5", tmp_path / name, episodes=4, vector=True, num_envs=2, env_args=arguments
        )
        for name in ("a.h5", "b.zarr")
    )
    assert dataset.digest == again.digest
    for episode in dataset:
        # A stack moves on by one frame at each step, which it would not do across a reset.
        np.testing.assert_array_equal(
            episode.observations[:, 1:], episode.next_observations[:, :-1]
        )
        assert episode[-1].truncated and len(episode) > 80


def test_zstd_in_hdf5(tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=20, compression="zstd")
    plain.assert_matches_a_plain_loop(dataset.path, gymnasium.make("CartPole-v1"))
    run("verify", dataset.path)
