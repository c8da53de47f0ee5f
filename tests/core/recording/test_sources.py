"""Several sources in one run, tasks, and reset options for each episode."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import rlrec
from tests.support import plain
from tests.support.envs import Chatty, Goal, Walk
from tests.support.shell import ENVS, run, run_json

RECIPE = """
env = "Pendulum-v1"
max_episode_steps = 5
task = "swing up"
env_args = { g = 2.0 }
[[sources]]
weight = 3
policy = "heuristic"
action-noise = 0.1
[[sources]]
env-arg = { g = 9.0 }
task = "hang"
"""


@pytest.mark.slow
def test_a_recipe_of_sources(tmp_path):
    (tmp_path / "r.toml").write_text(RECIPE)
    job = ["collect", "--config", tmp_path / "r.toml", "--episodes", 8]
    found = run_json(*job, "-o", tmp_path / "a.h5")
    assert run_json(*job, "-o", tmp_path / "b.h5", "--workers", 2)["digest"] == found["digest"]
    assert [(s["episodes"], s["tasks"]) for s in found["sources"]] == [
        (6, ["swing up"]),
        (2, ["hang"]),
    ]
    for episode in rlrec.open(tmp_path / "a.h5"):
        env = gymnasium.make("Pendulum-v1", g=[2.0, 9.0][episode.source])
        env.reset(seed=episode.seed)
        np.testing.assert_array_equal(env.step(episode.actions[0])[0], episode.observations[1])
    shown = run("inspect", tmp_path / "a.h5").stdout
    assert "Pendulum-v1 (g=9.0)  hang" in shown and "action_noise=0.1" in shown


def test_a_mixture_is_a_special_case(tmp_path):
    options = {"env": "CartPole-v1", "episodes": 12, "max_episode_steps": 30}
    policies, weights = ["random", "heuristic"], [1, 2]
    mixed = rlrec.collect(output=tmp_path / "a.h5", policy=policies, weights=weights, **options)
    sources = [{"policy": each, "weight": weight} for each, weight in zip(policies, weights)]
    listed = rlrec.collect(output=tmp_path / "b.h5", sources=sources, **options)
    plain.assert_same_arrays(mixed.path, listed.path)


def test_a_sweep_has_each_combination(tmp_path):
    (tmp_path / "zero.py").write_text("def act(observation): return 0")
    job = ["collect", f"{ENVS}:Walk", "--sweep", "length=2,5", "--sweep", "epsilon=0,0.5"]
    job += ["--policy", f"{tmp_path}/zero.py:act"]
    found = run_json(*job, "--episodes-per-source", 3, "-o", tmp_path / "a.h5")
    assert [(s["steps"], s["recipe"].get("epsilon", 0)) for s in found["sources"]] == [
        (6, 0), (6, 0.5), (15, 0), (15, 0.5),
    ]  # fmt: skip
    for episode in rlrec.open(tmp_path / "a.h5"):
        assert len(episode) == [2, 2, 5, 5][episode.source]
        assert episode.actions.any() <= (episode.source in (1, 3))  # only epsilon departs from 0
    assert rlrec.open(tmp_path / "a.h5").column("actions").any()


COUNTED = [{"episodes": 7, "task": "a"}, {"episodes": 2, "env_args": {"length": 4}, "task": "b"}]


@pytest.mark.parametrize("conditions", [{}, {"success": True}], ids=list)
@pytest.mark.slow
def test_counts_of_their_own(conditions, out, tmp_path):
    def collect(path, sources=COUNTED, **options):
        return rlrec.collect(f"{ENVS}:Goal", path, sources=sources, **conditions, **options)

    whole = collect(tmp_path / "whole.h5")
    assert [episode.task for episode in whole].count("a") == 7 and len(whole) == 9
    rates = [source["success_rate"] for source in rlrec.inspect(whole)["sources"]]
    won = np.array([episode.infos["is_success"][-1] for episode in whole])
    assert rates == [won[whole.column("episodes/sources") == each].mean() for each in (0, 1)]
    collect(out, [each | {"episodes": 1} for each in COUNTED])
    plain.assert_same_arrays(collect(out, resume=True, workers=2).path, whole.path)
    shards = [collect(tmp_path / f"{i}.h5", shard=f"{i}/2") for i in range(2)]
    joined = rlrec.concat(shards, tmp_path / "joined.h5")
    assert len(set(joined.seeds.tolist())) == 9 and [e.task for e in joined].count("b") == 2
    if conditions:  # each shard searches on its own, so the episodes can be others
        assert all(episode.infos["is_success"][-1] for episode in [*whole, *joined])
    else:
        assert joined.digest == whole.digest
    for dataset in (whole, shards[1]):
        (tmp_path / "r.toml").write_text(rlrec.recipe_of(dataset))
        options = rlrec.read_recipe(tmp_path / "r.toml")
        assert rlrec.collect(output=out, overwrite=True, **options).digest == dataset.digest


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sources": [{"polcy": "random"}]}, "Did you mean policy"),
        ({"sources": [{"episodes": 1}, {"weight": 1}]}, "every source its own"),
        ({"sources": [{"episodes": 1}]}, "Drop --episodes"),
        ({"sources": [{}, {"env": "CartPole-v1"}]}, "The spaces differ"),
        ({"sources": [{"weight": 0}]}, "weight above 0"),
        ({"sweep": {"length": range(50), "pause": range(50)}}, "1,000 sources"),
        ({"task": "a", "task_from": "b"}, "either --task or"),
        ({"task_from": "mission"}, "no printable text under 'mission'"),
        ({"reset_options_from": lambda nmber: {}}, "Did you mean number"),
        ({"reset_options_from": lambda: 3}, "not a dict"),
    ],
)
def test_what_is_refused(options, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=3, **options)


def test_the_run_sizes_the_frames_that_its_sources_ask_for(tmp_path):
    options = {"episodes": 2, "pixel_size": "2"}
    dataset = rlrec.collect(Goal, tmp_path / "a.h5", sources=[{"pixels": True}] * 2, **options)
    assert dataset.observation_space["pixels"].shape == (2, 2, 3)
    with pytest.raises(rlrec.UsageError, match="Add --pixels"):
        rlrec.collect(Goal, tmp_path / "b.h5", **options)


def test_a_resume_takes_wider_bounds_only(tmp_path):
    env = type("Bounded", (Walk,), {"observation_space": Box(0, 20, (2,), np.float64)})
    rlrec.collect(env, tmp_path / "a.h5", episodes=2)
    env.observation_space = Box(0, 30, (2,), np.float64)
    assert (
        rlrec.collect(env, tmp_path / "a.h5", episodes=3, resume=True).observation_space.high[0]
        == 30
    )
    env.observation_space = Box(0, 20, (2,), np.float64)
    with pytest.raises(rlrec.RlrecError, match="spaces have changed"):
        rlrec.collect(env, tmp_path / "a.h5", episodes=4, resume=True)


def test_a_resume_with_another_source_is_refused(tmp_path):
    rlrec.collect(Walk, tmp_path / "a.h5", episodes=4, sweep={"length": [2, 3]})
    with pytest.raises(rlrec.RlrecError, match="source 1 was"):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=6, sweep={"length": [2, 4]}, resume=True)


def test_tasks_in_episodes_batches_and_selections(out, tmp_path):
    dataset = rlrec.collect(Walk, out, episodes=6, sources=[
        {"env_args": {"length": 2}, "task": "kurz: ü"}, {"env_args": {"length": 5}},
    ])  # fmt: skip
    assert [episode.task for episode in dataset] == ["kurz: ü", None] * 3
    batch = next(iter(dataset.windows(32, length=5, pad=True)))
    steps = (batch["timesteps"] * batch["mask"]).max(axis=1) + 1
    assert batch["task"].tolist() == np.where(steps == 2, "kurz: ü", "").tolist()
    chosen = rlrec.select(dataset, tmp_path / "s.h5", task="kurz: ü")
    assert chosen.lengths.tolist() == [2] * 3
    assert set(next(iter(chosen.transitions(4)))["task"]) == {"kurz: ü"}
    with pytest.raises(rlrec.RlrecError, match="the tasks 'kurz: ü'"):
        rlrec.select(dataset, tmp_path / "t.h5", task="lang")
    rlrec.export(dataset, tmp_path / "e.npz", format="npz")
    again = rlrec.import_dataset(tmp_path / "e.npz", tmp_path / "i.h5")
    assert [(e.task, e.number) for e in again] == [(e.task, e.number) for e in dataset]


def test_a_task_from_the_info_and_under_vector(tmp_path):
    assert (
        rlrec.collect(Chatty, tmp_path / "a.h5", episodes=1, task_from="name")[0].task == "step 0"
    )
    batched = rlrec.collect("CartPole-v1", tmp_path / "b.h5", episodes=3, vector=True, task="stand")
    assert [episode.task for episode in batched] == ["stand"] * 3


def bounds(number, rng):
    low = number / 100 + rng.random() / 1000
    return {"low": low, "high": low}


@pytest.mark.slow
def test_reset_options_for_each_episode(tmp_path):
    options = {"episodes": 6, "reset_options_from": bounds, "min_length": 12}
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", **options)
    for episode in dataset:
        low = episode.reset_options["low"]
        assert (
            int(low * 100) == episode.number and (episode.observations[0] == np.float32(low)).all()
        )
    assert (
        rlrec.collect("CartPole-v1", tmp_path / "b.h5", workers=2, **options).digest
        == dataset.digest
    )
    assert len({episode.reset_options["low"] % 0.01 for episode in dataset}) == 6
    assert rlrec.verify(dataset, replay=True)["problems"] == []
    plain.assert_same_arrays(rlrec.replay(dataset, tmp_path / "c.h5").path, dataset.path)


def test_a_script_reads_its_own_environment(tmp_path):
    def expert(observation, env):
        return int(env.unwrapped.wins)

    dataset = rlrec.collect(Goal, tmp_path / "a.h5", episodes=20, policy=expert, num_envs=3)
    assert [e.actions[-1] for e in dataset] == [e.infos["is_success"][-1] for e in dataset]
    with pytest.raises(rlrec.RlrecError, match="Drop --vector"):
        rlrec.collect("CartPole-v1", tmp_path / "b.h5", episodes=2, policy=expert, vector=True)
