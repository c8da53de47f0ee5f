"""Costs are a second reward: from the environment's step to a minibatch, a gate and an export."""

import copy
import itertools

import gymnasium
import h5py
import numpy as np
import pytest

import rlrec
from rlrec.base.wording import number
from rlrec.envs.agents import ParallelAgents
from rlrec.envs.make import make_env
from rlrec.options.recipe import EnvSettings
from tests.support.envs import Walk
from tests.support.games import Shifts
from tests.support.samples import first, place_of, samples_in
from tests.support.shell import run, run_json


def cost_at(t):
    return 0.25 * (t % 3)


class InInfo(Walk):
    def info(self):
        return {"cost": cost_at(self.t), "hazard": {"hit": np.bool_(self.t % 2)}, "in": [self.t]}


class SixValues(Walk):
    def step(self, action):
        observation, reward, *flags, info = super().step(action)
        return observation, reward, cost_at(self.t), *flags, info


gymnasium.register("SixValues-v0", SixValues, max_episode_steps=9)


def step_costs(episode, cost_at=cost_at):
    """Sums the costs of the environment's own steps, which the observations count."""
    counts = [*episode.observations[:, 0], episode.final_observation[0]]
    return [
        sum(cost_at(t + 1) for t in range(int(before), int(after)))
        for before, after in itertools.pairwise(counts)
    ]


def totals(dataset, **options):
    return np.array([sum(step_costs(episode, **options)) for episode in dataset])


@pytest.mark.parametrize("repeat", [1, 4])
@pytest.mark.parametrize(
    ("env", "options", "cost"),
    [
        (InInfo, {}, cost_at),
        (InInfo, {"cost_key": "hazard/hit"}, lambda t: t % 2),
        (InInfo, {"cost_key": "in"}, lambda t: t),
        (SixValues, {"num_envs": 3}, cost_at),
        ("SixValues-v0", {}, cost_at),
    ],
)
def test_costs_are_summed_as_rewards_are(env, options, cost, repeat, tmp_path):
    dataset = rlrec.collect(env, tmp_path / "a.h5", episodes=9, action_repeat=repeat, **options)
    expected = [step_costs(episode, cost_at=cost) for episode in dataset]
    for serving in ({}, {"serve": "stream", "memory": 1}):
        for sample in samples_in(
            dataset.transitions(16, n_step=2, discount=0.5, epochs=1, **serving)
        ):
            index, t = place_of(sample)
            now, following = [*expected[index], 0][t : t + 2]
            assert sample["costs"] == now + 0.5 * following
    for sample in samples_in(dataset.windows(16, 2, pad=True, epochs=1)):
        index, t = place_of(sample)
        assert sample["costs"].tolist() == [*expected[index], 0][t : t + 2]
    assert rlrec.inspect(dataset)["costs"]["mean"] == np.mean(list(map(sum, expected)))
    assert rlrec.verify(dataset, replay=True, trust_code=True)["ok"]


def test_a_recorder_stores_the_sixth_value_and_hands_it_on(tmp_path):
    with rlrec.Recorder(SixValues(2), tmp_path / "a.h5") as env:
        env.reset(seed=0)
        assert [env.step(0)[2] for _ in range(2)] == [0.25, 0.5]
    assert rlrec.open(tmp_path / "a.h5")[0].infos["cost"].tolist() == [0.25, 0.5]


@pytest.mark.parametrize("kind", [InInfo, SixValues])
def test_a_copy_of_the_environment_steps_only_itself(kind):
    env = make_env(EnvSettings(kind))
    env.reset(seed=0)
    assert copy.deepcopy(env).step(0)[-1]["cost"] == 0.25 and env.t == 0
    env.step(0)
    assert ("step" in vars(env)) == (kind is SixValues)


def test_each_agents_costs_are_summed(tmp_path):
    class Costly(Shifts):
        def step(self, actions):
            *results, infos = super().step(actions)
            return *results, {agent: info | {"cost": 1} for agent, info in infos.items()}

    def make():
        return ParallelAgents(Costly({"first": [(0, 8)], "second": [(0, 4)]}))

    dataset = rlrec.collect(make, tmp_path / "a.h5", episodes=1, action_repeat=3)
    for agent, costs in (("first", [3, 3, 2]), ("second", [3, 1])):
        (own,) = rlrec.select(dataset, tmp_path / f"{agent}.h5", agent=agent)
        assert own.infos["cost"].tolist() == costs


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return rlrec.collect(InInfo, tmp_path_factory.mktemp("costs") / "a.h5", episodes=30)


@pytest.mark.parametrize("workers", [None, 2])
def test_max_cost_keeps_the_same_episodes_in_collect_and_select(workers, dataset, tmp_path):
    seeds = dataset.seeds[totals(dataset) <= 0.75].tolist()
    assert rlrec.select(dataset, tmp_path / "b.h5", max_cost=0.75).seeds.tolist() == seeds
    kept = rlrec.collect(InInfo, tmp_path / "c.h5", episodes=5, max_cost=0.75, workers=workers)
    assert kept.seeds.tolist() == seeds[:5] != dataset.seeds[:5].tolist()


