"""`diff`, `verify --tolerance` and `inspect` of several datasets."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlrec
from rlrec.datasets import view
from tests.core.commands.helpers import arrays, edit_manifest, forge, quick
from tests.support.envs import Chatty, walk
from tests.support.shell import run, run_json


@pytest.fixture(scope="module")
def swing(tmp_path_factory):
    path = tmp_path_factory.mktemp("swing") / "a.h5"
    return rlrec.collect("Pendulum-v1", path, episodes=6, max_episode_steps=10)


def test_equal_transitions_in_another_store_exit_with_0(motley, tmp_path):
    rlrec.select(motley, tmp_path / "b.zarr", filters=["keep-infos:none"])
    said = run("diff", motley, tmp_path / "b.zarr").stdout
    assert said.startswith("The transitions are equal.") and "these differ: infos/" in said


@quick(15)
@given(
    st.sampled_from(["observations", "actions", "rewards"]), st.integers(0, 59), st.integers(1, 70)
)
def test_it_finds_any_one_changed_number(swing, tmp_path_factory, column, row, block_rows):
    other = shutil.copy(swing.path, tmp_path_factory.mktemp("diff") / "b.h5")
    value = arrays(other)[column][row]
    forge(other, column, row, value + 0.25)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(view, "MAX_BLOCK_ROWS", block_rows)
        result = rlrec.diff(swing, other)
    found, amount = result["first_difference"], pytest.approx(0.25, 1e-5)
    assert (found["episode"], found["step"], found["column"]) == (*divmod(row, 10), column)
    assert not result["ok"] and found["amount"] == amount and result["differing_episodes"] == 1
    assert result["columns"] == {column: {"rows": 1, "largest": amount}}


def test_it_names_the_cause_at_the_shell(swing, tmp_path):
    options = {"episodes": 6, "max_episode_steps": 10, "env_args": {"g": 9.81}}
    other = rlrec.collect("Pendulum-v1", tmp_path / "b.h5", **options)
    other.close()
    edit_manifest(other.path, lambda m: m["sources"][0]["versions"].update(numpy="1.0"))
    said = run("diff", swing.path, other.path, status=1).stdout
    assert "6 episodes, first at episode 0, step 1:\nobservations holds" in said
    result = run_json("diff", swing.path, other.path, status=1)
    assert result["recipes"] == [{"name": "env_args", "first": None, "second": {"g": 9.81}}]
    assert result["versions"] == [{"name": "numpy", "first": np.__version__, "second": "1.0"}]
    gaps = abs(arrays(swing.path)["observations"] - arrays(other.path)["observations"])
    assert result["columns"]["observations"] == {"rows": 54, "largest": pytest.approx(gaps.max())}


def test_a_tolerance_allows_for_rounding_here_and_in_a_replay(swing, tmp_path):
    other = shutil.copy(swing.path, tmp_path / "b.h5")
    forge(other, "observations", (13, 2), np.nextafter(swing[1].observations[3, 2], np.float32(99)))
    for tolerance, ok in ((None, False), (1e-9, False), (1e-6, True)):
        assert rlrec.diff(swing, other, tolerance=tolerance)["ok"] is ok
        assert rlrec.verify(other, replay=True, tolerance=tolerance)["ok"] is ok
    assert "within the tolerance" in run("diff", swing.path, other, "--tolerance", "1e-6").stdout
    for value in (np.nan, np.inf):
        forge(other, "rewards", 5, value)
        found = rlrec.diff(swing, other, tolerance=1)["first_difference"]
        assert (found["step"], found["second"], found["amount"]) == (5, str(value), None)
    run("verify", other, "--tolerance", "0.1", status=2)


def test_other_lengths_counts_and_final_observations(swing, tmp_path):
    shorter = rlrec.collect("Pendulum-v1", tmp_path / "b.h5", episodes=6, max_episode_steps=8)
    result = rlrec.diff(swing, shorter, tolerance=1)
    assert not result["ok"] and result["first_difference"]["step"] == 7
    assert result["columns"] == {"truncateds": {"rows": 6, "largest": 1}}

    found = rlrec.diff(swing[:4], swing)["first_difference"]
    assert (found["episode"], found["first"], found["second"]) == (4, "nothing", "10")

    other = shutil.copy(swing.path, tmp_path / "c.h5")
    forge(other, "episodes/final_observations", (2, 0), 0.5)
    found = rlrec.diff(swing, other)["first_difference"]
    assert (found["episode"], found["step"], found["second"]) == (2, 10, "0.5")


def test_what_changes_a_digest_and_no_value(swing, tmp_path):
    wider = rlrec.select(swing, tmp_path / "b.h5", filters=["cast:float64"])
    result = rlrec.diff(swing, wider)
    assert not result["ok"] and rlrec.diff(swing, wider, tolerance=0)["ok"]
    assert result["layout"][0] == {
        "name": "observations", "first": "float32 (3,)", "second": "float64 (3,)",
    }  # fmt: skip
    zeros = [
        rlrec.collect(walk(2, reward=lambda _, r=r: r), tmp_path / f"{r}.h5", episodes=1)
        for r in (0.0, -0.0)
    ]
    assert rlrec.diff(*zeros)["first_difference"]["second"] == "-0.0"


def test_datasets_of_other_spaces_are_never_equal(motley, tmp_path):
    both = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=3)
    one = rlrec.select(both, tmp_path / "b.h5", filters=["drop:image"])
    assert not rlrec.diff(both, one, tolerance=1)["ok"]
    assert "observations/image" in run("diff", both.path, one.path, status=1).stdout
    run("diff", motley, both.path, status=1)


@pytest.mark.slow
def test_inspect_sets_datasets_side_by_side(motley, tmp_path):
    made = [
        rlrec.collect("CartPole-v1", tmp_path / f"{policy}.h5", episodes=count, policy=policy)
        for policy, count in (("random", 60), ("heuristic", 4))
    ]
    paths = [each.path for each in made]
    result = run_json("inspect", *paths)
    assert result["datasets"] == [rlrec.inspect(path, quality=False) for path in paths]
    for each, found in zip(made, result["histograms"]):
        assert found["counts"] == np.histogram(each.returns, found["edges"])[0].tolist()
        assert (found["edges"][0], found["edges"][-1]) == (made[0].returns.min(), 500)
    random, balanced = result["coverage"]
    assert 1 >= random > 2 * balanced > 0
    assert rlrec.inspect(made[0], made[0])["coverage"] == [1, 1]
    rows = [line.split() for line in run("inspect", *paths).stdout.splitlines()]
    assert ["episodes", "60", "4"] in rows and ["policy", "random", "heuristic"] in rows
    assert run_json("inspect", paths[0], motley, "--stats")["coverage"] is None
    assert "one dataset" in run("inspect", *paths, "--episode", 0, status=2).stderr
