import os

import h5py
import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import edit_manifest
from tests.support import plain
from tests.support.envs import Chatty, Trap, Walk, walk
from tests.support.shell import ENVS, run


@pytest.fixture
def seeds(tmp_path):
    return rlrec.collect(Walk, tmp_path / "seeds.h5", episodes=100).seeds.tolist()


@pytest.mark.parametrize(
    "sittings",
    [
        [{"steps": 50}, {"steps": 100}],
        [{"steps": 50}, {"steps": 51}, {"steps": 51}],
        [{"episodes": 3}, {"episodes": 12}],
        [{"steps": 50}, {"episodes": 20}],
        [{"episodes": 2}, {"steps": 80}],
    ],
)
def test_extending_gives_an_unbroken_run(sittings, out):
    for extent in sittings:
        rlrec.collect(Chatty, out, resume=True, num_envs=3, **extent)
    unbroken = rlrec.collect(Chatty, out.with_stem("unbroken"), **extent)
    plain.assert_same_arrays(out, unbroken.path)
    assert plain.manifest(out) == unbroken.manifest


def test_an_exception_keeps_the_episodes_and_names_the_seed(seeds, out, tmp_path):
    (armed := tmp_path / "armed").touch()
    options = {
        "episodes": 100,
        "env_args": {"seeds": [seeds[57]], "how": "reset", "armed": str(armed)},
    }
    with pytest.raises(rlrec.RlrecError, match=rf"Episode 57 \(seed {seeds[57]}\).*trap sprang"):
        rlrec.collect(Trap, out, **options)
    summary = rlrec.inspect(out)
    assert (summary["episodes"], summary["complete"]) == (57, False) and "--resume" in summary[
        "note"
    ]
    assert summary["digest"] == rlrec.collect(Walk, tmp_path / "57.h5", episodes=57).digest
    with pytest.raises(rlrec.RlrecError, match="incomplete run. Add --resume"):
        rlrec.collect(Trap, out, **options)
    armed.unlink()
    assert (
        rlrec.collect(Trap, out, resume=True, **options).digest
        == rlrec.open(tmp_path / "seeds.h5").digest
    )


def test_max_failures_skips_and_lists(seeds, out):
    options = {
        "env_args": {"seeds": [seeds[0], seeds[57], seeds[80]], "how": "step"},
        "resume": True,
    }
    with pytest.warns(rlrec.RlrecWarning, match="Skipped"):
        assert len(rlrec.collect(Trap, out, episodes=60, max_failures=2, **options)) == 58
        with pytest.raises(rlrec.RlrecError, match="Episode 80 .* --max-failures 3"):
            rlrec.collect(Trap, out, episodes=100, max_failures=2, **options)
        dataset = rlrec.collect(Trap, out, episodes=100, max_failures=3, **options)
    assert dataset.seeds.tolist() == [s for i, s in enumerate(seeds) if i not in (0, 57, 80)]
    failures = rlrec.inspect(out)["failures"]
    assert [(each["episode"], each["seed"]) for each in failures] == [
        (i, seeds[i]) for i in (0, 57, 80)
    ]


def test_a_failure_past_the_budget_of_steps_does_not_count(seeds, tmp_path):
    steps = int(rlrec.open(tmp_path / "seeds.h5").lengths[:20].sum())
    arguments = {"seeds": seeds[20:], "how": "reset"}
    assert (
        len(rlrec.collect(Trap, tmp_path / "a.h5", steps=steps, env_args=arguments, num_envs=16))
        == 20
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"policy": "heuristic"}, 'policy was ."random". and is now ."heuristic"'),
        ({"env": "Acrobot-v1"}, "env was"),
        ({"env_args": {"sutton_barto_reward": True}}, "env_args was not set"),
        ({"max_episode_steps": 9}, "max_episode_steps"),
        ({"infos": False}, "infos"),
        ({"episodes": 2}, "already has 4 episodes"),
        ({"shard": "1/2", "episodes": 10}, "first episode"),
    ],
)
def test_a_different_recipe_is_refused_by_name(change, message, tmp_path):
    options = {"env": "CartPole-v1", "output": tmp_path / "a.h5", "episodes": 4, "resume": True}
    digest = rlrec.collect(**options).digest
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.collect(**options | change)
    assert rlrec.open(tmp_path / "a.h5").digest == digest


