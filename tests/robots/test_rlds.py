"""Exports as TensorFlow Datasets reads them, and imports of what it and envlogger wrote."""

import json
import re
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import rlrec
from rlrec.base.tree import flatten
from rlrec.datasets import view
from rlrec.formats.exporting.demonstrations import image_file
from rlrec.formats.importing.images import decode_image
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

    train = [episode(4, True), episode(2, False), episode(6, True)]
    write_splits(folder, features, {"train": train, "val": [episode(3, False)]})


def write_splits(folder, features, splits):
    identity = tfds.core.DatasetIdentity("made", tfds.core.Version("1.0.0"), str(folder), "made")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    folder.mkdir(parents=True)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=2)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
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
    assert "not imported: contacts" in messages and len(heard) == 1
    order = tfds.ReadConfig(interleave_cycle_length=1)
    builder = tfds.builder_from_directory(tmp_path / "made/1.0.0")
    read = tfds.as_numpy(builder.as_dataset(split="train", read_config=order))
    for episode, wanted in zip(found, read, strict=True):
        steps = list(wanted["steps"])
        assert len(episode) == len(steps) - has_finals
        assert episode.terminateds[-1] == steps[-1]["is_terminal"] != episode.truncateds[-1]
        assert episode.reset_info["file_path"] == wanted["episode_metadata"]["file_path"].decode()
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


def test_every_split_is_imported_unless_one_is_chosen(tmp_path):
    write_with_tfds(tmp_path / "made", 0)
    whole = quietly(rlrec.import_dataset, tmp_path / "made", tmp_path / "whole.h5")
    assert [episode.splits for episode in whole] == [("train",)] * 3 + [("val",)]
    with pytest.raises(rlrec.UsageError, match="no split 'test'. It has train, val"):
        rlrec.import_dataset(tmp_path / "made", tmp_path / "out.h5", split="test")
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


def as_tfds_reads(folder):
    """Each split's episodes, and the shape and the dtype of every feature."""
    builder, order = tfds.builder_from_directory(folder), tfds.ReadConfig(interleave_cycle_length=1)
    splits = {}
    for name in builder.info.splits:
        episodes = tfds.as_numpy(builder.as_dataset(split=name, read_config=order))
        splits[name] = tuple(each | {"steps": tuple(each["steps"])} for each in episodes)
    types = flatten(builder.info.features.get_tensor_info(), "")
    return splits, {name: (each.shape, each.np_dtype) for name, each in types.items()}


