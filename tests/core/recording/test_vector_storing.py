"""A batched simulator's episodes are stored alike, wherever their steps and infos wait."""

import threading

import gymnasium
import numpy as np
import pytest

import rlrec
from rlrec.recording import packing_thread
from rlrec.recording.vector import buffer
from tests.support import plain

LANES = 5


class Counting(gymnasium.vector.VectorEnv):
    """Shows its lane and the number of the call. Lane i resets in every (3 + 9i)th step."""

    single_action_space = gymnasium.spaces.Discrete(2)
    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012

    def __init__(self, num_envs=LANES, change=lambda infos, call: infos, width=2):
        self.num_envs, self.change, self.lanes = num_envs, change, np.arange(num_envs)
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (width,))

    def shown(self):
        shown = np.zeros((self.num_envs, *self.single_observation_space.shape), np.float32)
        shown[:, 0], shown[:, 1] = self.lanes, self.calls
        return shown

    def reset(self, *, seed=None, options=None):
        self.calls = 0
        return self.shown(), {"level": self.lanes}

    def step(self, actions):
        self.calls += 1
        ended = self.calls % (3 + 9 * self.lanes) == 0
        calls = np.full(self.num_envs, self.calls, np.int16)
        infos = {"call": calls, "level": self.lanes + self.calls}
        if ended.any():
            infos |= {"final_obs": -self.shown(), "final_info": {"call": -calls}}
            infos |= {"_final_obs": ended, "_final_info": ended, "_call": ~ended}
        infos = self.change(infos, self.calls)
        return self.shown(), calls * 0.5, ended, np.zeros_like(ended), infos


def record(env, path, **options):
    rlrec.collect(lambda num_envs: env, path, episodes=40, vector=True, num_envs=LANES, **options)
    return plain.read(path)


def assert_same_columns(found, expected):
    assert found.keys() == expected.keys()
    for path, values in expected.items():
        np.testing.assert_array_equal(found[path], values, strict=True, err_msg=path)


def assert_whole(episode):
    lane, first = episode.observations[0, :2].astype(int)
    calls = np.arange(first, first + len(episode))
    assert episode.observations[:, :2].tolist() == [[lane, call] for call in calls]
    assert episode.rewards.tolist() == ((calls + 1) / 2).tolist()
    assert first % (3 + 9 * lane) == 0 and (episode.unfinished or len(episode) == 3 + 9 * lane)


def leave_little_room(monkeypatch, lanes_in_pieces, width=2):
    monkeypatch.setattr(buffer, "HELD_LANE_BYTES", 6 * (4 * width + 40))
    monkeypatch.setattr(buffer, "BATCH_BYTES", 25 * (4 * width + 40))
    monkeypatch.setattr(buffer, "MAX_LANES_IN_PIECES", lanes_in_pieces)


def at_ends(infos, **more):
    return infos | more if "final_obs" in infos else infos


def without(infos, *keys):
    return {key: each for key, each in infos.items() if key.lstrip("_") not in keys}


CHANGES = [
    lambda infos, call: infos,
    lambda infos, call: without(infos, "final_info"),
    lambda infos, call: without(infos, "call", "level", "final_info"),
    lambda infos, call: at_ends(infos, final_info={"call": np.full(LANES, 0.5)}),
    lambda infos, call: at_ends(infos, final_info={"call": {"inner": np.ones(LANES)}}),
    lambda infos, call: at_ends(
        infos, episode={"r": np.ones(LANES)}, _episode=~infos.get("_call", np.ones(LANES, bool))
    ),
    lambda infos, call: infos | ({"late": np.arange(LANES)} if call in range(20, 26) else {}),
    lambda infos, call: infos | ({"level": np.array(list("abcde"))} if call == 20 else {}),
]


@pytest.mark.parametrize("change", CHANGES)
def test_same_step_infos_are_stored_like_a_dict_for_each_lane(change, tmp_path):
    def of_lane(infos, lane):
        return {
            key: of_lane(each, lane) if isinstance(each, dict) else each[lane]
            for key, each in infos.items()
            if key[0] != "_" and infos.get(f"_{key}", [True] * LANES)[lane]
        }

    def listed(infos, call):
        return [of_lane(change(infos, call), lane) for lane in range(LANES)]

    expected = record(Counting(change=listed), tmp_path / "listed.h5")
    assert_same_columns(record(Counting(change=change), tmp_path / "arrays.h5"), expected)


@pytest.mark.parametrize("lanes_in_pieces", [0, LANES])
@pytest.mark.parametrize(("change", "width"), [(CHANGES[0], 2), (CHANGES[6], 2), (CHANGES[0], 999)])
def test_episodes_that_outgrow_the_memory(lanes_in_pieces, change, width, monkeypatch, tmp_path):
    expected = record(Counting(change=change, width=width), tmp_path / "roomy.h5")
    leave_little_room(monkeypatch, lanes_in_pieces, width)
    found = record(Counting(change=change, width=width), tmp_path / "tight.h5")
    assert_same_columns(found, expected)
    for episode in rlrec.open(tmp_path / "tight.h5"):
        assert_whole(episode)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["roomy.h5", "tight.h5"]


def test_one_step_with_large_infos_sends_no_episode_to_disk(monkeypatch, tmp_path):
    def change(infos, call):
        return infos | ({"note": np.array(["x" * 100] * LANES)} if call == 20 else {})

    monkeypatch.setattr(buffer, "HELD_LANE_BYTES", 10_000)
    monkeypatch.setattr(buffer.VectorBuffer, "_move_out", lambda *_: pytest.fail("no room"))
    record(Counting(change=change), tmp_path / "a.h5")


def test_a_recorder_keeps_no_episode_with_a_refused_piece(monkeypatch, tmp_path):
    class Spoiled(Counting):
        def shown(self):
            shown = super().shown().astype(object)
            shown[4, 0] = "bad" if self.calls == 10 else 4
            return shown

    leave_little_room(monkeypatch, LANES)
    monkeypatch.setattr(buffer, "HELD_LANE_BYTES", 1000)
    with rlrec.Recorder(Spoiled(), tmp_path / "a.h5") as env:
        env.reset()
        with pytest.raises(rlrec.RlrecError, match="Episode 4, step 10"):
            for _ in range(38):
                env.step(np.zeros(LANES, int))
    dataset = rlrec.open(tmp_path / "a.h5")
    assert rlrec.verify(dataset.path)["ok"] and len(dataset) > 3
    for episode in dataset:
        assert_whole(episode)
        assert episode.observations[0, 0] != 4


def test_rewards_that_change_their_shape_are_refused(tmp_path):
    class Changing(Counting):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards[:, None] if self.calls == 9 else rewards, *rest

    with pytest.raises(rlrec.RlrecError, match=r"rewards has shape \(5, 1\), and earlier"):
        record(Changing(), tmp_path / "a.h5")


def test_on_two_cores_the_loop_goes_on_during_a_flush(monkeypatch):
    monkeypatch.setattr(packing_thread, "thread_count", lambda: 2)
    has_gone_on, seen = threading.Event(), []
    thread = packing_thread.PackingThread(lambda: seen.append(has_gone_on.wait(60)))
    thread.start_flush()
    has_gone_on.set()
    thread.close(None)
    assert seen[0]
