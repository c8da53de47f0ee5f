"""ManiSkill on the CPU, against plain loops over its own calls."""

import gymnasium
import mani_skill.envs  # noqa: F401
import numpy as np
import pytest
import torch
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

import rlrec
from tests.core.recording.test_every_loop import replays

ARM = {"control_mode": "pd_ee_delta_pos"}


@rlrec.batched(tensors=True)
def pushing(observations, steps):
    """Moves behind the cube and pushes it to its goal, which often succeeds."""
    extra = observations["extra"]
    hand, cube, goal = extra["tcp_pose"][:, :3], extra["obj_pose"][:, :3], extra["goal_pos"]
    target = torch.where(
        steps[:, None] < 10, cube - torch.tensor([0.05, 0, 0]), goal + torch.tensor([0, 0, 0.02])
    )
    speed = (10 * (target - hand)).clip(-1, 1) * torch.where(steps[:, None] < 10, 1, 0.3)
    return torch.cat([speed, -torch.ones(len(hand), 1)], dim=1)


def assert_same(stored, tensors):
    if isinstance(stored, dict):
        for key in stored:
            assert_same(stored[key], tensors[key])
    else:
        np.testing.assert_array_equal(stored, tensors[0])


def assert_follows(episode, env):
    observation, _ = env.reset(seed=episode.seed, options={"reconfigure": True})
    for step in episode:
        assert_same(step.observation, observation)
        observation, reward, terminated, truncated, info = env.step(torch.tensor(step.action)[None])
        assert (step.reward, step.terminated, step.truncated) == (reward, terminated, truncated)
        assert step.info.keys() == info.keys()
        assert_same(step.info, info)
    assert_same(episode.final_observation, observation)


def test_cameras_are_those_of_a_plain_loop(tmp_path):
    options = {"episodes": 2, "max_episode_steps": 4, "env_args": {"obs_mode": "rgbd"}}
    dataset = rlrec.collect("maniskill/PickCube-v1", tmp_path / "a.h5", **options)
    with gymnasium.make("PickCube-v1", obs_mode="rgbd", max_episode_steps=4) as env:
        assert_follows(dataset[1], env)
    camera = dataset[1].observations["sensor_data"]["base_camera"]
    assert (
        camera["rgb"].shape == (4, 128, 128, 3)
        and camera["rgb"].std() > 10
        and camera["depth"].any()
    )
    assert dataset.manifest["sources"][0]["fps"] == 20


def test_a_search_for_successes_with_a_policy_on_tensors(tmp_path):
    options = {"policy": pushing, "env_args": {"obs_mode": "state_dict", **ARM}, "episodes": 2}
    dataset = rlrec.collect(
        "maniskill/PushCube-v1", tmp_path / "a.h5", success=True, max_attempts=9, **options
    )
    with gymnasium.make("PushCube-v1", obs_mode="state_dict", **ARM) as env:
        assert_follows(dataset[1], env)
    assert all(each.terminateds[-1] and each.infos["success"][-1] for each in dataset)
    assert replays(dataset) == 2


def test_recorder_takes_the_final_observations_of_the_vector_wrapper(tmp_path):
    firsts, finals, inner = [], [], gymnasium.make("PickCube-v1", max_episode_steps=3)
    with rlrec.Recorder(ManiSkillVectorEnv(inner, record_metrics=True), tmp_path / "a.h5") as env:
        firsts.append(env.reset(seed=0)[0].clone())
        for _ in range(7):
            observations, *_, info = env.step(torch.rand(1, 8))
            if "final_observation" in info:
                firsts.append(observations.clone())
                finals.append(info["final_observation"])
    dataset = rlrec.open(tmp_path / "a.h5")
    assert dataset.lengths.tolist() == [3, 3, 1]
    for episode, first, final in zip(dataset, firsts, finals):
        assert_same(episode.observations[0], first)
        assert_same(episode.final_observation, final)
        assert episode.infos["elapsed_steps"].tolist() == [1, 2, 3]
        assert episode.reset_info["elapsed_steps"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_envs": 4}, "use --workers"), ({"pixels": True}, "obs_mode=rgb records")],
)
def test_a_mistake_gets_one_clear_message(tmp_path, options, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect("maniskill/PickCube-v1", tmp_path / "a.h5", episodes=1, **options)


def test_the_families_are_listed():
    ids = {each["id"] for each in rlrec.list_envs()["envs"]}
    assert {"maniskill/PushCube-v1", "mjlab/Mjlab-Cartpole-Swingup"} <= ids