def write_any(folder, seed):
    """A dataset with a seeded choice of features, ends, last rows and splits."""
    kinds, rng = tfds.features, np.random.default_rng(seed)

    def tensor(shape, dtype, **options):
        def draw():
            return rng.integers(-99 * (np.dtype(dtype).kind != "u"), 99, shape).astype(dtype)

        return kinds.Tensor(shape=shape, dtype=dtype, **options), draw

    def image(shape, dtype):
        draw = lambda: rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)  # noqa: E731
        return kinds.Image(shape=shape, dtype=dtype, encoding_format="png"), draw

    def text(*choices):
        return kinds.Text(), lambda: choices[rng.integers(len(choices))]

    def some(choices):
        return {name: each for name, each in choices.items() if rng.random() < 0.7}

    depth = kinds.Image(shape=(4, 6, 1), dtype=np.float32), lambda: rng.random((4, 6, 1), "f4")
    seen = {"image": image((16, 24, 3), np.uint8), "deep": image((5, 7, 3), np.uint16)}
    seen |= {"grey": image((16, 16, 1), np.uint8), "rgba": image((4, 4, 4), np.uint8)}
    seen |= {"depth": depth, "cloud": tensor((5, 3), np.float32, encoding="zlib")}
    seen |= {"joints": tensor((3,), np.float64), "label": text("a", "größe", "")}
    seen |= {"stamp": (np.int64, lambda: 2**60 + rng.integers(9)), "token": tensor((2,), np.int32)}
    actions = [tensor((2,), np.float32), tensor((1,), np.int32)]
    actions.append(
        {"move": tensor((2,), np.float64, encoding="bytes"), "grip": tensor((), np.bool_)}
    )
    step = {"observation": some(seen) | {"state": tensor((2,), np.float32)}}
    step |= {
        "action": actions[seed % 3],
        "reward": tensor((1,) * (seed == 2), [np.float32, np.int32][seed % 2]),
    }
    step |= some(
        {"language_embedding": tensor((4,), np.float32), "info": {"x": tensor((), np.uint8)}}
    )
    step |= some({"action_dict": {"speed": tensor((2,), np.float16)}, "note": text("x", "y")})
    instruction = text("reach", "lift the größe cup", "")
    if seed % 4 == 1:
        step["observation"]["natural_language_instruction"] = instruction
    elif seed % 4:
        step["language_instruction"] = instruction
    if seed % 3:
        step["discount"] = (np.float32, (lambda: 1.0) if seed % 3 == 1 else rng.random)
    notes = {"file_path": text("a.npy", "b.npy"), "seed": tensor((), np.int64)}
    notes |= {"has_image": tensor((), np.bool_), "goal": image((4, 4, 3), np.uint8)}
    episode = {"episode_metadata": some(notes) | {"note": text("z")}}
    episode["episode_id"] = (np.str_, lambda: rng.bytes(6) + b"\0\\x80")

    def parts(tree, which):
        return {k: parts(v, which) for k, v in tree.items()} if type(tree) is dict else which(tree)

    def drawn():
        length, terminated = rng.integers(3, 6), rng.random() < 0.5
        steps = [parts(step, lambda each: each[1]()) for _ in range(length)]
        for t, each in enumerate(steps):
            is_last = t == length - 1
            each |= {"is_first": t == 0, "is_last": is_last, "is_terminal": is_last and terminated}
        if seed in (2, 3):  # as where episodes were cut short, and where success comes early
            steps[-1]["is_last"], steps[-2]["is_terminal"] = False, terminated
        if seed % 2:
            steps[-1] |= {key: parts(steps[-1][key], np.zeros_like) for key in ("action", "reward")}
        return parts(episode, lambda each: each[1]()) | {"steps": steps}

    flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    features = parts(episode, lambda each: each[0])
    features["steps"] = kinds.Dataset(parts(step, lambda each: each[0]) | flags)
    splits = ["train", "val", "test"][: 1 + seed % 3]
    write_splits(folder, features, {name: [drawn(), drawn(), drawn()] for name in splits})


@pytest.mark.parametrize("seed", range(6))
def test_a_round_trip_gives_the_same_dataset(tmp_path, seed):
    write_any(tmp_path / "in", seed)
    keys = ["final_rows=is_last"] if seed == 4 else []  # those rows have values of their own
    found = rlrec.import_dataset(tmp_path / "in", tmp_path / "found.h5", keys=keys)
    assert (found[0].final_observation is not None) == (seed % 2 or seed == 4)
    result = rlrec.export(found, tmp_path / "out", format="rlds")
    (back, back_types), (given, types) = (as_tfds_reads(tmp_path / name) for name in ("out", "in"))
    assert back_types == types
    assert_same(back, given)
    assert result["left_out"] in (
        [],
        ["episodes/unfinished"],
        ["episodes/seeds", "episodes/unfinished"],
    )
    assert rlrec.import_dataset(tmp_path / "out", tmp_path / "again.h5").digest == found.digest


def test_tasks_extras_infos_and_a_validation_split_are_exported(demos, tmp_path):
    def label(episode):
        steps = np.arange(len(episode))
        return {"tasks": np.where(steps < 2, "reach", "lift"), "extras/step": steps}

    labelled = rlrec.transform(demos, tmp_path / "in.h5", map=label)
    keys = ["step=extras/step", "observation/qpos=infos/qpos"]
    rlrec.export(labelled, tmp_path / "out", format="rlds", keys=keys, validation=0.3)
    splits, _ = as_tfds_reads(tmp_path / "out")
    assert {name: len(each) for name, each in splits.items()} == {"train": 4, "val": 2}
    for episode in splits["train"] + splits["val"]:
        steps = episode["steps"]
        assert [each["step"] for each in steps] == [*range(len(steps) - 1), 0]
        for t, step in enumerate(steps):
            assert step["language_instruction"] == (b"reach" if t < 2 else b"lift")
            assert_same(step["observation"]["qpos"], step["observation"]["state"][:2])
    back = rlrec.import_dataset(tmp_path / "out", tmp_path / "back.h5", split="val")
    assert_same(back[0].extras["step"], np.arange(len(back[0])))


