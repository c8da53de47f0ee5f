"""Runs with conditions keep the first episodes that qualify."""

import functools

import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.envs import Goal, Trap, Walk
from tests.support.shell import ENVS, committed, run, run_json, start, wait_until


def ends_high(episode):
    return episode.final_observation[1] > 0.5


CONDITIONS = [
    {"success": True},
    {"success": False},
    {"min_return": 1, "max_return": 4},
    {"min_length": 3, "max_length": 6},
    {"ended": "truncated"},
    {"where": ends_high, "success": True},
]


@pytest.mark.parametrize("conditions", CONDITIONS, ids=list)
def test_it_equals_recording_all_and_selecting(conditions, out, tmp_path):
    collect = functools.partial(rlrec.collect, Goal, max_episode_steps=9)
    chosen = rlrec.select(
        collect(tmp_path / "all.h5", episodes=300), tmp_path / "s.h5", **conditions
    )
    first = rlrec.select(chosen, tmp_path / "first.h5", episodes=slice(20))
    found = collect(out, episodes=20, **conditions)
    assert found.digest == first.digest
    plain.assert_same_arrays(out, first.path)
    summary, attempts = rlrec.inspect(found), found[-1].number + 1
    assert (summary["attempts"], summary["kept_rate"]) == (
        attempts,
        20 / attempts,
    ) and attempts > 20


def test_against_a_plain_loop(tmp_path):
    everything = rlrec.collect(Goal, tmp_path / "all.h5", episodes=60)
    env = Goal()
    wins = [n for n, seed in enumerate(everything.seeds) if env.reset(seed=int(seed)) and env.wins]
    found = rlrec.collect(Goal, tmp_path / "a.h5", episodes=10, success=True)
    assert plain.read(found.path)["episodes/numbers"].tolist() == wins[:10]
    plain.assert_matches_a_plain_loop(found.path, env)


@pytest.mark.parametrize("scale", [{"workers": 2}, {"num_envs": 7}], ids=list)
def test_any_workers_and_batch(scale, tmp_path):
    options = {"episodes": 40, "success": True, "where": ends_high}
    alone = rlrec.collect(Goal, tmp_path / "a.h5", **options)
    spread = rlrec.collect(Goal, tmp_path / "b.h5", **options, **scale)
    plain.assert_same_arrays(alone.path, spread.path)
    assert alone.manifest["run"] == spread.manifest["run"]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_kill_costs_no_attempts_that_were_settled(workers, tmp_path):
    out, log = tmp_path / "a.h5", tmp_path / "seeds"
    job = ["collect", f"{ENVS}:Goal", "--episodes", 60, "--success", "-o", out]
    job += ["--env-arg", "pause=0.01", "--env-arg", f"log={log}", "--workers", workers]
    with start(*job) as process:
        wait_until(lambda: committed(out) >= 5)
        process.kill()
    settled = rlrec.inspect(out)
    assert not settled["complete"] and settled["attempts"] > settled["episodes"] >= 5
    everything = rlrec.collect(Goal, tmp_path / "all.h5", episodes=settled["attempts"])
    log.unlink()
    resumed = run_json(*job, "--resume")
    rejected = {each.seed for each in everything if not each.infos["is_success"][-1]}
    assert rejected and not rejected & set(map(int, log.read_text().split()))
    unbroken = rlrec.collect(Goal, tmp_path / "b.h5", episodes=60, success=True)
    assert resumed["digest"] == unbroken.digest
    assert resumed["attempts"] == unbroken.manifest["run"]["attempts"]


def test_the_bound_keeps_what_was_found_and_can_be_raised(out, tmp_path):
    log = tmp_path / "seeds"
    job = ["collect", f"{ENVS}:Goal", "--episodes", 20, "--success", "--env-arg", f"log={log}"]
    unbroken = rlrec.collect(Goal, tmp_path / "b.h5", episodes=20, success=True)
    found = sum(episode.number < 15 for episode in unbroken)
    message = run(*job, "-o", out, "--max-attempts", 15, status=1).stderr
    assert (
        f"found {found} of 20 episodes in 15 attempts, a success rate of {found / 15:.2%}"
        in message
    )
    assert len(rlrec.open(out)) == found
    rejected = set(log.read_text().split()) - set(map(str, unbroken.seeds))
    log.unlink()
    assert "success rate of" in run(*job, "-o", out, "--max-attempts", 500, "--resume").stdout
    assert rlrec.open(out).digest == unbroken.digest
    assert rejected and not rejected & set(log.read_text().split())


def test_a_search_that_finds_nothing_goes_on_from_its_bound(tmp_path):
    options = {"episodes": 1, "min_length": 12, "resume": True}
    with pytest.raises(rlrec.RlrecError, match="0 of 1 episode in 1,000 attempts"):
        rlrec.collect(Walk, tmp_path / "a.h5", **options)
    log, seen = tmp_path / "seeds", []
    for bound in (20, 30):
        with pytest.raises(rlrec.RlrecError, match=f"in {bound} attempts"):
            arguments = {"env_args": {"log": str(log)}, "max_attempts": bound}
            rlrec.collect(Goal, tmp_path / "b.h5", **options, **arguments)
        seen.append(set(log.read_text().split()))
        log.unlink()
    assert len(seen[1]) == 10 and not seen[0] & seen[1]


def test_a_finished_search_extends(out, tmp_path):
    rlrec.collect(Goal, out, episodes=5, success=True)
    longer = rlrec.collect(Goal, out, episodes=12, success=True, resume=True)
    whole = rlrec.collect(Goal, tmp_path / "b.h5", episodes=12, success=True)
    plain.assert_same_arrays(out, whole.path)
    assert longer.manifest["run"] == whole.manifest["run"]
    with pytest.raises(rlrec.RlrecError, match="success was true and is now false"):
        rlrec.collect(Goal, out, episodes=20, success=False, resume=True)


