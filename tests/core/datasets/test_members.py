"""A folder, a glob or a list of datasets, read as one."""

import itertools
import shutil

import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.envs import Walk
from tests.support.shell import run, run_json
from tests.support.systems import posix_only

OPTIONS = {"episodes": 36, "policy": ["random", "heuristic"], "max_episode_steps": 30}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Twelve shards in both stores, whose names a shell would put in another order."""
    root = tmp_path_factory.mktemp("members")
    rlrec.collect("CartPole-v1", root / "whole.h5", **OPTIONS)
    for index in range(12):
        name = f"part-{index}.{'zarr' if index % 5 == 1 else 'h5'}"
        rlrec.collect("CartPole-v1", root / "parts" / name, shard=(index, 12), **OPTIONS)
    (root / "parts/README.md").write_text("notes")
    (root / "parts/._part-0.h5").write_text("what macOS leaves on other disks")
    return root


@pytest.fixture
def parts(root, tmp_path):
    return shutil.copytree(root / "parts", tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_every_way_to_name_them_gives_the_single_run(root, monkeypatch):
    monkeypatch.chdir(root)
    expected, paths = plain.read(root / "whole.h5"), sorted((root / "parts").glob("part-*"))
    for given in ("parts", "parts/", root / "parts/part-*", "p*/part-*", "par?s", paths[::-1]):
        with rlrec.open(given) as dataset:
            assert dataset.complete and dataset.digest == rlrec.open("whole.h5").digest
            for path in ("observations", "episodes/seeds", "episodes/sources"):
                np.testing.assert_array_equal(dataset.column(path), expected[path])


@pytest.mark.slow
def test_every_command_takes_them(root, tmp_path):
    whole, folder = rlrec.open(root / "whole.h5"), root / "parts"
    expanded = sorted(map(str, folder.glob("part-*")))
    report = run_json("verify", *expanded, "--replay", "--digest", whole.digest)
    assert report["ok"] and "checksums" in report["passed"] and not report["warnings"]
    summary, single = rlrec.inspect(folder), rlrec.inspect(whole)
    for key in ("digest", "returns", "endings", "sources"):
        assert summary[key] == single[key]
    assert summary["bytes"] == sum(rlrec.inspect(each)["bytes"] for each in expanded)
    assert rlrec.diff(folder, whole)["ok"]
    assert rlrec.concat(folder, tmp_path / "a.h5").digest == whole.digest
    assert rlrec.replay(folder, tmp_path / "b.h5").digest == whole.digest
    assert rlrec.transform(folder, tmp_path / "c.h5", meta={"a": 1}).digest == whole.digest
    chosen = run_json("select", *expanded, "-o", tmp_path / "d.h5", "--episodes", "5:20")
    assert chosen["digest"] == whole[5:20].digest and len(chosen["history"][0]["inputs"]) == 12
    assert rlrec.pad(folder, tmp_path / "e.npz")["digest"] == whole.digest
    rlrec.export(folder, tmp_path / "f.npz", format="npz")
    np.testing.assert_array_equal(np.load(tmp_path / "f.npz")["actions"], whole.column("actions"))
    (tmp_path / "again.toml").write_text(rlrec.recipe_of(folder))
    again = rlrec.collect(**rlrec.read_recipe(tmp_path / "again.toml"), output=tmp_path / "again")
    assert again.digest == whole.digest


def test_sources_keep_their_episodes_when_a_joined_dataset_is_joined_again(tmp_path):
    a, b, c = (rlrec.collect(Walk, tmp_path / f"{i}.h5", episodes=2, seed=i) for i in range(3))
    both = rlrec.concat([c, rlrec.open([b, a])[1:]], tmp_path / "out.h5")
    seeds = [both.manifest["sources"][episode.source]["seed"] for episode in both]
    assert seeds == [2, 2, 1, 0, 0]


def test_a_missing_and_a_repeated_shard_are_reported(parts):
    (parts / "part-3.h5").unlink()
    shutil.copy(parts / "part-4.h5", parts / "part-4 (copy).h5")
    with pytest.warns(rlrec.RlrecWarning) as caught:
        assert not rlrec.open(parts).complete
        report = rlrec.verify(parts)
    for text in (" ".join(str(each.message) for each in caught), report["problems"][0]):
        assert "missing: 3." in text and "repeated: 4." in text


def test_verify_names_the_shard_that_was_changed(parts):
    import h5py

    with h5py.File(parts / "part-7.h5", "r+") as file:
        file["observations"][3, 0] += 0.5
    (problem, *_) = rlrec.verify(parts)["problems"]
    assert "part-7.h5: observations fails its checksum" in problem


def test_no_member_can_be_an_output_but_a_report_can_lie_beside_them(parts):
    with pytest.raises(rlrec.UsageError, match="also an input"):
        rlrec.select(rlrec.open(parts)[:3], parts / "part-9.h5", top=0.5, overwrite=True)
    rlrec.inspect(parts, card=parts / "README.md", overwrite=True)
    assert "shards = 12" in (parts / "README.md").read_text()


def test_what_is_refused(parts, tmp_path):
    (tmp_path / "empty").mkdir()
    for given in (tmp_path / "empty", parts / "*.hdf5", tmp_path / "no*/x*"):
        assert "There is no dataset in" in run("inspect", given, status=1).stderr
    with pytest.raises(rlrec.UsageError, match="a list of these"):
        rlrec.open([])
    rlrec.collect(Walk, parts / "walk.h5", episodes=1)
    with pytest.raises(rlrec.RlrecError, match="spaces differ.*walk.h5"):
        rlrec.open(parts)


def test_a_name_with_brackets_is_no_glob(root, tmp_path):
    shutil.copy(root / "whole.h5", tmp_path / "run[1].h5")
    assert len(rlrec.open(tmp_path / "run[1].h5")) == 36


@pytest.mark.filterwarnings("ignore:.*shards of the run")
@posix_only
def test_many_members_need_few_file_handles(root, tmp_path):
    import resource

    for index in range(150):
        shutil.copy(root / "parts/part-0.h5", tmp_path / f"{index}.h5")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        assert sum(len(episode.rewards) > 0 for episode in rlrec.open(tmp_path)) == 450
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("serve", ["memory", "stream"])
@pytest.mark.slow
def test_ranks_draw_all_the_steps_between_them_and_none_twice(root, serve):
    dataset, seen = rlrec.open(root / "parts"), []
    for rank in range(3):
        batches = dataset.transitions(512, rank=rank, world_size=3, serve=serve)
        rows = (row for batch in itertools.islice(batches, 12) for row in batch["observations"])
        seen.append({row.tobytes() for row in rows})
    expected = {row.tobytes() for row in plain.read(root / "whole.h5")["observations"]}
    assert set().union(*seen) == expected and sum(map(len, seen)) == len(expected)
    assert max(map(len, seen)) - min(map(len, seen)) <= 60