@pytest.mark.parametrize("is_of_0_2", [False, True])
@pytest.mark.parametrize("has_finals", [False, True])
@pytest.mark.parametrize("terminals", [[0, 0, 0], [1, 1, 1], [0, 1, 0]])
def test_an_export_with_zeros_in_its_last_steps_comes_back_whole(
    tmp_path, terminals, has_finals, is_of_0_2
):
    ends = np.arange(18) % 6 == 5
    arrays = support.counting(18, terminals=ends & np.repeat(terminals, 6).astype(bool))
    arrays |= {"timeouts": ends & ~arrays["terminals"], "rewards": np.zeros(18)}
    arrays["actions"][ends] = 0
    if has_finals:
        arrays["next_observations"] = arrays["observations"] + 1
    source = support.write_flat(tmp_path / "in.npz", **arrays)
    dataset = rlrec.import_dataset(source, tmp_path / "in.h5")
    rlrec.export(dataset, tmp_path / "out", format="rlds", task="count")
    if is_of_0_2:
        (tmp_path / "out/rlrec_export.json").unlink()
        edit_json(tmp_path / "out/dataset_info.json", lambda info: info.pop("citation"))
    back = rlrec.import_dataset(tmp_path / "out", tmp_path / "back.h5")
    assert (back.steps, back.digest) == (18, dataset.digest)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def write_plain(folder, seen, episodes):
    """`episodes` holds an observation, an action and a reward for each row."""
    step = {"observation": seen, "action": np.float32, "reward": np.float32}
    keys = list(step)
    train = [{"steps": [dict(zip(keys, row)) for row in rows]} for rows in episodes]
    write_splits(folder, {"steps": tfds.features.Dataset(step)}, {"train": train})


@pytest.mark.parametrize("last", [lambda before: (before, 0), lambda before: (-1, -1)])
def test_last_rows_that_only_fill_a_place_need_a_flag(tmp_path, last):
    episodes = [[(0, 5, 0), (1, action, 0), (2, *last(action))] for action in (6, 7)]
    write_plain(tmp_path / "in", np.float32, episodes)
    with pytest.raises(rlrec.RlrecError) as caught:
        rlrec.import_dataset(tmp_path / "in", tmp_path / "out.h5")
    for key, steps in zip(re.findall(r"--key (\S+)", str(caught.value)), (2, 3), strict=True):
        found = rlrec.import_dataset(tmp_path / "in", tmp_path / f"{steps}.h5", keys=[key])
        assert found[1].observations.tolist() == list(range(steps))


def test_features_that_cannot_be_read_do_not_block_the_rest(tmp_path):
    kinds = tfds.features
    seen = {"x": np.float32, "crop": kinds.Image(shape=(None, None, 3)), "file": np.str_}
    seen |= {"names": kinds.Tensor(shape=(2,), dtype=np.str_), "off": np.str_}
    frame = robot.picture((16, 24), 0, 0)

    def observed(t):
        others = {
            "names": ["a", "b"],
            "file": image_file(frame),
            "off": image_file(frame) * (t < 1),
        }
        return {"x": t, "crop": frame[: 4 + t]} | others

    write_plain(tmp_path / "in", seen, [[(observed(t), t, t) for t in range(3)]])
    with pytest.warns(rlrec.RlrecWarning, match="names, observation/crop, observation/off"):
        (episode,) = rlrec.import_dataset(tmp_path / "in", tmp_path / "out.h5")
    assert_same(episode.observations, {"x": np.arange(3), "file": np.array([frame] * 3)})


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_of_16_bits_is_exact(channels):
    image = np.random.default_rng(0).integers(2**16, size=(9, 11, channels), dtype=np.uint16)
    assert_same(decode_image(tf.io.encode_png(image).numpy()), image)