def test_an_environment_that_never_reports_success(tmp_path):
    started = []
    env = type("Mute", (Walk,), {"info": lambda self: started.append(self.seed) or {}})
    with pytest.raises(rlrec.RlrecError, match="does not report success") as caught:
        rlrec.collect(env, tmp_path / "a.h5", episodes=5, success=True)
    assert len(set(started)) < 100 and not hasattr(caught.value, "__notes__")
    with pytest.raises(rlrec.RlrecError, match="does not report success"):
        rlrec.collect(Walk, tmp_path / "c.h5", episodes=2, success=False)
    with pytest.warns(rlrec.RlrecWarning, match="--end-on-success cut nothing"):
        rlrec.collect(Walk, tmp_path / "b.h5", episodes=5, end_on_success=0)


def test_failed_episodes_count_as_attempts(tmp_path):
    whole = rlrec.collect(Walk, tmp_path / "all.h5", episodes=9, min_length=4)
    trap = {"seeds": [whole[2].seed], "how": "step"}
    with pytest.warns(rlrec.RlrecWarning, match="Skipped episode"):
        options = {"episodes": 8, "min_length": 4, "max_failures": 1}
        found = rlrec.collect(Trap, tmp_path / "a.h5", env_args=trap, **options)
    assert found.seeds.tolist() == np.delete(whole.seeds, 2).tolist()


def test_shards_are_disjoint(tmp_path):
    shards = [
        rlrec.collect(Goal, tmp_path / f"{i}.h5", episodes=10, success=True, shard=f"{i}/3")
        for i in range(3)
    ]
    joined = rlrec.concat(shards, tmp_path / "joined.h5")
    assert len({each.number for each in joined}) == len(set(joined.seeds.tolist())) == 10
    assert rlrec.verify(joined, replay=True, trust_code=True)["problems"] == []


@pytest.mark.parametrize("steps", [0, 2])
def test_end_on_success(steps, tmp_path):
    found = rlrec.collect(Goal, tmp_path / "a.h5", episodes=30, end_on_success=steps)
    whole = rlrec.collect(Goal, tmp_path / "b.h5", episodes=30)
    assert found.lengths.sum() < whole.lengths.sum()
    for cut, episode in zip(found, whole):
        flags = episode.infos["is_success"]
        length = min(len(episode), flags.argmax() + 1 + steps) if flags.any() else len(episode)
        np.testing.assert_array_equal(cut.observations, episode.observations[:length])
        assert cut.truncateds[-1] == (length < len(episode)) != cut.terminateds[-1]
    assert rlrec.verify(found, replay=True, trust_code=True)["problems"] == []


@pytest.mark.parametrize(
    "options, message",
    [
        ({"where": lambda episode: 1 / 0}, "raised ZeroDivisionError"),
        ({"where": lambda episode: episode.rewards > 0}, "Return True or False"),
        ({"max_attempts": 5}, "Add a condition"),
        ({"success": True, "episodes": None, "steps": 50}, "whole episodes"),
        ({"success": True, "infos": False}, "Drop --no-infos"),
    ],
)
def test_what_is_refused(options, message, tmp_path):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(Goal, tmp_path / "a.h5", **{"episodes": 3} | options)


def test_progress_gives_attempts_and_the_rate(tmp_path):
    reports = []
    found = rlrec.collect(
        Goal, tmp_path / "a.h5", episodes=8, success=True, progress=lambda *r: reports.append(r)
    )
    attempts = found[-1].number + 1
    assert (f"episodes ({attempts} attempts, success rate {8 / attempts:.1%})", 8, 8) in reports


@pytest.mark.parametrize("where", [ends_high, lambda e: e.observations["pixels"][0, 0, 0, 0] > 127])
def test_what_is_rejected_is_not_rendered(where, tmp_path):
    def on_state(episode):
        return episode.final_observation["state"][1] > 0.5

    drawn = set()
    env = type("Drawn", (Goal,), {"render": lambda self: drawn.add(self.seed) or Goal.render(self)})
    conditions = {"success": True, "where": on_state if where is ends_high else where}
    found = rlrec.collect(env, tmp_path / "a.h5", episodes=6, pixels=True, **conditions)
    rendered = drawn - {0}
    everything = rlrec.collect(env, tmp_path / "all.h5", episodes=80, pixels=True)
    chosen = rlrec.select(everything, tmp_path / "s.h5", **conditions)
    assert found.digest == rlrec.select(chosen, tmp_path / "t.h5", episodes=slice(6)).digest
    won = rlrec.select(everything, tmp_path / "won.h5", success=True)
    assert rendered <= set((chosen if where is ends_high else won).seeds.tolist())


@pytest.mark.parametrize(
    "where",
    [
        lambda episode: any(each.max() > 127 for each in episode.observations.values()),
        lambda episode: "pixels" in episode.observations and episode.number % 2,
        lambda episode: episode.final_observation.get("pixels", np.zeros(1)).max() > 127,
        lambda episode: episode[0].observation["pixels"].max() > 127,
    ],
)
def test_a_function_never_judges_blank_frames(where, tmp_path):
    everything = rlrec.collect(Goal, tmp_path / "all.h5", episodes=20, pixels=True)
    found = rlrec.collect(Goal, tmp_path / "a.h5", episodes=4, pixels=True, where=where)
    assert found.digest == everything.filter(where)[:4].digest
