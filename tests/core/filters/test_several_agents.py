"""Filters apply to each of several agents, in the steps that it is present in."""

import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.games import SHIFTS, Shifts, assert_filters_like_a_plain_loop, last_three
from tests.support.shell import run

GAME = "tests.support.games:shifts"
FILTERS = ["flatten", "stack:3", "scale-rewards:2,shift=1", "scale-actions"]


class Running(rlrec.Filter):
    def __init__(self):
        self.total = 0.0

    def reward(self, reward):
        self.total += reward
        return self.total


class Deltas(rlrec.Filter):
    restores_exactly = True
    last = 0

    def action(self, action):
        delta, self.last = action - self.last, action
        return delta

    def restore_action(self, action):
        self.last = self.last + action
        return self.last


def record(path, **options):
    return rlrec.collect(GAME, path, **{"episodes": 3, **options})


def flat_and_stacked(life):
    return last_three([np.append(np.eye(3)[each["mood"] - 1], each["place"]) for each in life])


@pytest.fixture(params=[False, True], ids=["plain", "greets"])
def arguments(request):
    return {"greets": request.param}


def test_recording_matches_a_plain_loop(tmp_path, out, arguments):
    raw = record(tmp_path / "raw.h5", env_args=arguments)
    dataset = record(out, env_args=arguments, filters=FILTERS)
    game = Shifts(**arguments)
    assert_filters_like_a_plain_loop(out, raw.path, game, flat_and_stacked, lambda r: 2 * r + 1)
    arrays, before = plain.read(out), plain.read(raw.path)
    assert {p for p in arrays if "masks/actions" in p} == {
        "masks/actions/early",
        "masks/actions/late",
    }
    joint = 0
    for agent, reach in {"steady": 2, "early": 2, "late": 4}.items():
        np.testing.assert_equal(arrays[f"actions/{agent}"], before[f"actions/{agent}"] / reach)
        acted = before.get(f"masks/actions/{agent}", np.ones(dataset.steps, bool))
        np.testing.assert_allclose(arrays[f"extras/{agent}/log_probs"], -np.log(2) * acted, 1e-6)
        joint = joint - np.log(2) * acted
    np.testing.assert_allclose(arrays["log_probs"], joint, 1e-6)


@pytest.mark.parametrize("block_rows", [1, 4, 1000])
def test_a_stored_dataset_is_filtered_alike(tmp_path, monkeypatch, arguments, block_rows):
    options = {"env_args": arguments}
    raw, filters = record(tmp_path / "raw.h5", **options), [*FILTERS, f"{__file__}:Running"]
    recorded = record(tmp_path / "recorded.h5", filters=filters, **options)
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", block_rows)
    later = rlrec.transform(raw, tmp_path / "later.h5", filters=filters)
    plain.assert_same_arrays(later.path, recorded.path)
    report = rlrec.verify(later, replay=True, trust_code=True)
    assert report["problems"] + report["warnings"] == []


@pytest.mark.parametrize("agent", SHIFTS)
def test_filtering_and_choosing_an_agent_commute(tmp_path, arguments, agent):
    filters = [*FILTERS, f"{__file__}:Running", f"{__file__}:Deltas"]
    raw = record(tmp_path / "raw.h5", env_args=arguments)
    first = rlrec.select(raw, tmp_path / "a.h5", agent=agent, filters=filters)
    whole = rlrec.transform(raw, tmp_path / "whole.h5", filters=filters)
    assert rlrec.select(whole, tmp_path / "b.h5", agent=agent).digest == first.digest


@pytest.mark.parametrize("filters", [FILTERS, [f"{__file__}:Running"]], ids=["built in", "own"])
def test_make_env_shows_what_was_stored(tmp_path, arguments, filters):
    dataset = record(tmp_path / "a.h5", env_args=arguments, filters=[*filters, "drop-infos:twice"])
    env = dataset.make_env(trust_code=True)
    assert env.observation_space == dataset.observation_space
    for episode in dataset:
        np.testing.assert_equal(env.reset(seed=episode.seed)[0], episode[0].observation)
        for t in range(len(episode)):
            observation, reward, _, _, info = env.step(episode[t].action)
            np.testing.assert_equal(observation, episode[t].next_observation)
            assert (reward, info["steady"]) == (episode[t].reward, {"t": t + 1})


def test_an_agent_that_never_joins(tmp_path):
    filters = [*FILTERS, "resize:2", "cast:float32"]
    dataset = record(tmp_path / "a.h5", filters=filters, max_episode_steps=3)
    arrays = plain.read(dataset.path)
    assert arrays["observations/late"].shape == (9, 2, 2)
    assert not arrays["masks/observations/late"].any() and not arrays["agents/late/rewards"].any()
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []


