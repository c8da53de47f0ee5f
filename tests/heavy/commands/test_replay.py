"""Replay on each family of real environments."""

import json

import pytest

import rlrec
from tests.core.commands.helpers import arrays, forge, run

FAMILIES = [
    ("CartPole-v1", {}),
    ("Pendulum-v1", {"policy": "heuristic", "action_noise": 0.3}),
    ("Pendulum-v1", {"pixels": True, "pixel_size": "32x32", "filters": ["grey", "stack:2"]}),
    ("Blackjack-v1", {"episodes": 20}),
    ("Taxi-v4", {}),
    ("FrozenLake-v1", {}),
    ("Hopper-v5", {"sim_state": True}),
    ("HalfCheetah-v5", {}),
    ("Reacher-v5", {"pixels": True, "pixel_size": "24x24", "max_episode_steps": 4}),
    ("ALE/Breakout-v5", {}),
    ("ALE/Breakout-v5", {"preset": "atari"}),
    ("MiniGrid-DoorKey-5x5-v0", {}),
    ("PointMaze_UMaze-v3", {}),
    ("highway-fast-v0", {"max_episode_steps": 3}),
    ("deep-sea-treasure-v0", {}),
    ("minecart-v0", {}),
]


@pytest.mark.parametrize(("env", "options"), FAMILIES)
def test_replay_passes(tmp_path, env, options):
    options = {"episodes": 3, "max_episode_steps": 40} | options
    report = rlrec.verify(rlrec.collect(env, tmp_path / "out.h5", **options), replay=True)
    assert report["problems"] == []
    assert report["replay"]["episodes"] == options["episodes"]
    # highway draws the action in its reset info from an unseeded space.
    assert not [
        each for each in report["warnings"] if "in episodes/reset_infos/action," not in each
    ]


def test_a_forged_action_fails_the_command(tmp_path):
    path = tmp_path / "hopper.h5"
    rlrec.collect("Hopper-v5", path, episodes=3)
    row = arrays(path)["episodes/lengths"][0] + 2
    forge(path, "actions", (row, 0), 0.125)
    assert run("verify", path).returncode == 0
    result = run("verify", path, "--replay", "--json")
    assert result.returncode == 1
    first = json.loads(result.stdout)["replay"]["first_difference"]
    assert first == {"episode": 1, "step": 2, "column": "rewards"}


@pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")
def test_a_wrapper_that_carries_statistics_fails(tmp_path):
    wrappers = ["gymnasium.wrappers:NormalizeObservation"]
    dataset = rlrec.collect("CartPole-v1", tmp_path / "out.h5", episodes=4, wrappers=wrappers)
    report = rlrec.verify(dataset, replay=True, trust_code=True)
    assert not report["ok"]
    assert report["replay"]["first_difference"]["column"] == "observations"
