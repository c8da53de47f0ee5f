"""Minari reads what rlrec exports, and rlrec imports what Minari wrote."""

import os
import signal
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.cli import app
from minari.data_collector import EpisodeBuffer
from typer.testing import CliRunner

import rlrec
from rlrec.base.tree import flatten, map_leaves
from tests.core.formats.support import IMAGE, NESTED, VECTOR, assert_same, quietly, record

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None")
STORAGES = ["hdf5", "arrow", "parquet"]


class Forgetful(gymnasium.Wrapper):
    pass


class Doubled(gymnasium.RewardWrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env):
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def reward(self, reward):
        return 2 * reward


def assert_same_episodes(theirs, ours):
    assert theirs.total_steps == ours.steps
    for their, our in zip(theirs.iterate_episodes(), ours, strict=True):
        assert_same(map_leaves(lambda rows: rows[:-1], their.observations), our.observations)
        assert_same(map_leaves(lambda rows: rows[1:], their.observations), our.next_observations)
        assert_same(
            (their.actions, their.rewards, their.terminations, their.truncations),
            (our.actions, our.rewards, our.terminateds, our.truncateds),
        )


def seeds_of(theirs):
    described = theirs.storage.get_episode_metadata(range(theirs.total_episodes))
    return [each.get("seed") for each in described]


@pytest.mark.parametrize(
    "env, options",
    [
        ("CartPole-v1", {"max_episode_steps": 7}),
        ("Hopper-v5", {}),
        ("Blackjack-v1", {}),
        ("Taxi", {"max_episode_steps": 5}),
        ("MiniGrid-Empty-5x5-v0", {}),
        ("Pendulum-v1", {"wrappers": ["gymnasium.wrappers:FrameStackObservation(stack_size=2)"]}),
        ("Pendulum-v1", {"pixels": True, "pixel_size": "32", "max_episode_steps": 3}),
        ("Pendulum-v1", {"filters": ["stack:2", "clip-rewards"], "max_episode_steps": 5}),
        ("Pendulum-v1", {"filters": ["scale-actions"], "max_episode_steps": 5}),
        ("CartPole-v1", {"reset_options": {"low": 0.1, "high": 0.15}}),
        ("ALE/Breakout-v5", {"preset": "atari", "max_episode_steps": 6}),
    ],
)
def test_minari_loads_an_export_and_replays_it(root, tmp_path, env, options):
    ours = rlrec.collect(env, tmp_path / "in.h5", episodes=3, **options)
    rlrec.export(ours, root / "mine/test-v0", format="minari")
    theirs = minari.load_dataset("mine/test-v0")
    assert_same_episodes(theirs, ours)
    assert seeds_of(theirs) == ours.seeds.tolist()
    for episode in theirs.iterate_episodes():
        assert all(len(rows) == len(episode) + 1 for rows in flatten(episode.infos, "").values())
    with theirs.recover_environment() as recovered:
        episode = ours[2]
        recovered.reset(seed=episode.seed)
        for t in range(len(episode)):
            assert_same(recovered.step(episode.actions[t])[:4], (
                episode[t].next_observation, episode[t].reward, *episode[t][4:6]
            ))  # fmt: skip
    assert rlrec.import_dataset("mine/test-v0", tmp_path / "back.h5").digest == ours.digest


@pytest.mark.parametrize(
    "space", [NESTED, IMAGE, spaces.Dict({"say": spaces.Text(9), "v": VECTOR})]
)
def test_minari_loads_every_kind_of_space(root, tmp_path, space):
    ours = record(tmp_path / "in.h5", space, spaces.MultiDiscrete([2, 3]))
    quietly(rlrec.export, ours, root / "test-v0", format="minari")
    theirs = minari.load_dataset("test-v0")
    assert_same_episodes(theirs, ours)
    assert (theirs.observation_space, theirs.action_space) == (space, ours.action_space)