def test_each_source_has_its_own_cost_key_and_a_reader_can_name_another(dataset, tmp_path):
    sources = [{}, {"cost_key": "hazard/hit"}]
    mixed = rlrec.collect(InInfo, tmp_path / "a.h5", episodes=20, sources=sources, max_cost=1)
    own = np.where(
        mixed.column("episodes/sources"), totals(mixed, cost_at=lambda t: t % 2), totals(mixed)
    )
    assert own.max() == 1 and rlrec.inspect(mixed)["costs"]["mean"] == own.mean()
    hits = totals(dataset, cost_at=lambda t: t % 2)
    assert (
        run_json("inspect", dataset.path, "--cost-key", "hazard/hit")["costs"]["max"] == hits.max()
    )
    few = rlrec.select(dataset, tmp_path / "b.h5", max_cost=1, cost_key="hazard/hit")
    assert len(few) == (hits <= 1).sum()
    (batch,) = first(dataset.transitions(50, cost_key="hazard/hit"), 1)
    np.testing.assert_equal(batch["costs"], (batch["timesteps"] + 1) % 2)


@pytest.mark.slow
def test_the_gate_and_the_summaries(dataset, tmp_path):
    mean = totals(dataset).mean()
    run("verify", dataset.path, "--max-mean-cost", mean)
    failed = run("verify", dataset.path, "--max-mean-cost", mean - 0.01, status=1)
    assert "above --max-mean-cost" in failed.stdout
    assert f"costs        mean {number(mean)}," in run("inspect", dataset.path).stdout
    free = rlrec.collect(Walk, tmp_path / "free.h5", episodes=5)
    assert "cost" not in run("inspect", free.path).stdout.replace(str(tmp_path), "")
    assert "mean cost (95%)" in run("inspect", free.path, dataset.path).stdout


def test_a_step_without_a_cost_is_never_taken_for_a_safe_one(dataset, tmp_path):
    free = rlrec.collect(Walk, tmp_path / "free.h5", episodes=5)
    both = rlrec.open([dataset, free])
    (batch,) = first(both.transitions(500), 1)
    np.testing.assert_equal(np.isnan(batch["costs"]), batch["sources"] == 1)
    assert (
        rlrec.inspect(both)["unknown_costs"] == 5
        and "costs" not in first(free.transitions(1), 1)[0]
    )
    for each, lack in ((free, "reports no costs"), (both, "lacks the cost of some steps")):
        with pytest.raises(rlrec.UsageError, match=lack):
            rlrec.select(each, tmp_path / "b.h5", max_cost=9)
        with pytest.raises(rlrec.UsageError, match=lack):
            rlrec.verify(each, max_mean_cost=9)
    with pytest.raises(rlrec.RlrecError, match="reports no costs"):
        rlrec.collect(Walk, tmp_path / "c.h5", episodes=5, max_cost=9)
    with pytest.raises(rlrec.UsageError, match="no info 'cots'.*Did you mean cost"):
        rlrec.inspect(dataset, cost_key="cots")
    for options in ({"cost_key": "cots"}, {"sources": [{}, {"cost_key": "cots"}]}):
        with pytest.raises(rlrec.RlrecError, match="has no costs"):
            rlrec.collect(InInfo, tmp_path / "d.h5", episodes=2, overwrite=True, **options)
        assert len(rlrec.open(tmp_path / "d.h5")) == 2
    assert "costs is left out" in str(
        rlrec.export(both, tmp_path / "a.hdf5", format="d4rl")["notes"]
    )


def test_costs_that_a_repeat_did_not_sum_are_refused(tmp_path):
    dataset = rlrec.collect(InInfo, tmp_path / "a.h5", episodes=3, action_repeat=2)
    with pytest.raises(rlrec.UsageError, match="Record it again with --cost-key hazard/hit"):
        dataset.transitions(1, cost_key="hazard/hit")
    dataset._contents.manifest.sources[0]["versions"]["rlrec"] = "0.2.0"
    assert "costs" not in first(dataset.transitions(1), 1)[0]
    with pytest.raises(rlrec.UsageError, match="Before 0.3"):
        rlrec.select(dataset, tmp_path / "b.h5", max_cost=9)


def test_dsrls_array_is_written_and_read(dataset, tmp_path):
    expected = np.concatenate([step_costs(episode) for episode in dataset])
    rlrec.export(dataset, tmp_path / "ours.hdf5", format="d4rl")
    names = ["observations", "next_observations", "actions", "rewards", "costs"]
    names += ["terminals", "timeouts"]
    with h5py.File(tmp_path / "ours.hdf5") as ours, h5py.File(tmp_path / "dsrl.hdf5", "w") as dsrl:
        np.testing.assert_equal(ours["costs"][:], expected)
        dsrl.update({name: ours[name][:] for name in names})
    for name in ("ours", "dsrl"):
        imported = rlrec.import_dataset(tmp_path / f"{name}.hdf5", tmp_path / f"{name}.h5")
        assert rlrec.inspect(imported)["costs"] == rlrec.inspect(dataset)["costs"]
        rlrec.export(imported, tmp_path / f"{name}-again.hdf5", format="d4rl")
        with h5py.File(tmp_path / f"{name}-again.hdf5") as again:
            np.testing.assert_equal(again["costs"][:], expected)
    rlrec.export(tmp_path / "ours.h5", tmp_path / "t.hdf5", format="d4rl", cost_key="in")
    with h5py.File(tmp_path / "t.hdf5") as other:
        np.testing.assert_equal(other["costs"][:], dataset.column("infos/in")[:, 0])