def test_a_script_counts_by_its_content(tmp_path):
    for name, action in (("a", 0), ("moved", 0), ("edited", 1)):
        (tmp_path / f"{name}.py").write_text(f"def act(observation): return {action}\n")

    def record(name, episodes):
        policy = f"{tmp_path}/{name}.py:act"
        return rlrec.collect(Walk, tmp_path / "a.h5", policy=policy, episodes=episodes, resume=True)

    record("a", 2)
    assert len(record("moved", 3)) == 3
    with pytest.raises(rlrec.RlrecError, match="policy was"):
        record("edited", 4)


def test_an_existing_output_is_replaced_only_by_a_whole_one(seeds, out):
    digest = rlrec.collect(Walk, out, episodes=2, seed=9).digest
    with pytest.raises(rlrec.RlrecError, match="exists. Add --resume .* --overwrite"):
        rlrec.collect(Walk, out, episodes=2)
    with pytest.raises(rlrec.RlrecError, match="Episode 5"):
        rlrec.collect(
            Trap, out, episodes=9, overwrite=True, env_args={"seeds": [seeds[5]], "how": "step"}
        )
    assert plain.manifest(out)["digest"] == rlrec.open(out).digest == digest
    assert len(rlrec.collect(Walk, out, episodes=3, overwrite=True)) == 3


@pytest.mark.parametrize("ending", ["", ".partial"])
def test_a_folder_that_rlrec_did_not_write_is_never_removed(ending, out):
    folder = out.with_name(out.name + ending)
    folder.mkdir()
    (folder / "thesis.tex").write_text("years of work")
    with pytest.raises(rlrec.RlrecError, match="rlrec did not write"):
        rlrec.collect(Walk, out, episodes=1, overwrite=True)
    assert [each.name for each in folder.iterdir()] == ["thesis.tex"]


def test_an_overwrite_that_records_nothing_leaves_an_incomplete_run(seeds, out):
    def fail_at(index, **options):
        with pytest.raises(rlrec.RlrecError, match=f"Episode {index}"):
            rlrec.collect(
                Trap, out, episodes=9, env_args={"seeds": [seeds[index]], "how": "step"}, **options
            )
        return len(rlrec.open(out))

    assert [fail_at(5), fail_at(0, overwrite=True), fail_at(2, overwrite=True)] == [5, 5, 2]


def test_rewards_of_another_shape_are_not_committed(seeds, out):
    env = walk(reward=lambda self: 1.0 if self.seed == seeds[0] else np.ones(2))
    rlrec.collect(env, out, episodes=1)
    with pytest.raises(rlrec.RlrecError, match=r"Episode 1 has rewards of shape \(2,\)"):
        rlrec.collect(env, out, episodes=2, resume=True)
    assert rlrec.open(out).complete


def test_the_same_file_from_another_folder(tmp_path, monkeypatch):
    rlrec.collect(f"{ENVS}:Walk", tmp_path / "a.h5", episodes=1)
    monkeypatch.chdir(ENVS.parent)
    assert len(rlrec.collect("envs.py:Walk", tmp_path / "a.h5", episodes=2, resume=True)) == 2


@pytest.mark.parametrize("episodes", [10, 20])
def test_a_condition_that_has_changed_under_its_name_is_refused(out, episodes):
    def longer_than(steps, **options):
        return rlrec.collect("CartPole-v1", out, where=lambda e: len(e) > steps, **options)

    first = longer_than(12, episodes=10).digest
    again = {"episodes": episodes, "resume": True}
    with pytest.raises(rlrec.RlrecError, match="--where now turns down"):
        longer_than(30, **again)
    assert rlrec.open(out).digest == first
    assert (
        longer_than(12, **again).digest == longer_than(12, episodes=episodes, overwrite=True).digest
    )