def test_minaris_commands_even_beside_a_killed_export(root, tmp_path):
    ours = rlrec.collect("CartPole-v1", tmp_path / "in.h5", episodes=3, max_episode_steps=7)
    rlrec.export(ours, root / "seven-v0", format="minari")
    code = (
        "import os, sys, rlrec; "
        "rlrec.export(*sys.argv[1:], format='minari', progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    killed = subprocess.run([sys.executable, "-c", code, ours.path, root / "killed-v0"])
    assert killed.returncode == -signal.SIGKILL and "killed-v0.partial" in os.listdir(root)
    assert list(minari.list_local_datasets()) == ["seven-v0"]
    assert minari.load_dataset("seven-v0").recover_environment().spec.max_episode_steps == 7
    for command, expected in (["list", "local"], "seven-v0"), (["show", "seven-v0"], "CartPole-v1"):
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0 and expected in result.output


def test_a_wrapper_that_does_not_record_its_arguments(root, tmp_path):
    ours = rlrec.collect("CartPole-v1", tmp_path / "in.h5", episodes=2, wrappers=[Forgetful])
    with pytest.warns(rlrec.RlrecWarning, match=r"cannot recover.*Forgetful does not record"):
        rlrec.export(ours, root / "test-v0", format="minari", trust_code=True)
    theirs = minari.load_dataset("test-v0")
    assert_same_episodes(theirs, ours)
    assert theirs.env_spec is None


def test_an_environment_that_is_seeded_when_built_is_recovered(root, tmp_path):
    gymnasium.register("Built-v0", "tests.core.envs.test_rebuilding:SeededWhenBuilt")
    ours = quietly(rlrec.collect, "Built-v0", tmp_path / "in.h5", episodes=3, env_args={"seed": 3})
    rlrec.export(ours, root / "test-v0", format="minari")
    del gymnasium.registry["Built-v0"]
    recovered = minari.load_dataset("test-v0").recover_environment()
    for episode in reversed(ours):
        assert_same(recovered.reset(seed=episode.seed)[0], episode.observations[0])


def doubled_rewards(episode):
    return {"rewards": 2 * episode.rewards}


@pytest.mark.parametrize("case", ["transform", "batched", "batched by Gymnasium"])
def test_no_other_environment_is_recovered(root, tmp_path, case, recwarn):
    name = "ALE/Pong-v5" if case == "batched" else "CartPole-v1"
    options = {} if case == "transform" else {"vector": True, "num_envs": 2}
    ours = rlrec.collect(name, tmp_path / "in.h5", episodes=2, max_episode_steps=4, **options)
    if case == "transform":
        ours = rlrec.transform(ours, tmp_path / "changed.h5", map=doubled_rewards)
    rlrec.export(ours, root / "test-v0", format="minari")
    theirs = minari.load_dataset("test-v0")
    if case == "batched by Gymnasium":
        assert theirs.recover_environment().spec.id == name
    else:
        assert case in str(recwarn.pop(rlrec.RlrecWarning).message)
        with pytest.raises(ValueError, match="cannot be recovered"):
            theirs.recover_environment()


def collect_with_minari(env, storage, seeds, **options):
    collector = minari.DataCollector(env, data_format=storage, **options)
    collector.action_space.seed(0)
    for seed in seeds:
        collector.reset(seed=seed)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    return collector.create_dataset("theirs-v0", algorithm_name="dice", author="someone")


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
@pytest.mark.filterwarnings("error::rlrec.RlrecWarning")
def test_import_of_what_minari_collected(root, tmp_path, storage, env):
    theirs = collect_with_minari(gymnasium.make(env, max_episode_steps=15), storage, range(12))
    ours = rlrec.import_dataset(root / "theirs-v0", tmp_path / "out.h5")
    assert_same_episodes(theirs, ours)
    assert ours.seeds.tolist() == list(range(12))
    assert ours.observation_space == theirs.observation_space
    assert (ours.meta["author"], ours.manifest["sources"][0]["policy"]["name"]) == (
        ["someone"],
        "dice",
    )
    rlrec.export(ours, root / "again-v0", format="minari")
    spec = minari.load_dataset("again-v0").recover_environment().spec
    assert (spec.id, spec.max_episode_steps) == (env, 15)


@pytest.mark.parametrize("storage", STORAGES)
def test_import_of_infos_and_huge_seeds(root, tmp_path, storage):
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    rng = np.random.default_rng(0)

    def buffer(seed):
        infos = {"n": [0, 1, 2], "deep": {"grid": rng.random((3, 2, 2))}, "say": ["a", "é", ""]}
        columns = [0, 1, 2], [2, 2], [0.0, 1.0], [False, True], [False, False]
        return EpisodeBuffer(None, seed, {"level": 3}, *columns, infos)

    buffers = [buffer(5), buffer(None), buffer(2**64 - 1)]
    minari.create_dataset_from_buffers("theirs-v0", buffers, env, data_format=storage)
    with pytest.warns(rlrec.RlrecWarning, match="minari_seed"):
        ours = rlrec.import_dataset(root / "theirs-v0", tmp_path / "out.h5")
    assert [episode.seed for episode in ours] == [5, None, None]
    assert ours[2].reset_info["minari_seed"] == 2**64 - 1
    for episode, written in zip(ours, buffers):
        assert_same(episode.infos, map_leaves(lambda rows: rows[1:], written.infos))
        assert_same(episode.reset_info["deep"]["grid"], written.infos["deep"]["grid"][0])
        assert episode.reset_options == {"level": 3}
        assert "minari_options" not in episode.reset_info


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [True, False])
def test_import_of_images(root, tmp_path, storage, jpeg, recwarn):
    space = spaces.Dict({"image": IMAGE, "say": spaces.Text(3), "v": VECTOR}, seed=0)
    samples = [space.sample() for _ in range(3)]
    observations = {key: [sample[key] for sample in samples] for key in space}
    buffer = EpisodeBuffer(0, 1, None, observations, [0, 1], [0.0, 1.0], [False] * 2, [False, True])
    theirs = minari.create_dataset_from_buffers(
        "theirs-v0",
        [buffer],
        observation_space=space,
        action_space=spaces.Discrete(2),
        data_format=storage,
        jpeg_encoding=jpeg,
    )
    assert_same_episodes(theirs, rlrec.import_dataset(root / "theirs-v0", tmp_path / "out.h5"))
    assert any("JPEG, which is lossy" in str(each.message) for each in recwarn) == jpeg


