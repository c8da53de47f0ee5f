"""Files that are no checkpoints, are damaged, or would run code."""

import contextlib
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rlrec.base.errors import RlrecError, UsageError
from rlrec.policies.checkpoints.pickles import MALFORMED, ForbiddenName, as_array, read_pickle
from rlrec.policies.policy import Task
from tests.core.policies.helpers import (
    EXAMPLE,
    OLD,
    TORQUES,
    VECTOR,
    decide,
    edited,
    pickled,
    policy_for,
    task_of,
)

CARTPOLE = task_of("CartPole-v1")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "place", ["policy_class", "policy_kwargs", "observation_space", "action_space", "policy.pth"]
)
def test_a_pickle_that_would_run_code_is_refused_by_name(tmp_path, place):
    payload = pickle.dumps(MakesFolder(tmp_path / "ran"))
    changes = {"members": {place: payload}} if "." in place else {place: pickled(payload)}
    with pytest.raises(RlrecError, match=rf"its {place} names (posix|nt)\.mkdir"):
        policy_for(edited(EXAMPLE, tmp_path / "a.zip", **changes), CARTPOLE)
    assert not (tmp_path / "ran").exists()


def test_statistics_that_would_run_code_are_refused_by_name(tmp_path):
    (tmp_path / "s.pkl").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(RlrecError, match=r"s\.pkl is refused.*(posix|nt)\.mkdir"):
        policy_for(EXAMPLE, CARTPOLE, vecnormalize=(tmp_path / "s.pkl",))
    assert not (tmp_path / "ran").exists()


def test_fields_that_acting_does_not_need_are_not_read(tmp_path):
    path = edited(
        EXAMPLE,
        tmp_path / "a.zip",
        lr_schedule=pickled(b"junk"),
        clip_range=pickled(pickle.dumps(MakesFolder(tmp_path / "ran"))),
    )
    observations = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    got, expected = (decide(policy_for(p, CARTPOLE), observations) for p in (path, EXAMPLE))
    np.testing.assert_equal(got, expected)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("share", [0.001, 0.2, 0.5, 0.8, 0.9999])
def test_a_cut_off_zip(tmp_path, share):
    # Uncompressed, as Stable-Baselines3 saves it, so that the zips within it show.
    whole = edited(EXAMPLE, tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(RlrecError, match="cut off or damaged"):
        policy_for(tmp_path / "a.zip", CARTPOLE)


def test_a_flipped_bit_in_the_weights(tmp_path):
    content = bytearray(EXAMPLE.read_bytes())
    with zipfile.ZipFile(EXAMPLE) as archive:
        content[archive.getinfo("policy.pth").header_offset + 20_000] ^= 1
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(RlrecError, match="cut off or damaged"):
        policy_for(tmp_path / "a.zip", CARTPOLE)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["holiday.jpg"], "not a checkpoint: it is a zip of holiday.jpg"),
        ([], "a zip of nothing"),
        (["data", "parameters", "parameter_list"], "TensorFlow"),
        (["agent/data.pkl"], "state_dict"),
        (["policy.pth"], "not from Stable-Baselines3"),
        (["model/constants.pkl", "model/data.pkl"], "TorchScript.*--trust-checkpoint"),
    ],
)
def test_a_zip_of_something_else(tmp_path, names, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    with pytest.raises(RlrecError, match=message):
        policy_for(tmp_path / "a.zip", CARTPOLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b"<html>", "no zip"), (b"version https://git-lfs.github.com/", "LFS")],
)
def test_a_file_of_something_else(tmp_path, content, message):
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(RlrecError, match=message):
        policy_for(tmp_path / "a.zip", CARTPOLE)


def with_declared_size(path, member, size):
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(member.encode()) - 22, size)
    path.write_bytes(content)
    return path


def test_an_archive_that_unpacks_past_the_limit(tmp_path):
    path = with_declared_size(edited(EXAMPLE, tmp_path / "a.zip"), "policy.pth", 2**31)
    with pytest.raises(RlrecError, match="past the limit of 1 GiB"):
        policy_for(path, CARTPOLE)


