"""Each option is part of the recipe: a resume keeps the digest, and refuses a change."""

import json

import h5py
import numpy as np
import pytest

import rlrec
from rlrec.base.errors import RlrecError
from rlrec.envs.filtered import FilteredEnv
from rlrec.envs.make import make_env
from rlrec.options.recipe import EnvSettings

FRAMES = {"pixels": True, "pixel_size": "24x24"}
CASES = {
    "preset": (
        "ALE/Breakout-v5",
        {"preset": "atari", "preset_args": {"fire": True}},
        {"preset_args": {"fire": False}},
    ),
    "pixels": ("Pendulum-v1", FRAMES, {"pixel_size": "32x32"}),
    "mujoco": ("Reacher-v5", {**FRAMES, "sim_state": True}, {"sim_state": False}),
    "repeat": ("Pendulum-v1", {"action_repeat": 3}, {"action_repeat": 2}),
    "filters": (
        "Pendulum-v1",
        {**FRAMES, "filters": ["grey", "stack:3", "scale-actions", "clip-rewards"]},
        {"filters": ["grey", "stack:3", "scale-actions", "clip-rewards:-2,2"]},
    ),
}


def digest(path):
    with h5py.File(path) as file:
        return json.loads(file.attrs["rlrec"])["digest"]


@pytest.mark.parametrize(("env", "options", "change"), CASES.values(), ids=CASES)
def test_resume(tmp_path, env, options, change):
    options = {**options, "max_episode_steps": 8}
    whole, resumed = tmp_path / "whole.h5", tmp_path / "resumed.h5"
    rlrec.collect(env, whole, steps=20, **options).close()
    rlrec.collect(env, resumed, steps=11, **options).close()
    (changed,) = change
    with pytest.raises(RlrecError, match=changed.removesuffix("s").replace("_", ".")):
        rlrec.collect(env, resumed, steps=20, resume=True, **options | change)
    rlrec.collect(env, resumed, steps=20, resume=True, **options).close()
    assert digest(resumed) == digest(whole)


def test_stored_columns_are_what_the_filtered_environment_shows(tmp_path):
    filters = ["grey", "stack:3", "scale-actions", "scale-rewards:0.1", "keep-infos:qpos"]
    options = {**FRAMES, "sim_state": True, "max_episode_steps": 6}
    rlrec.collect("Reacher-v5", tmp_path / "a.h5", episodes=2, filters=filters, **options).close()
    env = FilteredEnv(make_env(EnvSettings("Reacher-v5", **options)), filters)
    with env, h5py.File(tmp_path / "a.h5") as file:
        assert list(file["infos"]) == list(file["episodes/reset_infos"]) == ["qpos"]
        for episode, seed in enumerate(file["episodes/seeds"]):
            observation, _ = env.reset(seed=int(seed))
            for row in range(6 * episode, 6 * episode + 6):
                np.testing.assert_equal(row_of(file["observations"], row), observation)
                observation, reward, *_ = env.step(file["actions"][row])
                assert reward == file["rewards"][row]
            final = row_of(file["episodes/final_observations"], episode)
            np.testing.assert_equal(final, observation)


def row_of(group, index):
    return {key: column[index] for key, column in group.items()}
