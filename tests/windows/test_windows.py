"""What is particular to Windows. `.ci/run` also runs a part of the core tests there."""

import json
import os
import subprocess
import sys

import h5py
import pytest
import zarr

import rlrec
from rlrec.stores.place import LocalPlace
from tests.support.envs import Trap, Walk
from tests.support.shell import ENVS, command, committed, run, start, wait_until


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return rlrec.collect(Walk, tmp_path_factory.mktemp("walk") / "reference.h5", episodes=40)


def test_this_is_windows():
    assert sys.platform == "win32"


def test_a_second_writer_is_refused_and_a_killed_run_with_workers_goes_on(reference, out):
    (armed := out.with_name("armed")).touch()
    arguments = ["collect", f"{ENVS}:Trap", "--episodes", 40, "-o", out, "--resume"]
    for setting in (f"seeds=[{reference.seeds[20]}]", "how=hang", f"armed={armed}"):
        arguments += ["--env-arg", setting]
    with start(*arguments, "--workers", 2) as process:
        try:
            wait_until(lambda: committed(out))
            assert "nother" in run(*arguments, status=1).stderr
        finally:
            process.kill()
        process.communicate(timeout=30)  # the pipes close only once the workers have ended too
    armed.unlink()
    run(*arguments)
    assert rlrec.open(out).digest == reference.digest
    assert os.listdir(out.parent) == [out.name]


@pytest.mark.parametrize(
    ("how", "options"), [("die", {"workers": 2}), ("hang", {"episode_timeout": 2.0})]
)
def test_a_worker_that_dies_or_hangs_is_replaced(how, options, reference, tmp_path):
    (armed := tmp_path / "armed").touch()
    trap = {"seeds": [int(reference.seeds[17])], "how": how, "armed": str(armed), "once": True}
    with pytest.warns(rlrec.RlrecWarning, match="done again"):
        dataset = rlrec.collect(Trap, tmp_path / "a.h5", episodes=40, env_args=trap, **options)
    assert dataset.digest == reference.digest


def test_a_dataset_that_this_process_has_open_is_extended_and_replaced(reference, out):
    first = rlrec.collect(Walk, out, episodes=10)
    assert first[0].observations.size
    longer = rlrec.collect(Walk, out, episodes=40, resume=True)
    assert longer.digest == reference.digest and longer[39].observations.size
    assert len(rlrec.collect(Walk, out, episodes=3, overwrite=True)) == 3


def test_a_file_that_another_program_has_open_is_kept_and_so_are_the_new_episodes(tmp_path):
    arguments = "collect", "CartPole-v1", "-o", tmp_path / "a.h5", "--resume", "--episodes"
    run(*arguments, 5)
    with open(tmp_path / "a.h5", "rb"):
        assert "close it" in run(*arguments, 9, status=1).stderr
    with h5py.File(tmp_path / "a.h5") as file:
        assert len(file["episodes/lengths"]) == 5
    run(*arguments, 9)
    assert len(rlrec.open(tmp_path / "a.h5")) == 9


def test_a_sync_keeps_a_last_byte_that_ends_a_text_file(tmp_path):
    (tmp_path / "chunk").write_bytes(b"a\r\n\x1a")
    LocalPlace(str(tmp_path)).sync()
    assert (tmp_path / "chunk").read_bytes() == b"a\r\n\x1a"


def test_keys_that_windows_forbids_as_names_are_stored_in_zarr(tmp_path):
    info = dict.fromkeys(["a:b", "what?", "con", "NUL.x", "end.", "end ", "a*", "<|>"], 1)

    class Odd(Walk):
        def step(self, action):
            return *super().step(action)[:4], info

    dataset = rlrec.collect(Odd, tmp_path / "a.zarr", episodes=2)
    assert dataset[1][0].info == info
    assert len(list(zarr.open_group(dataset.path, mode="r")["infos"].arrays())) == len(info)
    assert rlrec.verify(dataset.path)["ok"]


def test_drives_backslashes_globs_and_names_outside_the_code_page(tmp_path):
    folder = tmp_path / "my data 数据"
    folder.mkdir()
    (folder / "agent.py").write_text("def act(observation):  # 左\n    return 0\n", "utf-8")
    recipe = "env = 'CartPole-v1'\npolicy = '.\\agent.py:act'\nepisodes = 4\ntask = '立つ'\n"
    (folder / "recipe.toml").write_text(recipe, "utf-8-sig")
    run("collect", "--config", folder / "recipe.toml", "--shards", 2, "-o", folder / "shards")
    policy = f"{folder}\\agent.py:act"
    run("collect", "CartPole-v1", "--policy", policy, "--episodes", 4, "-o", folder / "one.zarr")
    run("diff", folder / "one.zarr", f"{folder}\\shards\\*.h5")

    def printed(*arguments):
        return subprocess.check_output(command("inspect", folder / "shards", *arguments))

    assert "立つ" in printed().decode()
    assert "立つ" in printed("--recipe").decode()
    assert json.loads(printed("--json"))["episodes"] == 4


@pytest.mark.parametrize("serve", ["mmap", "stream"])
def test_the_samplers_and_their_cache(serve, reference, tmp_path):
    batch = next(iter(reference.transitions(8, serve=serve, cache=tmp_path)))
    assert len(batch["rewards"]) == 8