def test_an_archive_that_unpacks_past_the_size_it_declares(tmp_path):
    path = with_declared_size(edited(EXAMPLE, tmp_path / "a.zip"), "policy.pth", 100)
    with pytest.raises(RlrecError, match="damaged"):
        policy_for(path, CARTPOLE)


@pytest.mark.parametrize(
    "changes",
    [
        {"members": {"data": "[" * 100_000}},
        {"members": {"data": "[]"}},
        {"members": {"policy.pth": b"junk"}},
        {"observation_space": None},
        {"policy_kwargs": pickled(b"\x80\x04})" + b"\x85" * 50_000 + b"Ns.")},
    ],
)
def test_contents_that_make_no_sense(tmp_path, changes):
    with pytest.raises(RlrecError, match="is damaged"):
        policy_for(edited(EXAMPLE, tmp_path / "a.zip", **changes), CARTPOLE)


def test_weights_of_another_network(tmp_path):
    with zipfile.ZipFile(OLD / "1.0-shared.zip") as other:
        path = edited(EXAMPLE, tmp_path / "a.zip", {"policy.pth": other.read("policy.pth")})
    with pytest.raises(RlrecError, match="3 outputs"):
        policy_for(path, CARTPOLE)


@pytest.mark.parametrize(
    ("spec", "task", "message"),
    [
        (EXAMPLE, task_of("Acrobot-v1"), r"shape \(4,\).*shape \(6,\)"),
        (EXAMPLE, task_of("Blackjack-v1"), r"shape \(4,\).*Tuple"),
        (EXAMPLE, Task("E", VECTOR, spaces.Discrete(3)), r"Discrete\(2\).*Discrete\(3\)"),
        (EXAMPLE, Task("E", VECTOR, TORQUES), r"Discrete\(2\).*Box"),
        (OLD / "1.4.0-ars.zip", Task("E", VECTOR, spaces.Box(-1, 1, (2,))), "RescaleAction"),
    ],
)
def test_a_misfit_names_both_sides(spec, task, message):
    with pytest.raises(RlrecError, match=message):
        policy_for(spec, task)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.zip", "no checkpoint missing.zip"),
        ("randon", "Did you mean random"),
        ("agent.py", "agent.py:act"),
        ("s3://bucket/a.zip", "Download the file"),
        ("hf://owner", "hf://owner/repo"),
    ],
)
def test_specs_that_name_nothing(spec, message):
    with pytest.raises(RlrecError, match=message):
        policy_for(spec, CARTPOLE)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("random", {"epsilon": 1.5}, "--epsilon"),
        ("random", {"epsilon": float("nan")}, "--epsilon"),
        ("random", {"action_noise": -1}, "--action-noise"),
        ("random", {"action_noise": 0.1}, "Use --epsilon"),
        ("random", {"weights": (1, 2)}, "one for each"),
        (["random", "heuristic"], {"weights": (0, 0)}, "not all of them 0"),
        (["random", "heuristic"], {"weights": (-1, 2)}, "from 0 up"),
        ("heuristic", {"stochastic": True}, "no distribution"),
        ("random", {"vecnormalize": ("a.pkl",)}, "is for checkpoints"),
        (EXAMPLE, {"vecnormalize": ("a.pkl", "b.pkl")}, "one for each"),
        ([], {}, "from 1 to"),
    ],
)
def test_settings_that_make_no_sense(spec, options, message):
    with pytest.raises(UsageError, match=message):
        policy_for(spec, CARTPOLE, **options)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_read_in_every_protocol(protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube.transpose(1, 0, 2), cube.astype(">i4"), np.float32(2), cube[:0]]
    for array, saved in zip(arrays, read_pickle(pickle.dumps(arrays, protocol)), strict=True):
        np.testing.assert_array_equal(as_array(saved), array)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupt_pickle_raises_only_what_the_loader_explains(changes):
    content = bytearray(pickle.dumps(spaces.Dict({"a": spaces.Box(0, 1, (2,))})))
    for position, byte in changes:
        content[position % len(content)] = byte
    with contextlib.suppress(ForbiddenName, *MALFORMED):
        assert type(read_pickle(bytes(content))).__module__ != "gymnasium.spaces.dict"
