import shutil
import tracemalloc

import gymnasium
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import rlrec
from rlrec.policies.checkpoints.policy import CheckpointPolicy
from tests.core.commands.helpers import CHECKPOINT, COUNTER, PLANES, arrays, by_episode, quick
from tests.core.policies.helpers import OLD, TORQUES, VECTOR, old_case
from tests.core.policies.test_zoo_layout import RETURN_DEVIATION, write_statistics


def naive_sums(rewards, discount):
    steps = range(len(rewards))
    return [sum(discount ** (u - t) * rewards[u] for u in steps[t:]) for t in steps]


def unpadded(batch, name):
    return batch[name][np.arange(batch[name].shape[1]) < batch["valids"][:, None]]


@pytest.mark.slow
@quick(8)
@given(length=st.integers(1, 11), suffix=st.sampled_from(["h5", "npz"]), discount=st.floats(0, 1))
@example(length=4, suffix="zarr", discount=0.9)
@example(length=None, suffix="h5", discount=1)
def test_unpadding_gives_the_original(motley, tmp_path_factory, length, suffix, discount):
    path = tmp_path_factory.mktemp("pad") / f"batch.{suffix}"
    result = rlrec.pad(motley, path, length=length, overlong="split", discount=discount)
    batch, original = arrays(path), arrays(motley)
    rows, length = len(batch["valids"]), length or original["episodes/lengths"].max()
    assert batch["valids"].dtype == np.int32
    assert batch["mask"].tolist() == [[t < n for t in range(length)] for n in batch["valids"]]
    for name, column in original.items():
        if "episodes/" not in name:
            assert batch[name].shape == (rows, length, *column.shape[1:])
            np.testing.assert_array_equal(unpadded(batch, name), column, strict=True)
            assert not any(batch[name][~batch["mask"]].flat)
    sums = [naive_sums(rewards, discount) for rewards in by_episode(original, "rewards")]
    np.testing.assert_allclose(unpadded(batch, "returns"), np.concatenate(sums), atol=1e-12)
    np.testing.assert_array_equal(batch["baselines"], batch["values"], strict=True)

    index = batch["episode_indices"]
    assert batch["seeds"].tolist() == original["episodes/seeds"][index].tolist()
    for leaf in ("position", "pair/1"):
        finals = original[f"episodes/final_observations/{leaf}"]
        seen = [[*o, f] for o, f in zip(by_episode(original, f"observations/{leaf}"), finals)]
        expected = [seen[e][t] for e, t in zip(index, batch["start_steps"] + batch["valids"])]
        np.testing.assert_array_equal(batch[f"final_observations/{leaf}"], expected)
    assert {name: list(each.shape) for name, each in batch.items()} == {
        name: each["shape"] for name, each in result["columns"].items()
    }
    assert rlrec.inspect(path) == result


def test_overlong_episodes(motley, tmp_path):
    original = arrays(motley)
    with pytest.raises(rlrec.RlrecError, match="--length 9, or --overlong cut"):
        rlrec.pad(motley, tmp_path / "cut.h5", length=3)
    result = rlrec.pad(motley, tmp_path / "cut.h5", length=3, overlong="cut")
    batch = arrays(tmp_path / "cut.h5")
    assert batch["valids"].tolist() == np.minimum(original["episodes/lengths"], 3).tolist()
    assert result["cut_steps"] == 100 - batch["valids"].sum()
    kept = np.concatenate([rewards[:3] for rewards in by_episode(original, "rewards")])
    assert unpadded(batch, "rewards").tolist() == kept.tolist()
    np.testing.assert_allclose(batch["returns"][:, 0], original["episodes/returns"])


def naive_advantages(rewards, values, after, discount, decay):
    errors = rewards + discount * np.array([*values[1:], after], float) - values
    return naive_sums(errors, discount * decay)