@pytest.mark.usefixtures("one_thread")
def test_a_record_takes_a_small_multiple_of_its_size(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(40, 200, 200, 3), dtype=np.uint8)
    seen = tfds.features.Tensor(shape=frames.shape[1:], dtype=np.uint8)
    write_plain(tmp_path / "in", seen, [[(frame, t, t) for t, frame in enumerate(frames)]])
    monkeypatch.setattr(view, "BLOCK_BYTES", 1 << 18)
    tracemalloc.start()
    try:
        found = rlrec.import_dataset(tmp_path / "in", tmp_path / "out.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * next(tmp_path.glob("in/*tfrecord*")).stat().st_size
    assert_same(found[0].observations, frames)


def test_a_folder_that_is_not_damaged_is_not_called_so(tmp_path):
    write_with_tfds(tmp_path / "in", 0)
    next(tmp_path.glob("in/*val.tfrecord*")).unlink()
    with pytest.raises(rlrec.RlrecError, match="Download all of `val`.*--split train"):
        rlrec.import_dataset(tmp_path / "in", tmp_path / "out.h5")
    wide = {"filepathTemplate": "{SHARD_INDEX:2000000000}"}
    edit_json(tmp_path / "in/dataset_info.json", lambda info: info["splits"][0].update(wide))
    with pytest.raises(rlrec.RlrecError, match="names no file"):
        rlrec.import_dataset(tmp_path / "in", tmp_path / "out.h5", split="train")


def test_features_in_their_form_before_version_4_5(tmp_path):
    def old(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    write_plain(tmp_path / "in", np.float32, [[(t, t, t) for t in range(3)]])
    number = old("feature.Tensor", {"shape": [], "dtype": "float32"})
    step = old(
        "features_dict.FeaturesDict", dict.fromkeys(("observation", "action", "reward"), number)
    )
    steps = old("dataset_feature.Dataset", {"feature": step, "length": None})
    (tmp_path / "in/features.json").write_text(
        json.dumps(old("features_dict.FeaturesDict", {"steps": steps}))
    )
    found = rlrec.import_dataset(tmp_path / "in", tmp_path / "found.h5")
    rlrec.export(found, tmp_path / "out", format="rlds")
    assert_same(as_tfds_reads(tmp_path / "out")[0], as_tfds_reads(tmp_path / "in")[0])


def test_joined_imports_keep_what_each_had(tmp_path):
    def imported(name, first, has_finals, discount):
        vector = tfds.features.Tensor(shape=(1,), dtype=np.float32, doc=f"of {name}")
        flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
        kinds = {"observation": {"state": vector}, "action": vector, "embedding": vector}
        kinds |= flags | {"reward": np.float32, "discount": np.float32}
        steps = [
            {"observation": {"state": [first + t]}, "embedding": [first + t], "reward": 0}
            | {"action": [0 if has_finals and t == 3 else t + 1], "discount": discount}
            | dict(zip(flags, (t == 0, t == 3, False)))
            for t in range(4)
        ]
        features = {"steps": tfds.features.Dataset(kinds), "episode_metadata": {"id": np.int32}}
        episodes = [{"steps": steps, "episode_metadata": {"id": first}}]
        write_splits(tmp_path / name, features, {"train": episodes})
        return quietly(rlrec.import_dataset, tmp_path / name, tmp_path / f"{name}.h5")

    both = [imported("a", 10, False, 1), imported("b", 20, True, 0.5)]
    joined = quietly(rlrec.concat, both, tmp_path / "joined.h5")
    quietly(rlrec.export, joined, tmp_path / "out", format="rlds", allow_missing_finals=True)
    splits, _ = as_tfds_reads(tmp_path / "out")
    for episode, first, discount in zip(splits["train"], (10, 20), (1, 0.5), strict=True):
        assert episode["episode_metadata"]["id"] == first
        assert [step["embedding"][0] for step in episode["steps"]] == list(range(first, first + 4))
        assert [step["discount"] for step in episode["steps"]] == [discount] * 4
