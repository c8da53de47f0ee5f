import warnings

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import rlrec
from rlrec.values.space_difference import first_difference
from tests.core.commands.helpers import (
    COUNTER,
    MOTLEY,
    arrays,
    assert_same,
    edit_manifest,
    manifest,
    quick,
)


@quick(5)
@given(cuts=st.sets(st.integers(1, 15), max_size=2), zarr_at=st.integers(0, 3))
def test_parts_join_to_the_original(motley, tmp_path_factory, cuts, zarr_at):
    folder, bounds = tmp_path_factory.mktemp("parts"), [0, *sorted(cuts), None]
    parts = [
        rlrec.select(motley, folder / f"{i}.{'zarr' if i == zarr_at else 'h5'}", episodes=span)
        for i, span in enumerate(map(slice, bounds, bounds[1:]))
    ]
    joined = rlrec.concat([part.path for part in parts], folder / "joined.h5")
    assert joined.digest == manifest(motley)["digest"]
    assert_same(arrays(joined.path), arrays(motley))
    assert joined.manifest["sources"] == manifest(motley)["sources"]


def test_one_input_is_converted_and_left_alone(motley, tmp_path):
    before = motley.read_bytes()
    converted = rlrec.concat(motley, tmp_path / "out.zarr", compression="gzip")
    assert_same(arrays(converted.path), arrays(motley))
    assert converted.manifest["compression"] == "gzip"
    assert motley.read_bytes() == before


def test_refusals(motley, copy, tmp_path):
    with pytest.raises(rlrec.UsageError, match="at least one input"):
        rlrec.concat([], tmp_path / "out.h5")
    with pytest.raises(rlrec.UsageError, match="also an input"):
        rlrec.concat([motley, copy], copy, overwrite=True)
    with pytest.raises(rlrec.RlrecError, match="exists"):
        rlrec.concat(motley, copy)
    scalar = rlrec.collect(COUNTER, tmp_path / "s.h5", episodes=2)
    vector = rlrec.collect(COUNTER, tmp_path / "v.h5", episodes=2, env_args={"trait": "vector"})
    with pytest.raises(rlrec.RlrecError, match=r"observations is Dict in .*motley.h5, but Box in"):
        rlrec.concat([motley, scalar], tmp_path / "out.h5")
    with pytest.raises(rlrec.RlrecError, match=r"reward is \(\) in .*s.h5, but \(2,\) in .*v.h5"):
        rlrec.concat([scalar, vector], tmp_path / "out.h5")
    assert not list(tmp_path.glob("out*"))


def test_first_difference_of_spaces():
    def space(high, keys="ab"):
        box = spaces.Box(0, np.float32([1, high]))
        return spaces.Dict([(key, spaces.Tuple([spaces.Discrete(2), box])) for key in keys])

    assert first_difference(space(1), space(1, "ba"), "o") is None
    assert first_difference(space(1), space(2), "o") == ("the high bound of o/a/1[1]", "1.0", "2.0")
    assert first_difference(space(1), space(1, "abc"), "o") == ("o/c", "absent", "present")


def test_spaces_that_differ_only_in_their_bounds(tmp_path):
    new = rlrec.collect("CartPole-v1", tmp_path / "new.h5", episodes=2)
    rlrec.collect("CartPole-v1", tmp_path / "old.h5", episodes=2, seed=1).close()
    largest = float(np.finfo(np.float32).max)  # CartPole's, before Gymnasium 1.0
    bounds = {"low": [-5, -largest, -0.4, -largest], "high": [4, largest, 0.4, largest]}
    edit_manifest(tmp_path / "old.h5", lambda found: found["spaces"]["observation"].update(bounds))
    report = rlrec.verify(tmp_path / "old.h5", replay=True)
    assert report["ok"] and "Only bounds do" in report["warnings"][0]
    with pytest.warns(rlrec.RlrecWarning, match=r"low bound of observations\[0\].*widest"):
        joined = rlrec.concat([tmp_path / "old.h5", new], tmp_path / "both.h5")
    assert joined.observation_space.low.tolist() == [-5, *new.observation_space.low[1:]]
    assert joined.observation_space.high.tolist() == new.observation_space.high.tolist()


def test_columns_that_only_some_inputs_have(motley, tmp_path):
    other = rlrec.collect(MOTLEY, tmp_path / "o.h5", episodes=9, seed=1, env_args={"key": "new"})
    dropped = rlrec.concat([motley, other], tmp_path / "dropped.h5", mask_missing=False)
    assert {"log_probs", "values"} & arrays(dropped.path).keys() == {"log_probs"}

    kept = arrays(rlrec.concat([motley, other], tmp_path / "kept.h5", mask_missing=True).path)
    assert kept["masks/values"].tolist() == [True] * 100 + [False] * other.steps
    assert kept["values"][:100].tolist() == arrays(motley)["values"].tolist()
    new = arrays(other.path)["masks/infos/new"].tolist()
    assert kept["masks/infos/new"].tolist() == [False] * 100 + new
    assert kept["episodes/sources"][-10:].tolist() == [0] + [1] * 9


def test_a_shared_seed_is_warned_of(tmp_path):
    first = rlrec.collect(COUNTER, tmp_path / "a.h5", episodes=3)
    second = rlrec.collect(COUNTER, tmp_path / "b.h5", episodes=5)
    with pytest.warns(
        rlrec.RlrecWarning,
        match=r"0 of .*b.h5 has the content .*a.h5.* 3 repeats. They have the same seed",
    ):
        assert len(rlrec.concat([first, second], tmp_path / "out.h5")) == 8


def test_meta_and_skipped_episodes_follow(tmp_path):
    options = {"episodes": 9, "env_args": {"trait": "raises"}, "max_failures": 9}
    with pytest.warns(rlrec.RlrecWarning, match="Skipped"):
        parts = [
            rlrec.collect(COUNTER, tmp_path / f"{n}.h5", seed=n, meta={"job": n, 7: 8}, **options)
            for n in range(2)
        ]
    with pytest.warns(rlrec.RlrecWarning, match="meta key 'job'"):
        joined = rlrec.concat(parts, tmp_path / "joined.h5")
    assert joined.meta == {"job": [0, 1], 7: 8}
    skipped = [failure for part in parts for failure in part.manifest["run"]["failures"]]
    chosen = rlrec.select(joined, tmp_path / "chosen.h5", sample=2)
    assert rlrec.inspect(chosen)["failures"] == skipped
    assert [entry["command"] for entry in chosen.manifest["history"]] == ["concat", "select"]


def test_shards(tmp_path):
    whole = rlrec.collect(COUNTER, tmp_path / "whole.h5", episodes=9)
    shards = [
        rlrec.collect(COUNTER, tmp_path / f"{i}.h5", episodes=9, shard=(i, 3)) for i in range(3)
    ]

    def join(*order):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            joined = rlrec.concat([shards[i] for i in order], tmp_path / "out.h5", overwrite=True)
        return joined.digest, " ".join(str(each.message) for each in seen)

    assert join(0, 1, 2) == (whole.digest, "")
    for order, problem in (((0, 2), "missing: 1."), ((0, 1, 1, 2), "repeated: 1.")):
        with pytest.raises(rlrec.RlrecError, match=problem):
            join(*order)
    assert "1.h5 is misplaced" in join(0, 2, 1)[1]
    shards[1] = rlrec.concat(shards[1], tmp_path / "converted.h5")
    assert join(0, 1, 2) == (whole.digest, "")