@pytest.mark.parametrize("block_rows", [7, 1 << 14])
def test_advantages_from_recorded_values(motley, tmp_path, monkeypatch, block_rows):
    monkeypatch.setattr("rlrec.commands.pad.targets.MAX_BLOCK_ROWS", block_rows)
    rlrec.pad(motley, tmp_path / "batch.h5", discount=0.9, gae=0.8)
    batch, original = arrays(tmp_path / "batch.h5"), arrays(motley)
    episodes = list(zip(*(by_episode(original, n) for n in ("rewards", "values", "terminateds"))))
    finals = original["episodes/final_values"]  # with 0 for an episode that terminated
    assert [bool(d[-1]) for _, _, d in episodes] == list(~original["masks/episodes/final_values"])
    expected = [naive_advantages(r, v, end, 0.9, 0.8) for (r, v, _), end in zip(episodes, finals)]
    np.testing.assert_allclose(unpadded(batch, "advantages"), np.concatenate(expected), atol=1e-9)
    sums = [naive_sums(rewards, 0.9) for rewards, _, _ in episodes]
    np.testing.assert_allclose(unpadded(batch, "returns"), np.concatenate(sums), atol=1e-9)


def test_values_of_a_checkpoint_bootstrap_only_truncations(tmp_path):
    options = {"episodes": 8, "policy": CHECKPOINT, "epsilon": 0.9}
    short = rlrec.collect("CartPole-v1", tmp_path / "short.h5", max_episode_steps=20, **options)
    # One step more records the value of each final observation.
    longer = rlrec.collect("CartPole-v1", tmp_path / "longer.h5", max_episode_steps=21, **options)
    rlrec.pad(short, tmp_path / "batch.npz", value_from=CHECKPOINT, discount=0.9, gae=0.8)
    batch = arrays(tmp_path / "batch.npz")
    assert {bool(episode.terminateds[-1]) for episode in short} == {True, False}
    for row, (episode, further) in enumerate(zip(short, longer)):
        after = 0 if episode.terminateds[-1] else further.values[20]
        expected = naive_advantages(episode.rewards, episode.values, after, 0.9, 0.8)
        np.testing.assert_allclose(batch["baselines"][row, : len(episode)], episode.values, 1e-5)
        np.testing.assert_allclose(batch["advantages"][row, : len(episode)], expected, atol=1e-3)


def test_without_values_and_with_vector_rewards(tmp_path):
    vector = rlrec.collect(COUNTER, tmp_path / "v.h5", episodes=2, env_args={"trait": "vector"})
    rlrec.pad(vector, tmp_path / "batch.h5", discount=0.5)
    batch = arrays(tmp_path / "batch.h5")
    assert "baselines" not in batch
    assert batch["returns"][1].tolist() == np.array(naive_sums(vector[1].rewards, 0.5)).tolist()
    with pytest.raises(rlrec.RlrecError, match="vectors"):
        rlrec.pad(vector, tmp_path / "out.h5", gae=0.9)
    with pytest.raises(rlrec.RlrecError, match="Add --value-from"):
        rlrec.pad(rlrec.collect(COUNTER, tmp_path / "s.h5", episodes=2), tmp_path / "out.h5", gae=1)