def test_each_agent_is_normalised_by_its_own_present_rows(tmp_path):
    raw = record(tmp_path / "raw.h5")
    dataset = rlrec.transform(raw, tmp_path / "a.h5", filters=["normalize"])
    for agent, own in dataset.column("observations").items():
        np.testing.assert_allclose(own["place"].mean(0), 0, atol=1e-5, err_msg=agent)
        np.testing.assert_allclose(own["place"].std(0), 1, atol=1e-5, err_msg=agent)
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []


def test_a_filter_can_be_limited_to_some_agents(tmp_path):
    filters = ["pick:place,agent=*y", "scale-rewards:0,agent=steady", "scale-rewards:0,agent=early"]
    arrays = plain.read(record(tmp_path / "a.h5", filters=filters).path)
    observed = {path for path in arrays if path.startswith("observations/")}
    assert observed == {f"observations/{p}" for p in ("steady", "early", "late/mood", "late/place")}
    assert arrays["rewards"].any()
    np.testing.assert_equal(arrays["rewards"], arrays["agents/late/rewards"])


@pytest.mark.parametrize(
    "spec, kept",
    [
        ("keep-infos:t", {"steady/t", "early/t", "late/t"}),
        ("keep-infos:late,early/t", {"early/t", "late/t", "late/twice"}),
        ("drop-infos:twice,early", {"steady/t", "late/t"}),
    ],
)
def test_the_keys_of_infos(tmp_path, spec, kept):
    arrays = plain.read(record(tmp_path / "a.h5", filters=[spec]).path)
    assert {path.removeprefix("infos/") for path in arrays if path.startswith("infos/")} == kept


def test_rendered_frames_beside_the_agents(tmp_path):
    filters = ["grey", "resize:4", "stack:2,key=pixels", "pick:place"]
    dataset = record(tmp_path / "a.h5", pixels=True, filters=filters)
    arrays = plain.read(dataset.path)
    assert arrays["observations/pixels"].shape == (42, 2, 4, 4)
    assert arrays["observations/state/late"].shape == (42, 3)
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []
    env = dataset.make_env(trust_code=True)
    np.testing.assert_equal(env.reset(seed=dataset[0].seed)[0], dataset[0][0].observation)


def test_an_agents_view_keeps_the_frames(tmp_path):
    dataset = record(tmp_path / "a.h5", pixels=True, filters=["pick:place"])
    for life in rlrec.select(dataset, tmp_path / "b.h5", agent="late"):
        assert life.observations["pixels"][:, 0, 0, 0].tolist() == list(range(5, 11))
        assert life.observations["state"][:, 0].astype(int).tolist() == list(range(5, 11))
        assert (
            life.final_observation["pixels"].max() == int(life.final_observation["state"][0]) == 11
        )


@pytest.mark.parametrize("spec", ["scale-actions", f"{__file__}:Deltas"], ids=["scaled", "deltas"])
def test_a_replay_undoes_the_filters_of_actions(tmp_path, spec):
    dataset = record(tmp_path / "a.h5", filters=[spec])
    options = {"trust_code": True, "filters": [spec]}
    again, raw = rlrec.replay(dataset, tmp_path / "b.h5", **options), record(tmp_path / "c.h5")
    assert dataset.digest != raw.digest
    with pytest.warns(rlrec.RlrecWarning, match="lacks the filters"):
        undone = rlrec.replay(dataset, tmp_path / "d.h5", trust_code=True)
    for path in ("log_probs", "actions/steady"):
        np.testing.assert_allclose(undone.column(path), raw.column(path), atol=1e-5)
        np.testing.assert_allclose(again.column(path), dataset.column(path), atol=1e-5)


@pytest.mark.parametrize(
    "env, spec, message",
    [
        (GAME, "stack:2,agent=lat", "There is no agent 'lat'"),
        (GAME, "stack:2,agent=late,agent=early", "Give agent= once"),
        (GAME, "normalize:mean=[0,0]", "for late: Statistics of shape (2,) do not fit"),
        (GAME, "drop-infos:t,agent=late", "write AGENT/KEY"),
        ("CartPole-v1", "stack:2,agent=late", "There is only one agent"),
    ],
)
def test_what_is_refused(tmp_path, env, spec, message):
    job = ["collect", env, "--episodes", 1, "--filter", spec, "-o", tmp_path / "a.h5"]
    assert message in run(*job, status=2).stderr
