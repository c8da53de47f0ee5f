"""The random policy, the heuristics, and users' scripts."""

import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.support.envs import Walk, walk


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("CartPole-v1", 499),
        ("MountainCar-v0", -115),
        ("MountainCarContinuous-v0", 90),
        ("Acrobot-v1", -90),
        ("Pendulum-v1", -200),
    ],
)
def test_heuristics_do_well(name, least, tmp_path):
    dataset = rlrec.collect(name, tmp_path / "a.h5", episodes=30, policy="heuristic", strict=True)
    assert dataset.returns.mean() > least


def test_random_honours_the_mask_and_gives_its_log_probability(tmp_path):
    for episode in rlrec.collect("Taxi", tmp_path / "a.h5", episodes=3):
        masks = np.vstack([episode.reset_info["action_mask"], episode.infos["action_mask"][:-1]])
        assert masks[np.arange(len(episode)), episode.actions].all()
        np.testing.assert_allclose(
            episode.log_probs, -np.log(masks.sum(axis=1, dtype=int)), atol=1e-6
        )


def test_random_is_uniform(tmp_path):
    def actions(space):
        env = walk(action_space=space)
        return rlrec.collect(env, tmp_path / "a.h5", steps=6000, overwrite=True).column("actions")

    counts = np.bincount(actions(spaces.Discrete(3, start=1)))
    assert counts[0] == 0 and np.abs(counts[1:] - 2000).max() < 150
    drawn = actions(spaces.Box(np.float32([-1, 10]), np.float32([1, 20])))
    quartiles = np.quantile(drawn, [0, 0.25, 0.5, 1], axis=0).T
    np.testing.assert_allclose(
        quartiles, [[-1, -0.5, 0, 1], [10, 12.5, 15, 20]], rtol=0.02, atol=0.05
    )


def test_a_script_can_ask_for_things_and_give_more(out):
    def act(observation, info, rng, step, state, action_space, observation_space):
        assert observation in observation_space and info == {"t": step}
        state["total"] = state.get("total", 0) + 1
        extras = {"count": state["total"], "q": np.full(3, rng.random())}
        return rlrec.Decision(action_space.sample(), log_prob=-1.5, value=step, extras=extras)

    env = walk(3, info=lambda self: {"t": self.t})
    dataset = rlrec.collect(env, out, episodes=9, policy=act)
    episode = dataset[8]
    assert episode.extras["count"].tolist() == [1, 2, 3]
    assert (episode.values.tolist(), episode.values.dtype) == ([0, 1, 2], np.float32)
    assert episode.log_probs.tolist() == [-1.5] * 3
    batched = rlrec.collect(env, out.with_stem("b"), episodes=9, policy=act, num_envs=4)
    assert batched.digest == dataset.digest
    np.testing.assert_array_equal(batched.column("extras/q"), dataset.column("extras/q"))


@pytest.mark.parametrize("name", ["Fresh", "Resets", "Fresh(start=0)"])
def test_a_class_in_a_file_starts_each_episode_anew(name, tmp_path):
    (tmp_path / "beside.py").write_text("ACTIONS = 3\n")
    (tmp_path / "agent.py").write_text(
        "from beside import ACTIONS\n"
        "class Fresh:\n"
        "    def __init__(self, start=0): self.count = start\n"
        "    def act(self, observation):\n"
        "        self.count += 1\n"
        "        return self.count % ACTIONS\n"
        "class Resets(Fresh):\n"
        "    def reset(self, rng): self.count = 0\n"
    )
    policy = f"{tmp_path}/agent.py:{name}"
    dataset = rlrec.collect(walk(4), tmp_path / "a.h5", episodes=5, policy=policy, num_envs=2)
    assert dataset.column("actions").tolist() == [1, 2, 0, 1] * 5
    assert dataset[0].log_probs is None


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda observation, inof: 0, "asks for 'inof'.*Did you mean info"),
        (lambda: 0, "observation as its first argument"),
        ("heuristic", "no heuristic for"),
        ("tests.support.envs:ANY", "neither a function nor a class"),
    ],
)
def test_a_policy_that_cannot_be_used(policy, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=1, policy=policy)


def test_a_policy_that_raises_in_a_batch_costs_only_its_own_episode(tmp_path):
    def act(observation):
        assert observation[1] > 0.05
        return 0

    def record(name, **options):
        with pytest.warns(rlrec.RlrecWarning, match="Skipped episode"):
            return rlrec.collect(
                Walk, tmp_path / name, episodes=30, policy=act, max_failures=30, **options
            )

    alone, batched = record("a.h5"), record("b.h5", num_envs=5)
    assert 10 < len(alone) < 30 and alone.digest == batched.digest
    assert alone.manifest["run"]["failures"] == batched.manifest["run"]["failures"]


class DrawsOnce:
    def __init__(self, rng, action_space):
        self.rng, self.out = rng, np.zeros(1, np.float32)
        self.weight = np.random.random() + rng.random() + action_space.sample()[0]

    def reset(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        self.out[:] = np.sin(self.weight * self.count + self.rng.random())
        return self.out


class Counter:
    def reset(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        return np.float32([np.sin(self.count)])


def reuses_its_buffer(observation, out=np.zeros(1, np.float32)):  # noqa: B008
    out[:] = observation[0]
    return out


@pytest.mark.parametrize("policy", [DrawsOnce, Counter(), reuses_its_buffer])
def test_a_script_with_state_gives_one_digest_for_any_batch_and_sitting(policy, tmp_path):
    options = {"policy": policy, "max_episode_steps": 9, "resume": True}
    whole = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", episodes=6, **options)
    for count in (2, 6):
        pieces = rlrec.collect(
            "Pendulum-v1", tmp_path / "b.h5", episodes=count, num_envs=3, **options
        )
    assert pieces.digest == whole.digest


def test_a_script_that_exits_when_imported(tmp_path):
    (tmp_path / "agent.py").write_text("raise SystemExit(0)")
    with pytest.raises(rlrec.RlrecError, match="exits when it is imported"):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=1, policy=f"{tmp_path}/agent.py:act")
