"""What goes into a command comes out of it, or the command says why not."""

import functools
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import arrays, edit_manifest
from tests.support import plain
from tests.support.envs import Walk
from tests.support.shell import ROOT, run

PPO = ROOT / "examples/ppo-cartpole.zip"
COMMANDS = {
    "concat": lambda given, out, **more: rlrec.concat(given, out / "a.h5", **more),
    "select": lambda given, out, **more: rlrec.select(given, out / "a.h5", **more),
    "transform": lambda given, out, **more: rlrec.transform(
        given, out / "a.h5", meta={"a": 1}, **more
    ),
    "replay": lambda given, out, **more: rlrec.replay(given, out / "a.h5", **more),
    "export": lambda given, out, **more: rlrec.export(given, out / "a.npz", format="npz", **more),
    "pad": lambda given, out, **more: rlrec.pad(given, out / "a.npz", **more),
    "diff": lambda given, out, **more: rlrec.diff(given, given, **more),
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", params=["a shard is gone", "stopped"])
def incomplete(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("incomplete")
    if request.param == "stopped":
        shutil.copytree(ROOT / "tests/data/stopped-2.h5.partial", folder / "in.h5.partial")
        return folder / "in.h5", 13
    rlrec.collect("CartPole-v1", folder / "in", episodes=40, shards=4)
    (folder / "in/shard-00002-of-00004.h5").unlink()
    return folder / "in", 30


def test_concat_keeps_what_only_some_inputs_have():
    random = rlrec.collect("CartPole-v1", "random.h5", episodes=2)
    expert = rlrec.collect("CartPole-v1", "ppo.h5", episodes=1, policy=PPO, max_episode_steps=9)
    run("concat", "random.h5", "ppo.h5", "-o", "all.h5")
    found = arrays("all.h5")
    assert found["masks/values"].tolist() == [False] * random.steps + [True] * 9
    np.testing.assert_array_equal(found["values"][-9:], expert.column("values"))
    run("concat", "random.h5", "ppo.h5", "-o", "less.h5", "--no-mask-missing")
    assert "values" not in arrays("less.h5")


@pytest.mark.parametrize("command", COMMANDS)
def test_an_incomplete_input_is_taken_only_when_asked_for(command, incomplete, tmp_path):
    path, episodes = incomplete
    with pytest.raises(rlrec.RlrecError, match=f"the {episodes} episodes .* --allow-incomplete"):
        COMMANDS[command](path, tmp_path)
    assert list(tmp_path.iterdir()) == []
    result = COMMANDS[command](path, tmp_path, allow_incomplete=True)
    if isinstance(result, rlrec.Dataset):
        assert len(result) == episodes
        assert result.manifest["history"][-1]["options"]["allow_incomplete"] is True
    assert (rlrec.inspect(path)["episodes"], rlrec.inspect(path)["complete"]) == (episodes, False)


def test_shards_that_are_named_one_by_one_must_be_all_or_a_single_one():
    rlrec.collect("CartPole-v1", "sh", episodes=8, shards=4)
    shards = sorted(f"sh/{name}" for name in os.listdir("sh"))
    assert "missing: 3" in run("concat", *shards[:3], "-o", "a.h5", status=1).stderr
    assert len(rlrec.concat(shards[0], "first.zarr")) == 2


def test_no_dataset_is_written_into_a_folder_that_is_read_as_one():
    rlrec.collect("CartPole-v1", "sh", episodes=4, shards=2)
    rlrec.collect("CartPole-v1", "runs/a.h5", episodes=2)
    shards = sorted(f"sh/{name}" for name in os.listdir("sh"))
    for given, output in (("sh", "sh/all.h5"), (shards, "sh/all.zarr"), ("runs", "runs/all.h5")):
        with pytest.raises(rlrec.UsageError, match="Write it outside that folder"):
            rlrec.concat(given, output)
    assert (len(rlrec.open("sh")), len(rlrec.open("runs"))) == (4, 2)
    assert rlrec.inspect("sh", card="sh/README.md")["card"]


@pytest.mark.parametrize(
    ("column", "filters"),
    [("actions", "scale-actions"), ("rewards", "scale-rewards:0.1"), ("observations", "normalize")],
)
def test_values_in_other_units_are_not_joined(column, filters):
    for seed, name in enumerate(("raw.h5", "other.h5")):
        rlrec.collect("Pendulum-v1", name, episodes=1, seed=seed)
    rlrec.transform("other.h5", "changed.h5", filters=filters)
    for join in (rlrec.open, functools.partial(rlrec.concat, output="all.h5")):
        with pytest.raises(rlrec.RlrecError, match=f"The {column} of .*{filters}.*--allow-mixed"):
            join(["changed.h5", "raw.h5"])
    run("concat", "raw.h5", "changed.h5", "-o", "all.h5", "--allow-mixed")
    assert len(rlrec.open("all.h5")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["map", "filters"])
def test_a_function_that_was_edited_gives_other_units(how, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # an edit can come within the same second
    bodies = {"map": "{'rewards': given.rewards * %d}", "filters": "given * %d"}
    for seed, factor in enumerate((2, 2, 100)):
        Path("change.py").write_text(f"def scaled(given):\n    return {bodies[how] % factor}\n")
        rlrec.collect("CartPole-v1", "raw.h5", episodes=1, seed=seed, overwrite=True).close()
        flag = f"--{how.rstrip('s')}"
        run("transform", "raw.h5", flag, "change.py:scaled", "-o", f"{seed}.h5")
    assert len(rlrec.open(["0.h5", "1.h5"])) == 2
    with pytest.raises(rlrec.RlrecError, match="change.py:scaled.*another version of its file"):
        rlrec.open(["0.h5", "2.h5"])


def test_wrappers_count_by_their_arguments_and_their_statistics():
    def joined(*wrappers):
        for seed, each in enumerate(wrappers):
            options = {"wrappers": [f"gymnasium.wrappers:{each}"], "seed": seed, "overwrite": True}
            rlrec.collect("Pendulum-v1", f"{seed}.h5", steps=5, **options).close()
        return rlrec.concat(["0.h5", "1.h5"], "all.h5", overwrite=True).close()

    joined("ClipReward(min_reward=-1,max_reward=1)", "ClipReward(max_reward=1, min_reward=-1)")
    for unlike in (
        ["ClipReward(min_reward=-1)", "ClipReward(min_reward=-2)"],
        ["NormalizeReward"] * 2,
    ):
        with pytest.raises(rlrec.RlrecError, match="The rewards of"):
            joined(*unlike)


def test_allow_changes_does_not_put_two_units_into_a_column():
    rlrec.collect("Pendulum-v1", "a.h5", episodes=1)
    options = {"wrappers": ["gymnasium.wrappers:ClipReward(min_reward=-1)"], "resume": True}
    with pytest.raises(rlrec.RlrecError, match="The rewards of a.h5 are raw"):
        rlrec.collect("Pendulum-v1", "a.h5", episodes=2, allow_changes=True, **options)


def test_a_filter_that_changes_no_unit_does_not_keep_datasets_apart():
    env = "MountainCarContinuous-v0"  # its actions go from -1 to 1 as they are
    rlrec.collect(env, "a.h5", steps=5)
    rlrec.collect(env, "b.h5", steps=5, seed=1, filters=["scale-actions", "cast:float32"])
    assert len(rlrec.concat(["a.h5", "b.h5"], "all.h5")) == 2


def test_a_transform_cannot_lose_the_final_observations_unasked():
    given = rlrec.collect("CartPole-v1", "in.h5", episodes=2)

    def doubled(episode, **more):
        return {"observations": episode.observations * 2, **more}

    with pytest.raises(rlrec.RlrecError, match="final observation would be lost"):
        rlrec.transform(given, "a.h5", map=doubled)
    without = rlrec.transform(given, "a.h5", map=lambda e: doubled(e, final_observation=None))
    assert without[0].final_observation is None
    assert len(rlrec.transform(without, "b.h5", map=doubled)) == 2  # it has none to lose


@pytest.mark.parametrize("change", [{"map": lambda _: {"task": "new"}}, {"meta": {"fps": 7}}])
def test_a_finished_replay_is_current_only_while_its_input_is(change):
    rlrec.collect("CartPole-v1", "first.h5", episodes=2, task="old")
    shutil.copy("first.h5", "in.h5")
    made_at = os.stat(rlrec.replay("in.h5", "out.h5").path).st_mtime_ns
    assert os.stat(rlrec.replay("first.h5", "out.h5", resume=True).path).st_mtime_ns == made_at
    changed = rlrec.transform("first.h5", "in.h5", overwrite=True, **change)
    with pytest.raises(rlrec.RlrecError, match="as it is now.*--overwrite"):
        rlrec.replay("in.h5", "out.h5", resume=True)
    again = rlrec.replay("in.h5", "out.h5", resume=True, overwrite=True)
    assert (again[0].task, again.meta) == (changed[0].task, changed.meta)


@pytest.mark.filterwarnings("ignore:The replay lacks")
@pytest.mark.parametrize(("filters", "width"), [((), 4), ("scale-actions", 2)])
def test_a_replay_gives_the_density_of_the_actions_that_it_stores(filters, width):
    rlrec.collect("Pendulum-v1", "in.h5", steps=5, filters="scale-actions")
    replayed = rlrec.replay("in.h5", "out.h5", filters=filters)
    np.testing.assert_allclose(replayed.column("log_probs"), -math.log(width), rtol=1e-6)


def test_a_replay_does_not_undo_a_transform_unasked():
    rlrec.collect("CartPole-v1", "raw.h5", episodes=1)
    rlrec.transform("raw.h5", "in.h5", map=lambda episode: {"rewards": -episode.rewards})
    assert "--drop-transforms" in run("replay", "in.h5", "-o", "out.h5", status=1).stderr
    assert rlrec.replay("in.h5", "out.h5", drop_transforms=True)[0].rewards[0] == 1


@pytest.mark.parametrize("odd", [{"%done": 50}, {"%float": "x"}, {"%items": 3}, {7: "a"}])
def test_an_odd_meta_key_hides_no_other(odd):
    meta = odd | {"fps": 5}
    dataset = rlrec.collect("CartPole-v1", "a.h5", episodes=1, meta=meta)
    assert (dataset.meta, plain.manifest("a.h5")["meta"]["fps"]) == (meta, 5)
    assert rlrec.collect("CartPole-v1", "b.h5", episodes=1, seed=1, meta=odd).meta == odd
    assert rlrec.concat(["a.h5", "b.h5"], "c.h5").meta == meta


def test_meta_that_an_earlier_release_stored_as_pairs_is_found_by_its_keys():
    rlrec.collect("CartPole-v1", "a.h5", episodes=1)
    edit_manifest("a.h5", lambda found: found.update(meta={"%items": [["%a", 1], ["fps", 5]]}))
    assert rlrec.inspect("a.h5")["meta"] == {"%a": 1, "fps": 5}


class Scored(Walk):
    """Only an episode that fails has None in its infos."""

    def info(self):
        succeeds = self.length > 5
        return {"is_success": succeeds, "score": np.float32(0.1) if succeeds else None}


@pytest.mark.parametrize("workers", [1, 2])
def test_only_the_episodes_that_are_kept_decide_the_type_of_an_info(workers):
    rlrec.collect(Scored, "a.h5", episodes=30, success=True, workers=workers)
    found = arrays("a.h5")
    assert found["infos/score"].dtype == found["episodes/reset_infos/score"].dtype == np.float32
