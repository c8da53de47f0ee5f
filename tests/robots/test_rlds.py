"""Exports as TensorFlow Datasets reads them, and imports of what it and envlogger wrote."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

import rlrec
from rlrec.datasets import view
from rlrec.formats.rlds import export
from tests.core.formats import support
from tests.core.formats.support import assert_same, quietly
from tests.support import robot
from tests.support.robot import assert_holds


def loaded(path):
    order = tfds.ReadConfig(interleave_cycle_length=1)
    episodes = tfds.builder_from_directory(path).as_dataset(split="train", read_config=order)
    for episode in episodes:
        (steps,) = tfds.as_numpy(episode["steps"].batch(10_000))
        yield steps, tfds.as_numpy(episode["episode_metadata"])


def with_final(episode, pick):
    return np.concatenate([pick(episode.observations), [pick(episode.final_observation)]])


@pytest.mark.parametrize("is_cut_up", [False, True])
def test_its_steps_equal_the_rows(tmp_path, monkeypatch, is_cut_up):
    demos = robot.record(tmp_path / "in.h5", depth=True)
    if is_cut_up:
        monkeypatch.setattr(export, "SHARD_BYTES", 10_000)
        monkeypatch.setattr(view, "MAX_BLOCK_ROWS", 4)
    rlrec.export(demos, tmp_path / "out", format="rlds", keys=["image=pixels/top"])
    assert (len(list(tmp_path.glob("out/*tfrecord*"))) > 1) == is_cut_up
    for (steps, notes), episode in zip(loaded(tmp_path / "out"), demos, strict=True):
        rows, terminated = np.arange(len(episode) + 1), episode.terminateds[-1]
        wanted = {
            "observation": {
                "state": with_final(episode, lambda seen: seen["state"]),
                "image": with_final(episode, lambda seen: seen["pixels"]["top"]),
                "wrist_image": with_final(episode, lambda seen: seen["pixels"]["wrist"]),
                "top_depth": with_final(episode, lambda seen: seen["depth"]["top"]),
            },
            "action": np.concatenate([episode.actions, [[0, 0]]]),
            "reward": np.append(episode.rewards, 0),
            "discount": np.append(~episode.terminateds, 0),
            "is_first": rows == 0,
            "is_last": rows == len(episode),
            "is_terminal": (rows == len(episode)) & terminated,
            "language_instruction": np.array([episode.task.encode()] * len(rows), object),
        }
        assert_same(steps, wanted)
        assert notes == {"episode_id": episode.index, "seed": episode.seed}


def test_float64_is_rounded_unless_it_is_lossless(tmp_path):
    doubles = support.spaces.Box(-1e6, 1e6, (2,), np.float64)
    dataset = support.record(tmp_path / "in.h5", doubles, support.spaces.Discrete(5, start=-2))
    for lossless, dtype in ((False, np.float32), (True, np.float64)):
        out = tmp_path / f"{dtype.__name__}/things/1.0.0"
        result = rlrec.export(dataset, out, format="rlds", task="go", lossless=lossless)
        assert any("Lossy" in note for note in result["notes"]) != lossless
        for (steps, _), episode in zip(loaded(out), dataset, strict=True):
            assert_same(steps["observation"]["state"][:-1], episode.observations.astype(dtype))
            assert_same(steps["reward"][:-1], episode.rewards.astype(dtype))
            assert_same(steps["action"][:-1], episode.actions)
    found = tfds.load("things", data_dir=tmp_path / "float64", split="train", download=False)
    assert len(found) == len(dataset)


def test_an_export_comes_back(demos, tmp_path):
    rlrec.export(demos, tmp_path / "out", format="rlds")
    back = rlrec.import_dataset(tmp_path / "out", tmp_path / "back.h5")
    assert back.meta == {"fps": robot.FPS}
    for found, wanted in zip(back, demos, strict=True):
        for name in ("actions", "rewards", "terminateds", "truncateds", "task", "seed"):
            assert_same(getattr(found, name), getattr(wanted, name))
        assert_same(
            with_final(found, lambda seen: seen["top_image"]),
            with_final(wanted, lambda seen: seen["pixels"]["top"]),
        )
        assert (found.infos, found.extras) == ({}, {})


def write_with_tfds(folder, last_action):
    """With the kinds of feature that the Open X-Embodiment datasets have."""
    kinds, rng = tfds.features, np.random.default_rng(0)
    observation = {
        "image": kinds.Image(shape=(16, 24, 3), encoding_format="jpeg"),
        "depth": kinds.Image(shape=(4, 6, 1), dtype=np.float32),
        "range": kinds.Image(shape=(4, 6, 1), dtype=np.uint16, encoding_format="png"),
        "joints": kinds.Tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
        "cloud": kinds.Tensor(shape=(5, 3), dtype=np.float32, encoding="zlib"),
        "fingers": kinds.Tensor(shape=(2,), dtype=np.int32),
        "natural_language_instruction": kinds.Tensor(shape=(), dtype=np.str_),
    }
    step = {"observation": observation, "reward": np.float32, "discount": np.float32}
    step |= dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    step["action"] = {"move": kinds.Tensor(shape=(2,), dtype=np.float32), "grip": np.bool_}
    step["contacts"] = kinds.Sequence(np.int64)
    features = {"steps": kinds.Dataset(step), "episode_metadata": {"file_path": kinds.Text()}}

    def episode(length, terminated):
        steps = []
        for t in range(length):
            is_last = t == length - 1
            scale = last_action if is_last else 1
            seen = {
                "image": robot.picture((16, 24), length, t),
                "depth": rng.random((4, 6, 1), np.float32),
                "range": rng.integers(60_000, size=(4, 6, 1), dtype=np.uint16),
                "joints": rng.normal(size=3),
                "cloud": rng.random((5, 3), np.float32),
                "fingers": [t, -t],
                "natural_language_instruction": f"count to {length}",
            }
            action = {"move": scale * rng.random(2, np.float32), "grip": bool(scale * t % 2)}
            flags = {"is_first": t == 0, "is_last": is_last, "is_terminal": is_last and terminated}
            outcome = {"reward": scale * t, "discount": 0.5**t, "contacts": [1] * t}
            steps.append({"observation": seen, "action": action} | outcome | flags)
        return {"steps": steps, "episode_metadata": {"file_path": f"{length}.npy"}}

    identity = tfds.core.DatasetIdentity("made", tfds.core.Version("1.0.0"), str(folder), "made")
    info = tfds.core.DatasetInfo(builder=identity, features=kinds.FeaturesDict(features))
    folder.mkdir(parents=True)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=2)
    writer.initialize_splits(["train", "val"])
    train = [episode(4, True), episode(2, False), episode(6, True)]
    writer.add_examples({"train": train, "val": [episode(3, False)]})
    writer.close_all()


@pytest.mark.parametrize(
    ("last_action", "keys", "has_finals"),
    [(0, [], True), (1, [], False), (1, ["final_rows=is_last"], True), (0, ["final_rows="], False)],
)
def test_import_equals_its_own_reading(tmp_path, last_action, keys, has_finals):
    write_with_tfds(tmp_path / "made/1.0.0", last_action)
    with pytest.warns(rlrec.RlrecWarning) as heard:
        found = rlrec.import_dataset(
            tmp_path / "made", tmp_path / "out.h5", split="train", keys=keys
        )
    messages = " ".join(str(each.message) for each in heard)
    assert "not imported: steps/contacts" in messages
    assert ("final_rows=is_last" in messages) == (last_action == 1 and not keys)
    order = tfds.ReadConfig(interleave_cycle_length=1)
    builder = tfds.builder_from_directory(tmp_path / "made/1.0.0")
    read = tfds.as_numpy(builder.as_dataset(split="train", read_config=order))
    for episode, wanted in zip(found, read, strict=True):
        steps = list(wanted["steps"])
        assert len(episode) == len(steps) - has_finals
        assert episode.terminateds[-1] == steps[-1]["is_terminal"] != episode.truncateds[-1]
        assert episode.reset_info == {"file_path": wanted["episode_metadata"]["file_path"].decode()}
        assert (episode.final_observation is not None) == has_finals
        for t, step in enumerate(steps):
            given = step["observation"]
            assert episode.task == given.pop("natural_language_instruction").decode()
            seen = dict(episode[t].observation if t < len(episode) else episode.final_observation)
            assert robot.error(seen.pop("image"), given.pop("image")) < 2  # by another decoder
            assert_same(seen, given)
            if t < len(episode):
                assert_same(
                    (episode[t].action, episode[t].reward), (step["action"], step["reward"])
                )
                assert episode.extras["discount"][t] == step["discount"]


def test_splits_are_not_mixed(tmp_path):
    write_with_tfds(tmp_path / "made", 0)
    with pytest.raises(rlrec.UsageError, match="train, val. Choose one with --split"):
        rlrec.import_dataset(tmp_path / "made", tmp_path / "out.h5")
    found = quietly(rlrec.import_dataset, tmp_path / "made", tmp_path / "out.h5", split="val")
    assert found.lengths.tolist() == [2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "cut off"),
        (lambda content: content[:99] + b"?" + content[100:], "checksum"),
        (lambda content: b"", "0 of its 6 episodes"),
    ],
)
def test_import_of_a_damaged_shard(demos, tmp_path, damage, message):
    rlrec.export(demos, tmp_path / "in", format="rlds")
    (shard,) = tmp_path.glob("in/*tfrecord*")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.import_dataset(tmp_path / "in", tmp_path / "out.h5")


def test_import_of_envloggers_tfds_backend(unpack, tmp_path):
    folder, truth = unpack("envlogger-1.2")
    found = rlrec.import_dataset(folder / "dataset", tmp_path / "out.h5")
    truth["rewards"] = truth["rewards"].astype(np.float32)  # as TensorFlow stores them
    assert_holds(found, truth)
    assert_same(robot.joined(found, "terminateds"), truth["terminated"])
    assert [each.reset_info["operator"] for each in found] == list(
        truth["episode_metadata/operator"]
    )
