"""A manifest that is not as it was written is damage."""

import json

import pytest

import rlrec
from rlrec.datasets.manifest import Manifest
from tests.support import plain


@pytest.fixture
def stored(tmp_path):
    rlrec.collect("CartPole-v1", tmp_path / "a.zarr", episodes=2)
    return tmp_path / "a.zarr"


def rewrite(path, change):
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["rlrec"] = change(root["attributes"]["rlrec"])
    (path / "zarr.json").write_text(json.dumps(root))


def without_checksum(text):
    return json.dumps({key: value for key, value in json.loads(text).items() if key != "checksum"})


def test_no_flipped_bit_changes_a_manifest_unseen(stored):
    text = json.dumps(plain.manifest(stored)).encode()
    good = Manifest.from_text(text, "it")
    for position in range(len(text)):
        flipped = bytearray(text)
        flipped[position] ^= 1 << position % 8
        try:
            found = Manifest.from_text(bytes(flipped), "it")
        except rlrec.DamagedError:
            continue
        assert found == good, position  # as when the e of a number became E


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"seed": 0}', '"seed": 4}'),
        ('"seed": 0,', '"seed": 4,'),
        ('"recipe"', '"recIpe"'),
        ('"first": 0', '"first": "0"'),
        ('"history": []', '"history": [3]'),
        ('"shape": [4], "checksum"', '"shape": 4, "checksum"'),
    ],
)
def test_verify_reports_a_changed_manifest(stored, old, new, first_release):
    if first_release:
        rewrite(stored, without_checksum)
    assert rlrec.verify(stored)["ok"]
    rewrite(stored, lambda text: text.replace(old, new))
    (problem,) = rlrec.verify(stored)["problems"]
    assert f"The manifest of {stored.as_posix()} is damaged" in problem
    with pytest.raises(rlrec.DamagedError):
        rlrec.inspect(stored)
