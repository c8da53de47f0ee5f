"""What is stored is what a plain loop sees."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.support import plain
from tests.support.envs import Chatty, Walk, walk


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi", "FrozenLake-v1"]
)
def test_equals_a_plain_loop(name, out):
    rlrec.collect(name, out, episodes=6)
    plain.assert_matches_a_plain_loop(
        out, gymnasium.make(rlrec.open(out).manifest["sources"][0]["recipe"]["env"])
    )


@pytest.mark.parametrize("compression", ["gzip", "none", None])
def test_each_compression_is_plain_to_read(compression, out):
    rlrec.collect(Chatty, out, steps=1500, compression=compression)
    plain.assert_matches_a_plain_loop(out, Chatty())


def test_an_episode_of_many_stretches(out):
    rlrec.collect(Chatty, out, episodes=2, env_args={"length": 2500})
    plain.assert_matches_a_plain_loop(out, Chatty(2500))


def test_arguments_options_and_wrappers(out):
    rlrec.collect(
        "CartPole-v1", out, episodes=3, env_args={"sutton_barto_reward": True},
        reset_options={"low": 0.1, "high": 0.1}, max_episode_steps=5,
        wrappers=["gymnasium.wrappers:ClipReward(min_reward=0.5, max_reward=1)"],
    )  # fmt: skip
    arrays = plain.read(out)
    assert (arrays["observations"][0] == np.float32(0.1)).all()
    assert set(arrays["rewards"]) == {0.5}
    assert arrays["episodes/lengths"].max() == 5


def test_steps_are_exact_and_the_last_episode_is_cut(out):
    dataset = rlrec.collect("Pendulum-v1", out, steps=450)
    assert dataset.lengths.tolist() == [200, 200, 50]
    assert [episode.unfinished for episode in dataset] == [False, False, True]
    assert rlrec.inspect(out)["lengths"]["min"] == 200
    plain.assert_matches_a_plain_loop(out, gymnasium.make("Pendulum-v1"))


def test_an_episode_of_one_step_keeps_both_observations(out):
    episode = rlrec.collect(walk(1), out, episodes=2)[1]
    assert (episode.observations[0, 0], episode.next_observations[0, 0]) == (0, 1)


def test_ending_on_the_step_of_the_cap_sets_both_flags(out):
    episode = rlrec.collect(walk(4), out, episodes=1, max_episode_steps=4)[0]
    assert episode.terminateds.tolist() == episode.truncateds.tolist() == [False] * 3 + [True]


def test_the_cap_can_pass_the_limit_in_the_spec_or_lift_it(tmp_path):
    for cap, expected in ((300, [300, 200]), (0, [500])):
        dataset = rlrec.collect(
            "Pendulum-v1", tmp_path / f"{cap}.h5", steps=500, max_episode_steps=cap
        )
        assert dataset.lengths.tolist() == expected


def test_the_safety_cap_bites_with_a_notice_unless_lifted(tmp_path):
    with pytest.warns(rlrec.RlrecWarning, match="safety cap of 100,000"):
        capped = rlrec.collect(walk(100_005), tmp_path / "a.h5", episodes=1)
    assert (capped.steps, capped[0][-1].truncated, capped[0].unfinished) == (100_000, True, False)
    lifted = rlrec.collect(walk(100_005), tmp_path / "b.h5", episodes=1, max_episode_steps=0)
    assert lifted.steps == 100_005


def test_reused_buffers_and_changed_actions_are_copied(out):
    class Reuses(Walk):
        action_space = spaces.Box(1, 2, (2,))
        buffer, shared = np.zeros(2), {"list": [0], "array": np.zeros(1)}

        def step(self, action):
            action[:] = 0
            return super().step(action)

        def observe(self):
            self.buffer[:] = super().observe()
            return self.buffer

        def reward(self):
            return self.buffer

        def info(self):
            self.shared["list"][0] = self.shared["array"][0] = self.t
            return self.shared

    def vandal(observation, info):
        observation[:] = -1
        return np.float32([1.5, 1.5])

    episode = rlrec.collect(lambda: Reuses(3), out, episodes=1, policy=vandal)[0]
    assert episode.observations[:, 0].tolist() == [0, 1, 2]
    assert (episode.actions == 1.5).all()
    assert episode.rewards.shape == (3, 2)
    for column in (episode.rewards, episode.infos["list"], episode.infos["array"]):
        assert column[:, 0].tolist() == [1, 2, 3]
    assert episode.total_reward[0] == 6


def test_a_late_info_key_is_masked(out):
    def info(self):
        return {} if self.t == 0 else {"a": 1} | ({"late": 2.5} if self.t == 3 else {})

    rlrec.collect(walk(3, info=info), out, episodes=1)
    arrays = plain.read(out)
    assert arrays["infos/a"].tolist() == [1, 1, 1]
    assert arrays["masks/infos/late"].tolist() == [False, False, True]
    assert [path for path in arrays if "masks" in path or "reset_infos" in path] == [
        "masks/infos/late"
    ]
    assert rlrec.open(out)[0].infos["late"].tolist() == [None, None, 2.5]


def test_an_int_that_turns_float_late_and_after_a_resume(out):
    def value(self):
        return 0.7 if self.t > 9000 else 0

    env = walk(9001, reward=value, info=lambda self: {"x": value(self)})
    rlrec.collect(env, out, steps=9000)
    assert plain.read(out)["infos/x"].dtype == np.int64
    rlrec.collect(env, out, steps=9001, resume=True)
    arrays = plain.read(out)
    assert arrays["rewards"][-2:].tolist() == arrays["infos/x"][-2:].tolist() == [0, 0.7]


def test_awkward_keys_and_text_come_back(out):
    keys = [
        "",
        ".",
        "..",
        "a/b",
        "a",
        "A",
        "a\\b",
        "zarr.json",
        "x\0y",
        "%",
        "%2F",
        "__x",
        "é" * 300,
    ]
    info = {key: index for index, key in enumerate([*keys, 7, "7", (1, 2), None])}
    info |= {"text": "a\0b\ud800", "TimeLimit.truncated": False}
    dataset = rlrec.collect(walk(2, info=lambda self: info), out, episodes=1)
    assert dataset[0][1].info == dataset[0].reset_info == info
    names = [path for path in plain.read(out) if path.startswith("infos/")]
    assert len({name.casefold() for name in names}) == len(info)
    assert {"infos/a", "infos/7", "infos/TimeLimit.truncated"} <= set(names)


def test_no_info_stops_a_run(out):
    class Rude:
        def __repr__(self):
            raise RuntimeError

    loop = {}
    loop["again"] = loop

    def info(self):
        many = {f"k{self.t}-{i}": i for i in range(600)}
        return {"object": range(3), "rude": Rude(), "loop": loop, "huge": 10**30, "many": many}

    with pytest.warns(rlrec.RlrecWarning) as caught:
        step = rlrec.collect(walk(3, info=info), out, episodes=1)[0][2]
    assert sum("repr" in str(each.message) for each in caught) == 1
    assert (step.info["object"], step.info["huge"]) == ("range(0, 3)", 10**30)
    assert step.info["many"]["k3-599"] == 599


def test_one_very_long_text_among_many_short_ones(out):
    def info(self):
        return {"log": "x" * 200_000 if self.t == 7 else ""}

    rlrec.collect(walk(2000, info=info), out, episodes=1)
    assert len(plain.read(out)["infos/log"][6]) == 200_002
    assert rlrec.open(out)[0].infos["log"][5:7].tolist() == ["", "x" * 200_000]


def test_floats_in_a_uint8_space_are_kept_with_one_warning(out):
    env = walk(
        observation_space=spaces.Box(0, 255, (2,), np.uint8),
        observe=lambda self: self.np_random.random(2),
    )
    with pytest.warns(rlrec.RlrecWarning, match="uint8 cannot hold") as caught:
        rlrec.collect(env, out, episodes=30)
    assert len(caught) == 1
    plain.assert_matches_a_plain_loop(out, env())


def test_whole_floats_take_the_dtype_of_their_space(out):
    env = walk(
        observation_space=spaces.Box(0, 99, (2,), np.uint8),
        observe=lambda self: np.array([self.t, 1.0]),
    )
    assert rlrec.collect(env, out, episodes=3)[0].observations.dtype == np.uint8


def test_no_infos_still_masks_actions(out):
    dataset = rlrec.collect("Taxi", out, episodes=2, infos=False)
    assert not [path for path in dataset.columns if "infos" in path]
    assert -10 not in dataset.column("rewards")  # the penalty for a forbidden pick-up


@pytest.mark.parametrize(
    ("info", "stored"), [(None, {}), ("done", {"info": "done"}), (np.ones(1), {"info": 1})]
)
def test_an_info_that_is_no_dict(info, stored, tmp_path):
    episode = rlrec.collect(walk(2, info=lambda self: info), tmp_path / "a.h5", episodes=1)[0]
    assert episode.reset_info == episode[1].info == stored