def test_allow_changes_makes_another_condition_another_source(out):
    def longer_than(steps, **options):
        return rlrec.collect(
            "CartPole-v1", out, where=lambda e: len(e) > steps, resume=True, **options
        )

    longer_than(12, episodes=10)
    longer_than(30, episodes=12, allow_changes=True)
    dataset = longer_than(30, episodes=14)
    assert dataset.column("episodes/sources").tolist() == [0] * 10 + [1] * 4


def test_a_source_keeps_the_versions_that_it_began_with(tmp_path):
    out = tmp_path / "a.h5"
    rlrec.collect("CartPole-v1", out, episodes=1).close()
    edit_manifest(out, lambda manifest: manifest["sources"][0]["versions"].update(rlrec="0.2.0"))
    with pytest.warns(rlrec.RlrecWarning, match="rlrec went from 0.2.0"):
        rlrec.collect("CartPole-v1", out, episodes=2, resume=True).close()
    (source,) = rlrec.inspect(rlrec.collect("CartPole-v1", out, episodes=3, resume=True))["sources"]
    assert source["first_versions"] == {"rlrec": "0.2.0"}


def test_a_condition_that_answers_at_random_does_not_block_a_resume(out):
    draws = np.random.default_rng(0)
    options = {"where": lambda episode: draws.random() < 0.3, "resume": True}
    rlrec.collect("CartPole-v1", out, episodes=10, **options)
    assert len(rlrec.collect("CartPole-v1", out, episodes=20, **options)) == 20


def test_a_damaged_dataset_is_not_extended_and_a_good_copy_then_passes(tmp_path):
    out = tmp_path / "a.zarr"
    rlrec.collect("CartPole-v1", out, episodes=5)
    chunk = out / "observations/c/0/0"
    good = chunk.read_bytes()
    chunk.write_bytes(good[:50] + b"oops" + good[54:])
    done = run("collect", "CartPole-v1", "-o", out, "--episodes", 9, "--resume", status=1)
    assert "is damaged" in done.stderr
    assert "--resume" not in done.stderr
    chunk.write_bytes(good)
    assert rlrec.verify(out)["ok"]


def test_a_value_that_was_changed_does_not_get_a_new_checksum(tmp_path):
    rlrec.collect("CartPole-v1", out := tmp_path / "a.h5", episodes=5)
    with h5py.File(out, "r+") as file:
        file["actions"][0] ^= 1
    with pytest.raises(rlrec.DamagedError, match="actions fails its checksum"):
        rlrec.collect("CartPole-v1", out, episodes=9, resume=True)


def test_a_resume_with_nothing_to_do_writes_nothing(out, monkeypatch):
    options = {"episodes": 5, "meta": {"a": 1}}
    digest = rlrec.collect("CartPole-v1", out, **options).digest

    def read_only(*arguments, **options):  # file modes would not stop a test that runs as root
        raise PermissionError

    monkeypatch.setattr(os, "mkdir", read_only)
    assert rlrec.collect("CartPole-v1", out, **options, resume=True).digest == digest


def test_another_recipe_gets_no_advice_to_resume(tmp_path):
    out, trap = tmp_path / "a.h5", {"env_args": {"seeds": [], "how": "step"}}
    trap["env_args"]["seeds"] = [rlrec.collect(Trap, tmp_path / "b.h5", episodes=4, **trap)[3].seed]
    with pytest.raises(rlrec.RlrecError) as raised:
        rlrec.collect(Trap, out, episodes=4, **trap)
    assert "can go on with --resume" in raised.value.__notes__[0]
    for env, flags in ((Trap, {"seed": 1, "resume": True}), ("Nope-v0", {"overwrite": True})):
        with pytest.raises(rlrec.RlrecError) as raised:
            rlrec.collect(env, out, episodes=4, **trap, **flags)
        assert not hasattr(raised.value, "__notes__")