@pytest.mark.parametrize("storage", STORAGES)
def test_an_episodes_reset_options_are_replayed(root, tmp_path, storage):
    options = {"low": 0.1, "high": 0.15}
    env = minari.DataCollector(gymnasium.make("CartPole-v1"), data_format=storage)
    for seed in range(2):
        env.reset(seed=seed, options=options if seed else None)
        while not any(env.step(0)[2:4]):
            pass
    env.create_dataset("narrow-v0", algorithm_name="left")
    ours = rlrec.import_dataset(root / "narrow-v0", tmp_path / "a.h5")
    report = rlrec.verify(ours.path, replay=True)
    assert (report["problems"], report["warnings"], report["replay"]["episodes"]) == ([], [], 2)
    assert [episode.reset_options for episode in ours] == [None, options]
    rlrec.export(ours, root / "again-v0", format="minari")
    again = minari.load_dataset("again-v0")
    assert_same_episodes(again, ours)
    described = again.storage.get_episode_metadata(range(2))
    assert [each.get("options") for each in described] == [None, options]
    assert again[0].infos == {}


def test_minari_in_and_out_keeps_what_describes_it(root, tmp_path):
    env = minari.DataCollector(Doubled(gymnasium.make("CartPole-v1", sutton_barto_reward=True)))
    env.reset(seed=0)
    while not any(env.step(0)[2:4]):
        pass
    theirs = env.create_dataset(
        "theirs-v0",
        eval_env="CartPole-v1",
        algorithm_name="left",
        author={"a team", "another"},
        author_email="team@example.org",
        description="Falls to the right.",
        ref_min_score=10.0,
        ref_max_score=500.0,
        requirements=["gymnasium>=1.0"],
    )
    theirs.storage.update_metadata({"licence": "MIT"})
    ours = rlrec.import_dataset("theirs-v0", tmp_path / "a.h5")
    rlrec.export(ours, root / "again-v0", format="minari")
    again = minari.load_dataset("again-v0")
    of_files = {"dataset_id", "dataset_size", "minari_version", "jpeg_encoding"}
    for key in theirs.storage.metadata.keys() - of_files:
        assert again.storage.metadata[key] == theirs.storage.metadata[key], key
    assert minari.get_normalized_score(again, np.array([255.0])) == [0.5]
    assert isinstance(again.recover_environment(), Doubled)
    with pytest.warns(rlrec.RlrecWarning, match="reference scores are left out"):
        rlrec.export(ours, root / "signs-v0", format="minari", filters=["clip-rewards"])
    signs = minari.load_dataset("signs-v0")
    assert "ref_max_score" not in signs.storage.metadata
    recovered = signs.recover_environment()
    recovered.reset(seed=0)
    assert [recovered.step(0)[1] for _ in signs[0].rewards] == signs[0].rewards.tolist()


