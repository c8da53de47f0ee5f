"""`replay` gives what a recording with its settings would have given."""

import gymnasium
import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.envs import Goal, Steered
from tests.support.shell import ENVS, committed, run, run_json, start, wait_until

GOAL = f"{ENVS}:Goal"


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


@pytest.mark.parametrize(
    "recipe",
    [
        {"episodes": 12, "success": True, "end_on_success": 1, "task": "win"},
        {"steps": 50, "max_episode_steps": 7, "epsilon": 0.5, "policy": lambda observation: 1},
        {"episodes": 6, "sweep": {"length": [2, 3]}},
    ],
    ids=["search", "steps", "sweep"],
)
@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.slow
def test_it_equals_a_recording(recipe, workers, tmp_path):
    out = tmp_path / ("out.zarr" if workers else "out.h5")
    changes = {"pixels": True, "pixel_size": "2", "wrappers": [doubled]}
    source = rlrec.collect(GOAL, tmp_path / "in.h5", **recipe, meta={"by": "test"})
    replayed = rlrec.replay(source, out, **changes, trust_code=True, workers=workers)
    recorded = rlrec.collect(GOAL, tmp_path / "direct.h5", **recipe, **changes)
    plain.assert_same_arrays(out, recorded.path)
    assert replayed.meta == {"by": "test"} and replayed.digest == recorded.digest
    assert replayed.manifest["history"][-1]["inputs"][0]["digest"] == source.digest
    assert rlrec.verify(replayed, replay=True, trust_code=True)["problems"] == []


def test_frames_are_replaced(tmp_path):
    source = rlrec.collect(GOAL, tmp_path / "in.h5", episodes=3, pixels=True)
    smaller = rlrec.replay(source, tmp_path / "a.h5", pixel_size="2", trust_code=True)
    assert smaller[0].observations["pixels"].shape[1:] == (2, 2, 3)
    np.testing.assert_array_equal(smaller[2].observations["state"], source[2].observations["state"])


def test_actions_of_another_dtype(tmp_path):
    class Rounding(Steered):
        def step(self, action):
            return super().step(action / 3)

    gymnasium.register("Rounding-v0", Rounding)
    options = {"episodes": 3, "policy": lambda observation: np.array([0.5, 0.25])}
    source = rlrec.collect("Rounding-v0", tmp_path / "in.h5", **options)
    assert rlrec.replay(source, tmp_path / "a.h5").digest == source.digest


@pytest.mark.parametrize("workers", [None, 2])
def test_it_stops_where_an_episode_diverges(workers, tmp_path):
    class Changing(Goal):
        def reward(self):
            return super().reward() + (self.t == 3 and (tmp_path / "changed").exists())

    gymnasium.register(name := f"Changing-v{workers or 0}", Changing)
    source = rlrec.collect(name, tmp_path / "in.h5", episodes=4, env_args={"length": 4})
    (tmp_path / "changed").touch()
    with pytest.raises(rlrec.RlrecError, match=r"diverges at step 2: rewards holds 0\.3"):
        rlrec.replay(source, tmp_path / "a.h5", workers=workers)
    assert not (tmp_path / "a.h5").exists()


@pytest.mark.slow
def test_it_resumes_after_a_kill(tmp_path):
    source = rlrec.collect(GOAL, tmp_path / "in.h5", episodes=50, env_args={"pause": 0.01})
    job = ["replay", source.path, "-o", tmp_path / "a.h5", "--pixels", "--trust-code"]
    with start(*job) as process:
        wait_until(lambda: committed(tmp_path / "a.h5"))
        process.kill()
    assert not rlrec.open(tmp_path / "a.h5").complete
    recorded = rlrec.collect(Goal, tmp_path / "b.h5", episodes=50, pixels=True)
    for _ in range(2):
        assert run_json(*job, "--resume")["digest"] == recorded.digest
    assert "no replay of this input" in run(*job, "--resume", "--pixel-size", 2, status=1).stderr


def test_what_is_refused(tmp_path):
    source = rlrec.collect(GOAL, tmp_path / "in.h5", episodes=2)
    with pytest.raises(rlrec.RlrecError, match="--trust-code"):
        rlrec.replay(source, tmp_path / "a.h5")
    with pytest.raises(rlrec.RlrecError, match="input"):
        rlrec.replay(source, source.path, overwrite=True, trust_code=True)
    with pytest.raises(rlrec.RlrecError, match="--camera is for MuJoCo"):
        rlrec.replay(source, tmp_path / "a.h5", cameras="top", trust_code=True)
    batched = rlrec.collect("CartPole-v1", tmp_path / "v.h5", episodes=2, vector=True)
    with pytest.raises(rlrec.UsageError, match="A replay can add no wrapper"):
        rlrec.replay(batched, tmp_path / "a.h5", pixels=True)
