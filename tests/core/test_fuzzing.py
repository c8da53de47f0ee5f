"""Every parser of rlrec's own, on input that was good until it was changed."""

import base64
import json
import operator
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from rlrec.base.literals import parse_pairs, parse_size, parse_weights
from rlrec.base.loading import split_arguments
from rlrec.filters.chain import FilterChain
from rlrec.formats.importing.roles import parse_keys
from rlrec.policies.policy import Task
from tests.core.formats.support import EPISODES, flat, write_flat
from tests.core.formats.test_conventions import drq_rows
from tests.core.formats.test_csv import SAVED
from tests.core.formats.test_layouts import IS_LAST, LENGTHS, MASK, STOPS, padded
from tests.core.policies.helpers import (
    CHOICE,
    EXAMPLE,
    OLD,
    VECTOR,
    decide,
    edited,
    pickled,
    policy_for,
    task_of,
)
from tests.core.policies.test_zoo_layout import HEADER, NORMALISED, write_statistics
from tests.support.fuzzing import changed, fuzz, with_a_member_changed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
SCALE = int(os.environ.get("RLREC_FUZZ", "1"))
OLD_FILES = Path(__file__).with_name("formats") / "old_releases"
CARTPOLE, STATE = task_of("CartPole-v1"), [np.zeros(4, np.float32)]


def member(archive, name):
    with zipfile.ZipFile(archive) as opened:
        return opened.read(name)


def test_checkpoint_pickles(tmp_path):
    fields = json.loads(member(EXAMPLE, "data"))

    def attempt(rng):
        name = rng.choice(["observation_space", "action_space", "policy_class"])
        content = changed(base64.b64decode(fields[name][":serialized:"]), rng)
        path = edited(EXAMPLE, tmp_path / "a.zip", **{name: pickled(content)})
        decide(policy_for(path, CARTPOLE), STATE)

    fuzz(attempt, 120 * SCALE)


@pytest.mark.parametrize(
    "source, task", [(EXAMPLE, CARTPOLE), (OLD / "1.0-shared.zip", Task("E", VECTOR, CHOICE))]
)
def test_tensors(tmp_path, source, task):
    weights = member(source, "policy.pth")

    def attempt(rng):
        content = with_a_member_changed(weights, rng)
        decide(policy_for(edited(source, tmp_path / "a.zip", {"policy.pth": content}), task), STATE)

    fuzz(attempt, 60 * SCALE)


def test_statistics_and_settings(tmp_path):
    path = shutil.copy(EXAMPLE, tmp_path)
    files = {"vecnormalize.pkl": write_statistics(tmp_path / "vecnormalize.pkl").read_bytes()}
    files["config.yml"] = (HEADER + NORMALISED + "  - - frame_stack\n    - 1\n").encode()

    def attempt(rng):
        chosen = rng.choice(list(files))
        for name, content in files.items():
            (tmp_path / name).write_bytes(changed(content, rng) if name == chosen else content)
        decide(policy_for(path, CARTPOLE), STATE)

    fuzz(attempt, 120 * SCALE)


def test_specs():
    space = spaces.Dict({"a": VECTOR, "i": spaces.Box(0, 255, (8, 8, 3), np.uint8)})
    parsers = {
        "module:Name(a=1, b=[2, {c: 'x,y'}], d=1e-3)": split_arguments,
        "size=[3,(4,none)]": lambda text: parse_pairs([text], "--env-arg"),
        "64x48": parse_size,
        "1,2.5": lambda text: parse_weights(text, "--weights"),
        "obs/a=x,y": parse_keys,
    }
    for spec in ("resize:4x4,key=i", "cast:float16,key=a", "stack:3", "clip-rewards:-1,1"):
        parsers[spec] = lambda text: FilterChain([text], space, VECTOR)

    def attempt(rng):
        text, parse = rng.choice(list(parsers.items()))
        parse(changed(text.encode(), rng).decode(errors="surrogateescape"))

    fuzz(attempt, 1500 * SCALE)


def imported(source, **options):
    """What is imported at all must be sound."""
    with rlrec.import_dataset(source, source.with_name("o.h5"), overwrite=True, **options) as found:
        assert rlrec.verify(found, allow_anomalies=True)["problems"] == []


@pytest.mark.parametrize("name", ["in.csv", "in.pkl", "in.npz", "buffer.pkl"])
def test_importers_on_changed_bytes(tmp_path, name):
    samples = {
        "in.csv": [text.encode() for text in SAVED.values()],
        "in.pkl": [
            pickle.dumps(each, protocol) for each in (EPISODES, flat()) for protocol in (2, 5)
        ],
        "in.npz": [write_flat(tmp_path / "in.npz", **flat()).read_bytes()],
        "buffer.pkl": [member(OLD_FILES / "stable_baselines3-1.6.2.zip", "buffer.pkl")],
    }

    def attempt(rng):
        (tmp_path / name).write_bytes(with_a_member_changed(rng.choice(samples[name]), rng))
        imported(tmp_path / name)

    fuzz(attempt, 30 * SCALE)


def test_minaris_metadata(tmp_path):
    shutil.unpack_archive(OLD_FILES / "minari-0.5.0.zip", tmp_path)
    file = tmp_path / "cards-dice-v0/data/metadata.json"
    metadata = json.loads(file.read_text())

    def attempt(rng):
        key = rng.choice(list(metadata))
        text = changed(str(metadata[key]).encode(), rng).decode(errors="replace")
        file.write_text(json.dumps(metadata | {key: rng.choice([text, text, None, 7, [], {}])}))
        imported(tmp_path / "cards-dice-v0")

    fuzz(attempt, 30 * SCALE)


def test_layouts_of_changed_arrays(tmp_path):
    markers = {
        "dones": IS_LAST,
        "lengths": LENGTHS,
        "episode_ends": STOPS,
        "episode": IS_LAST.cumsum(),
    }
    layouts = [
        flat() | markers,
        flat() | {"env_id": np.arange(len(IS_LAST)) % 2, "infos/qpos": flat()["observations"]},
        {name: np.stack([each, each], axis=1) for name, each in flat().items()},
        drq_rows(EPISODES[1]) | {"is_first": np.arange(6) == 0},
        {name: padded(name) for name in EPISODES[0]} | {"mask": MASK, "lengths": LENGTHS},
        {f"ep{i}/{name}": each for i, e in enumerate(EPISODES) for name, each in e.items()},
    ]
    indices = np.s_[:-1, :0, 0, None, ::-1, (..., None), (..., slice(0))]
    changes = [*map(operator.itemgetter, indices), np.transpose, np.zeros_like, np.ones_like]
    changes += [lambda a: a * np.nan, lambda a: a * -3, lambda a: a.astype("U")]
    options = [{}, {}, {"episode_length": 2}, {"split_on_timeouts": True}, {"time_major": True}]
    options += [{"unknown_ends": "terminated"}, {"keys": ["final_rows=timeouts"]}]
    options += [{"alignment": "after"}, {"time_major": False}, {"keys": ["final_rows=after-ends"]}]

    def attempt(rng):
        arrays = {name: each for name, each in rng.choice(layouts).items() if rng.random() < 0.85}
        for name in rng.sample(list(arrays), rng.choice([0, 1, 1, 2])):
            arrays[name] = rng.choice(changes)(arrays[name])
        try:
            imported(write_flat(tmp_path / "in.npz", **arrays), **rng.choice(options))
        except rlrec.DamagedError as error:
            raise AssertionError("the file itself is sound") from error

    fuzz(attempt, 80 * SCALE)