def test_meta_fills_minaris_own_fields(root, tmp_path):
    meta = {"author": "a team", "description": "Dice.", "total_steps": 1}
    options = {"low": 0.1, "high": 0.15}
    ours = rlrec.collect(
        "CartPole-v1", tmp_path / "in.h5", episodes=1, meta=meta, reset_options=options
    )
    rlrec.export(ours, root / "test-v0", format="minari")
    theirs = minari.load_dataset("test-v0")
    assert (theirs.storage.metadata["author"], theirs.total_steps) == ({"a team"}, ours.steps)
    assert next(iter(theirs.storage.get_episode_metadata([0])))["options"] == options
    assert CliRunner().invoke(app, ["show", "test-v0"]).exit_code == 0
    assert rlrec.import_dataset("test-v0", tmp_path / "back.h5").meta == meta


def test_keys_with_a_slash(root, tmp_path):
    space = spaces.Dict({"arm/joints": VECTOR, "arm%2Fjoints": VECTOR, "in": NESTED})
    ours = record(tmp_path / "in.h5", space)
    quietly(rlrec.export, ours, root / "test-v0", format="minari")
    theirs = minari.load_dataset("test-v0")[0].observations
    for key, name in [("arm/joints", "arm%2Fjoints"), ("arm%2Fjoints", "arm%252Fjoints")]:
        assert_same(theirs[name][:-1], ours[0].observations[key])
    back = rlrec.import_dataset("test-v0", tmp_path / "back.h5")
    assert (back.digest, back.observation_space) == (ours.digest, space)


def test_minari_gives_the_policys_outputs_beside_their_actions(root, tmp_path):
    def policy(observation, step):
        extras = {"plan": {"left": 9 - step}} if step else None
        return rlrec.Decision(step % 2, -0.5 * step, observation[0], extras)

    ours = rlrec.collect("CartPole-v1", tmp_path / "in.h5", episodes=3, policy=policy)
    assert not rlrec.export(ours, root / "test-v0", format="minari")["left_out"]
    for episode in minari.load_dataset("test-v0"):
        outputs, steps = episode.infos["policy_outputs"], np.arange(len(episode))
        np.testing.assert_equal(outputs["log_probs"], [*(-0.5 * steps), 0])
        np.testing.assert_equal(outputs["values"][:-1], episode.observations[:-1, 0])
        np.testing.assert_equal(outputs["extras"]["plan"]["left"][1:-1], 9 - steps[1:])
    back = rlrec.import_dataset(root / "test-v0", tmp_path / "back.h5")
    assert back.manifest["columns"] == ours.manifest["columns"]


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_an_episodes_metadata_and_whole_rewards_come_back(root, tmp_path, storage):
    class Labels(minari.EpisodeMetadataCallback):
        def __call__(self, episode):
            return super().__call__(episode) | {"success": True, "task": "go", "grade": 0.5}

    env = gymnasium.make("CliffWalking-v1", max_episode_steps=4)
    theirs = collect_with_minari(env, storage, range(2), episode_metadata_callback=Labels)
    ours = rlrec.import_dataset(root / "theirs-v0", tmp_path / "in.h5")
    rlrec.export(ours, root / "back-v0", format="minari")
    back = minari.load_dataset("back-v0")
    found, wanted = (list(each.storage.get_episode_metadata(range(2))) for each in (back, theirs))
    assert found == [pytest.approx(each) for each in wanted]
    assert back[0].rewards.dtype == theirs[0].rewards.dtype == np.int64
