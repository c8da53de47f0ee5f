"""Each layout, read with plain NumPy and h5py, against the dataset's steps."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import rlrec
from tests.core.formats.support import (
    IMAGE,
    NESTED,
    VECTOR,
    Planned,
    all_observations,
    assert_same,
    counting,
    quietly,
    record,
    steps_of,
    without_finals,
    write_flat,
)
from tests.support.shell import run_json

CORE_FORMATS = ["minari", "d4rl", "d3rlpy", "dreamer", "pl-dreamer", "torchrl", "npz"]


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    return record(tmp_path_factory.mktemp("export") / "vectors.h5")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    observations = spaces.Dict({"pixels": IMAGE, "joints": VECTOR})
    path = tmp_path_factory.mktemp("export") / "pictures.zarr"
    return record(path, observations, spaces.Box(-1, 1, (2,)))


def read_hdf5(path):
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(lambda n, a: arrays.update({n: a[()]} if hasattr(a, "shape") else {}))
    return arrays


def episode_files(folder):
    return [(path.name, dict(np.load(path))) for path in sorted(folder.glob("*.npz"))]


def test_d4rl(vectors, tmp_path, blocks):
    result = rlrec.export(vectors, tmp_path / "out.hdf5", format="d4rl")
    file = read_hdf5(tmp_path / "out.hdf5")
    assert len(file["rewards"]) == vectors.steps
    for row, (_, t, step) in enumerate(steps_of(vectors)):
        names = ("observations", "actions", "rewards", "next_observations", "terminals")
        assert_same(tuple(file[name][row] for name in names), tuple(step[:5]))
        assert file["timeouts"][row] == (step.truncated and not step.terminated)
        assert file["infos/time"][row] == t + 1
        assert file["masks/infos/rare"][row] == (t == 1)
    assert "episodes/seeds" in result["left_out"]
    assert "not timeouts" in result["notes"][0]


def test_npz(vectors, tmp_path, blocks):
    rlrec.export(vectors, tmp_path / "out.npz", format="npz")
    file = dict(np.load(tmp_path / "out.npz", allow_pickle=False))
    names = ("observations", "actions", "rewards", "next_observations", "terminateds", "truncateds")
    for row, (_, t, step) in enumerate(steps_of(vectors)):
        assert_same(tuple(file[name][row] for name in names), tuple(step[:6]))
        assert file["infos/word"][row] == ('"gr\\u00f6\\u00dfe"' if t == 1 else "")
    assert_same(file["episodes/seeds"], vectors.seeds)
    assert_same(file["episodes/lengths"], vectors.lengths)


def test_d3rlpy(vectors, tmp_path, blocks):
    rlrec.export(vectors, tmp_path / "out.h5", format="d3rlpy")
    file = read_hdf5(tmp_path / "out.h5")
    assert file["num_episodes"] == len(vectors)
    for i, episode in enumerate(vectors):
        terminated = episode.terminateds[-1]
        rows = len(episode) + (not terminated)
        assert file[f"terminated_{i}"] == terminated
        assert_same(file[f"observations_{i}"], all_observations(episode)[:rows])
        assert_same(file[f"actions_{i}"], np.append(episode.actions, 0)[:rows, None])
        assert_same(file[f"rewards_{i}"], np.append(episode.rewards, 0)[:rows, None])


def test_dreamer(vectors, tmp_path, blocks):
    rlrec.export(vectors, tmp_path / "out", format="dreamer")
    for (name, file), episode in zip(episode_files(tmp_path / "out"), vectors, strict=True):
        assert name.endswith(f"-{len(episode) + 1}.npz")
        rows = [(episode[0].observation, [0, 0, 0], 0, 1, True, False, False)]
        for step in (episode[t] for t in range(len(episode))):
            action, is_last = np.eye(3)[step.action], step.terminated or step.truncated
            ends = 1 - step.terminated, False, is_last, step.terminated
            rows.append((step.next_observation, action, step.reward, *ends))
        keys = ("state", "action", "reward", "discount", "is_first", "is_last", "is_terminal")
        assert_same(file, dict(zip(keys, map(np.array, zip(*rows)))))


def test_dreamer_has_its_image_channels_last(pictures, tmp_path):
    for filters, channels in ((), 3), (["channels-first"], 3), (["grey"], 1):
        out = tmp_path / "out"
        rlrec.export(pictures, out, format="dreamer", filters=filters, overwrite=True)
        for (_, file), episode in zip(episode_files(out), pictures, strict=True):
            assert file["image"].shape == (len(episode) + 1, 36, 40, channels)
            assert_same(file["state"][1:], episode.next_observations["joints"])
            if channels == 3:
                assert_same(file["image"][1:], episode.next_observations["pixels"])


def test_a_stack_of_one_colour_frame_is_an_image(pictures, tmp_path):
    def stack(episode):
        frames = [*episode.observations["pixels"], episode.final_observation["pixels"]]
        return {"observations/pixels": np.array(frames)[:, None]}

    stacked = rlrec.transform(pictures, tmp_path / "stacked.h5", map=stack)
    assert stacked.observation_space["pixels"].shape == (1, 36, 40, 3)
    for format in ("dreamer", "pl-dreamer"):
        for name, dataset in ("plain", pictures), ("stacked", stacked):
            rlrec.export(dataset, tmp_path / f"{name}-{format}", format=format)
        files = [episode_files(tmp_path / f"{name}-{format}") for name in ("plain", "stacked")]
        for (_, expected), (_, got) in zip(*files, strict=True):
            assert_same(got, expected)


def test_pl_dreamer(pictures, tmp_path, blocks):
    result = rlrec.export(pictures, tmp_path / "out", format="pl-dreamer")
    assert "observations/joints" in result["left_out"]
    for (_, file), episode in zip(episode_files(tmp_path / "out"), pictures, strict=True):
        rows = [(episode[0].observation["pixels"], [0, 0], 0, False)]
        for step in (episode[t] for t in range(len(episode))):
            done = step.terminated or step.truncated
            rows.append((step.next_observation["pixels"], step.action, step.reward, done))
        images, actions, rewards, dones = (np.array(each, np.float32) for each in zip(*rows))
        expected = {"obs": images.transpose(0, 3, 1, 2), "action": actions, "reward": rewards}
        assert_same(file, expected | {"done": dones, "count": len(episode) + 1})
        assert [file[key].dtype for key in (*expected, "done")] == [np.float32] * 3 + [bool]


def test_minari(vectors, minari_root, blocks):
    with pytest.warns(rlrec.RlrecWarning, match="cannot recover its environment"):
        rlrec.export(vectors, minari_root / "group/toy-v0", format="minari")
    data = minari_root / "group/toy-v0/data"
    assert json.loads((data / "metadata.json").read_text())["dataset_id"] == "group/toy-v0"
    with h5py.File(data / "main_data.hdf5") as file:
        for i, episode in enumerate(vectors):
            group = file[f"episode_{i}"]
            assert group.attrs["seed"] == episode.seed
            assert_same(group["observations"][:], all_observations(episode))
            assert_same(group["truncations"][:], episode.truncateds)
            assert_same(group["infos/time"][:], np.arange(len(episode) + 1))
            assert_same(group["infos/deep/pair"][:, 1], np.arange(len(episode) + 1))


def test_a_truncated_step_without_a_next_observation_is_never_exported_with_one(tmp_path, blocks):
    dataset = without_finals(tmp_path)
    allowed = {"allow_missing_finals": True}
    result = rlrec.export(dataset, tmp_path / "dreamer", format="dreamer", **allowed)
    assert "of 3 truncated episodes (the only step of 1) and writes zeros" in result["notes"][0]
    assert (result["episodes"], result["steps"]) == (3, 5)
    states = [file["state"][:, 0].tolist() for _, file in episode_files(tmp_path / "dreamer")]
    assert states == [[1, 2, 3], [4, 5, 0], [7, 8]]

    quietly(rlrec.export, dataset, tmp_path / "bare-v0", format="minari", **allowed)
    back = rlrec.import_dataset(tmp_path / "bare-v0", tmp_path / "back.h5")
    assert [episode.final_observation for episode in back] == [[3], None, [8]]
    assert [episode.total_reward for episode in back] == [3, 9, 7]

    rlrec.export(back, tmp_path / "plain.npz", format="npz")
    assert "next_observations" not in np.load(tmp_path / "plain.npz")
    rlrec.export(back, tmp_path / "masked.npz", format="npz", **allowed)
    file = np.load(tmp_path / "masked.npz")
    assert file["next_observations"][:, 0].tolist() == [2, 3, 5, 0, 8]
    assert file["masks/next_observations"].tolist() == [1, 1, 1, 0, 1]
    assert file["truncateds"].tolist() == [0, 1, 0, 0, 1]

    rlrec.export(dataset, tmp_path / "out.npz", format="npz")
    assert "next_observations" not in np.load(tmp_path / "out.npz")
    assert (
        rlrec.import_dataset(tmp_path / "out.npz", tmp_path / "whole.h5").digest == dataset.digest
    )

    rlrec.export(dataset, tmp_path / "out.hdf5", format="d4rl")
    file = read_hdf5(tmp_path / "out.hdf5")
    assert len(file["rewards"]) == 8 and "next_observations" not in file


@pytest.mark.parametrize("format", ["d3rlpy", "dreamer", "minari", "ogbench", "torchrl"])
@pytest.mark.parametrize("episode", [0, 1], ids=["truncated", "terminated"])
def test_a_lost_step_and_false_zeros_need_the_users_consent(tmp_path, format, episode):
    dataset = rlrec.select(without_finals(tmp_path), tmp_path / "one.h5", episodes=episode)
    out = tmp_path / ("out.npz" if format == "ogbench" else "out-v0")
    is_cut = episode == 0 or format == "ogbench"
    # Nothing follows a terminal step in d3rlpy's file.
    needs_consent = (format, episode) != ("d3rlpy", 1)
    if needs_consent:
        advice = f"--allow-missing-finals, which {'drops' if is_cut else 'writes zeros'}"
        with pytest.raises(rlrec.RlrecError, match=advice):
            rlrec.export(dataset, out, format=format)
        assert not list(tmp_path.glob("out*"))
    if format == "minari":  # once through the flag itself
        flags = "--format", format, "--allow-missing-finals"
        result = run_json("export", dataset.path, "-o", out, *flags)
    else:
        result = rlrec.export(dataset, out, format=format, allow_missing_finals=needs_consent)
    assert result["steps"] == dataset.steps - is_cut


def test_the_next_observation_of_an_absent_agent_is_masked(tmp_path, blocks):
    dataset = rlrec.collect("tests.support.games:shifts", tmp_path / "a.h5", episodes=2)
    rlrec.export(dataset, tmp_path / "a.npz", format="npz")
    file, steps = np.load(tmp_path / "a.npz"), [e[t] for e in dataset for t in range(len(e))]
    for agent in ("early", "late"):
        present = [step.next_observation[agent] is not None for step in steps]
        assert file[f"masks/next_observations/{agent}/place"].tolist() == present
    assert rlrec.import_dataset(tmp_path / "a.npz", tmp_path / "b.h5").digest == dataset.digest


WORDS = spaces.Dict({"a,b": spaces.Text(4), "v": VECTOR})
RAGGED = spaces.Dict({"list": spaces.Sequence(spaces.Discrete(2)), "v": VECTOR})


@pytest.mark.parametrize(
    "format, space, filters",
    [
        ("d4rl", NESTED, ["flatten"]),
        ("d4rl", WORDS, ["drop:a%2Cb", "flatten"]),
        ("d3rlpy", spaces.Discrete(4), ["flatten"]),
        ("d3rlpy", NESTED, ["pick:a/grid", "flatten"]),
        ("dreamer", spaces.Dict({"i": IMAGE, "n": spaces.Discrete(4)}), ["flatten:key=n"]),
        ("dreamer", spaces.Box(0, 255, (20, 20, 3)), ["cast:uint8"]),
        ("pl-dreamer", spaces.Dict({"left": IMAGE, "right": IMAGE}), ["pick:left"]),
        ("torchrl", WORDS, ["drop:a%2Cb"]),
        ("minari", RAGGED, ["drop:list"]),
    ],
)
def test_a_refusal_names_a_filter_that_works(tmp_path, format, space, filters):
    dataset, out = record(tmp_path / "in.h5", space, episodes=3), tmp_path / "out-v0"
    with pytest.raises(rlrec.RlrecError, match=f"cannot hold.*--filter {filters[0]}"):
        rlrec.export(dataset, out, format=format)
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]
    result = quietly(rlrec.export, dataset, out, format=format, filters=filters)
    assert result["steps"] == dataset.steps


@pytest.mark.parametrize(
    "format, settings, message",
    [
        ("d3rlpy", {"reward_size": 2}, r"rewards of shape \(2,\)"),
        ("d4rl", {"actions": spaces.Tuple([VECTOR, VECTOR])}, "action of several parts"),
        ("dreamer", {"actions": spaces.MultiDiscrete([2, 2])}, "MultiDiscrete actions"),
        ("pl-dreamer", {}, "--pixels"),
    ],
)
def test_other_refusals(tmp_path, format, settings, message):
    dataset = record(tmp_path / "in.h5", **settings, episodes=2)
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.export(dataset, tmp_path / "out", format=format)


@pytest.mark.parametrize(
    "name, format, message",
    [
        ("out", "minary", "Did you mean minari"),
        ("toy", "minari", "NAME-v0"),
        ("root/data/toy-v0", "minari", "not a Minari id"),
        ("out.zarr", "dreamer", "It is a folder"),
        ("out.h5", "npz", "End the name in .npz"),
    ],
)
def test_bad_names(vectors, tmp_path, name, format, message):
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.export(vectors, tmp_path / name, format=format)
    assert not (tmp_path / name).exists()


def test_nothing_is_overwritten_unasked(vectors, tmp_path):
    rlrec.export(vectors, tmp_path / "out", format="dreamer")
    with pytest.raises(rlrec.RlrecError, match="--overwrite"):
        rlrec.export(vectors, tmp_path / "out", format="dreamer")
    rlrec.export(vectors[:2], tmp_path / "out", format="dreamer", overwrite=True)
    assert len(episode_files(tmp_path / "out")) == 2
    with pytest.raises(rlrec.RlrecError, match="did not write"):
        rlrec.export(vectors, tmp_path, format="dreamer", overwrite=True)
    with pytest.raises(rlrec.UsageError, match="also an input"):
        rlrec.export(vectors, vectors.path, format="d4rl", overwrite=True)


@pytest.fixture(scope="module")
def one_long_episode(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("long"), 1_000
    images = np.zeros((steps, 64, 64, 3), np.uint8)
    actions = np.full((steps, 1), 0.5)
    columns = counting(steps, observations=images, next_observations=images, actions=actions)
    source = write_flat(folder / "long.npz", **columns)
    return rlrec.import_dataset(source, folder / "long.h5", episode_length=steps)


@pytest.mark.parametrize("format", CORE_FORMATS)
@pytest.mark.usefixtures("one_thread")
def test_memory_does_not_hold_an_episode(one_long_episode, tmp_path, monkeypatch, format):
    monkeypatch.setattr("rlrec.datasets.view.BLOCK_BYTES", 1 << 18)
    reports = []
    tracemalloc.start()
    try:
        options = {"format": format, "progress": lambda *report: reports.append(report)}
        quietly(rlrec.export, one_long_episode, tmp_path / "out-v0", **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10e6  # the episode has 12 MB
    # The first export of a dataset also reports checking the columns that it did not read.
    exported = [report for report in reports if report[0] == "steps exported"]
    assert len(exported) > 10 and exported[-1] == ("steps exported", 1_000, 1_000)


@pytest.mark.parametrize("brightest", [1.0, 200.5])
def test_pl_dreamer_looks_at_floats_that_a_uint8_space_gave(tmp_path, brightest):
    frames = np.full((2, *IMAGE.shape), 0.5)
    frames[1] = brightest
    flat = counting(2, terminals=[0, 1], timeouts=[0, 0]) | {"observations": frames}
    source = write_flat(tmp_path / "flat.npz", **flat)
    env = Planned(IMAGE, spaces.Box(-1, 1, (1,)), [], None)
    dataset = quietly(rlrec.import_dataset, source, tmp_path / "in.h5", env=lambda: env)
    if brightest == 1:
        with pytest.raises(rlrec.RlrecError, match="up to 1 and not 255"):
            rlrec.export(dataset, tmp_path / "out", format="pl-dreamer")
        return
    quietly(rlrec.export, dataset, tmp_path / "out", format="pl-dreamer", allow_missing_finals=True)
    (file,) = (tmp_path / "out").glob("*.npz")
    assert np.load(file)["obs"][:2, 0, 0, 0].tolist() == [0.5, 200.5]