@pytest.mark.parametrize("suffix", ["h5", "zarr", "npz"])
@pytest.mark.usefixtures("one_thread")
def test_a_long_row_is_not_held_in_memory(tmp_path, suffix):
    source = rlrec.collect(PLANES, tmp_path / "in.h5", episodes=2, env_args={"length": 300})
    path = tmp_path / f"batch.{suffix}"
    rlrec.pad(source, path)  # so that imports are not counted
    tracemalloc.start()
    rlrec.pad(source, path, length=2500, overwrite=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2500 * 2 * 64 * 64 / 2
    observations = arrays(path)["observations"]
    assert np.array_equal(observations[1, :300], source[1].observations)
    assert not observations[:, 300:].any()


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_a_batch_is_no_dataset(motley, tmp_path, suffix):
    path = tmp_path / f"batch.{suffix}"
    assert rlrec.pad(motley, path)["kind"] == "padded"
    with pytest.raises(rlrec.RlrecError, match="padded batch"):
        rlrec.verify(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(rlrec.DamagedError, match="cut off"):
        rlrec.inspect(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.csv", {}, r"\.npz"),
        ("out.npz", {"compression": "zstd"}, "gzip or none"),
        ("out.h5", {"length": 0}, "--length"),
        ("out.h5", {"discount": 1.5}, "from 0 to 1"),
        ("out.h5", {"overlong": "drop"}, "error, cut, split"),
        ("out.h5", {"value_from": "random"}, "has no values"),
    ],
)
def test_bad_options(motley, tmp_path, name, options, message):
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.pad(motley, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@quick(50)
@given(
    shape=array_shapes(min_side=0, max_side=3), axis=st.integers(-4, 3), length=st.integers(0, 5)
)
def test_pad_to_length(shape, axis, length):
    array = np.ones(shape, np.int8)
    if not -len(shape) <= axis < len(shape):
        with pytest.raises(IndexError):
            rlrec.pad_to_length(array, length, axis)
        return
    widths = [(0, 0)] * len(shape)
    widths[axis] = 0, max(0, length - shape[axis])
    padded = rlrec.pad_to_length(array, length, axis)
    np.testing.assert_array_equal(padded, np.pad(array, widths), strict=True)


@quick(50)
@given(st.lists(st.floats(-100, 100), max_size=12), st.floats(0, 1))
def test_discounted_sums(rewards, discount):
    sums = rlrec.discounted_sums(rewards, discount)
    np.testing.assert_allclose(sums, naive_sums(rewards, discount), atol=1e-9)


@pytest.mark.parametrize("bound", [1, np.inf])
def test_values_do_not_need_the_bounds_of_the_actions(tmp_path, bound):
    """`scale-actions` changes the bounds of the actions, and a D4RL file has no bounds."""
    observations, expected, _ = old_case("1.7.0-shared", VECTOR)
    count = len(observations)
    np.savez(
        tmp_path / "flat.npz",
        observations=np.array(observations),
        actions=np.zeros((count, *TORQUES.shape), np.float32),
        rewards=np.zeros(count),
        timeouts=np.arange(count) == count - 1,
    )
    env = gymnasium.Env()
    env.observation_space = VECTOR
    env.action_space = gymnasium.spaces.Box(-bound, bound, TORQUES.shape)
    dataset = rlrec.import_dataset(tmp_path / "flat.npz", tmp_path / "in.h5", env=lambda: env)
    rlrec.pad(dataset, tmp_path / "batch.npz", value_from=OLD / "1.7.0-shared.zip")
    baselines = arrays(tmp_path / "batch.npz")["baselines"]
    np.testing.assert_allclose(baselines[0], expected["value"], atol=1e-4)


def recorded(path, **options):
    options = {"episodes": 3, "policy": CHECKPOINT, "epsilon": 1, **options}
    return rlrec.collect("CartPole-v1", path, **options)


def padded(dataset, folder, **options):
    rlrec.pad(dataset, folder / "batch.npz", overwrite=True, **options)
    return arrays(folder / "batch.npz")


@pytest.mark.parametrize("options", [{}, {"value_from": CHECKPOINT}])
def test_baselines_follow_scaled_rewards(tmp_path, options):
    plain = recorded(tmp_path / "plain.h5")
    halved = recorded(tmp_path / "halved.h5", filters=["scale-rewards:0.5", "cast:float64"])
    scaled = rlrec.transform(halved, tmp_path / "scaled.h5", filters="scale-rewards:20")
    batch = padded(scaled, tmp_path, discount=0.9, gae=0.8, **options)
    expected = [naive_advantages(10 * e.rewards, 10 * e.values, 0, 0.9, 0.8) for e in plain]
    np.testing.assert_allclose(unpadded(batch, "advantages"), np.concatenate(expected), atol=1e-2)
    np.testing.assert_allclose(batch["baselines"], 10 * batch["values"], 1e-5)


def test_scaled_baselines_keep_the_mask_of_the_values(tmp_path):
    options = {"policy": [CHECKPOINT, "random"], "filters": "scale-rewards:2"}
    batch = padded(recorded(tmp_path / "in.h5", **options), tmp_path)
    assert batch["masks/baselines"][:, 0].tolist() == [True, False, True]
    np.testing.assert_array_equal(batch["masks/baselines"], batch["masks/values"])
    np.testing.assert_array_equal(batch["baselines"], 2 * batch["values"])


def squared_rewards(episode):
    return {"rewards": (2 * episode.rewards) ** 2}


@pytest.mark.parametrize(
    "change",
    [
        {"filters": "clip-rewards:0,0.5"},
        {"filters": "scale-rewards:1,shift=1"},
        {"map": squared_rewards},
    ],
)
def test_rewards_that_no_factor_gives_are_not_mixed_with_values(tmp_path, change):
    dataset = rlrec.transform(recorded(tmp_path / "in.h5"), tmp_path / "out.h5", **change)
    for options in ({"gae": 0.9}, {"value_from": CHECKPOINT}):
        with pytest.raises(rlrec.RlrecError, match="more than a factor.*--values-fit"):
            padded(dataset, tmp_path, **options)
        batch = padded(dataset, tmp_path, values_fit=True, **options)
        np.testing.assert_allclose(batch["baselines"], batch["values"], 1e-5)
    with pytest.warns(rlrec.RlrecWarning, match="has `values` but no `baselines`"):
        assert {"values", "baselines"} & padded(dataset, tmp_path).keys() == {"values"}


def test_values_that_a_transform_changed_with_the_rewards_are_taken_to_fit(tmp_path):
    def both(episode):
        return {"rewards": 3 * episode.rewards, "values": 3 * episode.values}

    dataset = rlrec.transform(recorded(tmp_path / "in.h5"), tmp_path / "out.h5", map=both)
    batch = padded(dataset, tmp_path, gae=0.9)
    np.testing.assert_array_equal(batch["baselines"], batch["values"])


def test_values_are_in_the_units_of_the_rewards_or_an_older_releases_are_refused(
    tmp_path, monkeypatch
):
    statistics = write_statistics(tmp_path / "s.pkl", mean=None, norm_reward=True)
    plain = recorded(tmp_path / "plain.h5").column("values")
    with recorded(tmp_path / "in.h5", vecnormalize=statistics) as dataset:
        assert dataset.manifest["sources"][0]["policy"]["reward_scale"] == RETURN_DEVIATION
        batch = padded(dataset, tmp_path, gae=0.9)
    np.testing.assert_allclose(unpadded(batch, "baselines"), RETURN_DEVIATION * plain, 1e-6)

    older_entry = {"name": "a.zip", "kind": "stable-baselines3", "statistics": "s.pkl"}
    monkeypatch.setattr(CheckpointPolicy, "describe", lambda _: [dict(older_entry)])
    older = recorded(tmp_path / "older.h5")
    with pytest.raises(rlrec.RlrecError, match="an older rlrec.*--value-from"):
        padded(older, tmp_path, gae=0.9)
    options = {"gae": 0.9, "value_from": CHECKPOINT, "vecnormalize": statistics}
    again = padded(older, tmp_path, **options)
    np.testing.assert_allclose(again["advantages"], batch["advantages"], atol=1e-3)


@pytest.mark.parametrize("spec", ["normalize", "cast:float16"])
def test_a_checkpoint_is_not_given_changed_observations_unasked(tmp_path, spec):
    dataset = rlrec.transform(recorded(tmp_path / "in.h5"), tmp_path / "out.h5", filters=spec)
    with pytest.raises(rlrec.RlrecError, match="as they are after (normalize|cast).*--values-fit"):
        padded(dataset, tmp_path, value_from=CHECKPOINT)
    assert "baselines" in padded(dataset, tmp_path, value_from=CHECKPOINT, values_fit=True)


def test_the_time_feature_of_each_source_counts_from_its_own_limit(tmp_path):
    def without_last(env):
        space = gymnasium.spaces.Box(-9, 9, (3,))
        return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[:3], space)

    path = shutil.copy(CHECKPOINT, tmp_path)
    (tmp_path / "config.yml").write_text("env_wrapper: wrappers.TimeFeatureWrapper")
    sources = [{"max_episode_steps": 4}, {"max_episode_steps": 8}]
    dataset = recorded(tmp_path / "in.h5", policy=path, wrappers=[without_last], sources=sources)
    batch = padded(dataset, tmp_path, value_from=path)
    np.testing.assert_allclose(batch["baselines"], batch["values"], 1e-5)
