"""mjlab on the CPU, against plain loops over its own calls and its own trainer."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers import TerminationTermCfg
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg, register_mjlab_task
from tensordict import TensorDict

import rlrec
from rlrec.envs.tensors import lanes
from tests.core.recording.test_every_loop import replays
from tests.tensors import policies

TASK, FALLING = "Mjlab-Cartpole-Balance", "Falling-Cartpole"
PUSHING = f"{policies.__file__}:pushing"


def falling_config():
    """Returns the cartpole task with a termination, so that episodes differ in length."""
    config = load_env_cfg(TASK)
    has_fallen = lambda env: env.sim.data.qpos[:, 1].abs() > 0.2  # noqa: E731
    config.terminations["fell"] = TerminationTermCfg(func=has_fallen)
    return config


register_mjlab_task(FALLING, falling_config(), falling_config(), load_rl_cfg(TASK))


def built(lanes, seed=0, auto_reset=True, steps=12):
    config = falling_config()
    config.scene.num_envs, config.seed, config.auto_reset = lanes, seed, auto_reset
    config.episode_length_s = (steps - 0.5) * config.decimation * config.sim.mujoco.timestep
    return ManagerBasedRlEnv(config, "cpu")


def collect(path, **options):
    usual = {"episodes": 8, "num_envs": 4, "max_episode_steps": 12}
    return rlrec.collect(f"mjlab/{FALLING}", path, **usual | options)


@pytest.mark.parametrize("policy", ["random", PUSHING])
def test_episodes_are_those_of_a_plain_loop(tmp_path, policy):
    dataset = collect(tmp_path / "a.h5", policy=policy, max_episode_steps=7)
    episodes = list(dataset)[4:]
    env = built(4, episodes[0].seed, auto_reset=False, steps=7)
    observations, _ = env.reset(seed=episodes[0].seed)
    for time in range(max(map(len, episodes))):
        running = [(lane, each) for lane, each in enumerate(episodes) if time < len(each)]
        actions = torch.zeros(4, 1)
        for lane, episode in running:
            assert (
                episode.observations["critic"][time].tolist()
                == observations["critic"][lane].tolist()
            )
            actions[lane] = torch.tensor(episode.actions[time])
        observations, rewards, terminateds, truncateds, _ = env.step(actions)
        for lane, episode in running:
            assert episode.rewards[time] == rewards[lane]
            assert (episode[time].terminated, episode[time].truncated) == (
                terminateds[lane],
                truncateds[lane],
            )
            if time == len(episode) - 1:
                assert (
                    episode.final_observation["critic"].tolist()
                    == observations["critic"][lane].tolist()
                )
        if len(ended := (terminateds | truncateds).nonzero()[:, 0]):
            observations = {key: each.clone() for key, each in observations.items()}
            env.reset(env_ids=ended)
    assert {bool(each.terminateds[-1]) for each in dataset} == {True, False}


def test_steps_cross_to_the_host_in_blocks_whose_size_changes_nothing(tmp_path, monkeypatch):
    crossings, to_host = [], lanes.to_host
    monkeypatch.setattr(lanes, "to_host", lambda tensors: crossings.append(1) or to_host(tensors))
    dataset = collect(tmp_path / "a.h5", policy=PUSHING)
    assert len(crossings) == 4  # a reset and a block for each round
    assert dataset[5].extras["step"].tolist() == list(range(len(dataset[5])))
    np.testing.assert_array_equal(dataset[5].values, dataset[5].observations["actor"][:, 1])
    monkeypatch.setattr(lanes, "_BLOCK_STEPS", 1)
    assert collect(tmp_path / "b.h5", policy=PUSHING).digest == dataset.digest


def test_an_error_of_the_policy_loses_only_the_running_episodes(tmp_path):
    @rlrec.batched(tensors=True)
    def failing(observations, steps):
        assert steps[0] < last
        return policies.pushing(observations, steps, steps == 0, "cpu")

    lengths = collect(tmp_path / "a.h5", policy=PUSHING, episodes=4).lengths
    last = lengths.max() - 1
    with pytest.warns(rlrec.RlrecWarning, match="Skipped"):
        kept = collect(tmp_path / "b.h5", policy=failing, episodes=4, max_failures=1)
    assert kept.lengths.tolist() == lengths[lengths <= last].tolist() != []


@rlrec.batched(tensors=True)
def valuing_at_first(observations, steps):
    return rlrec.Decision(torch.zeros(4, 1), value=None if steps[0] else torch.ones(4))


def test_conditions_a_budget_a_resume_and_a_replay_of_some(tmp_path):
    whole = collect(tmp_path / "whole.h5", policy=PUSHING)
    cut = collect(tmp_path / "cut.h5", policy=PUSHING, episodes=None, steps=len(whole[0]) + 2)
    assert cut[1].unfinished
    assert collect(tmp_path / "cut.h5", policy=PUSHING, resume=True).digest == whole.digest
    least = int(whole.lengths.max())
    count = int((whole.lengths == least).sum())
    found = collect(tmp_path / "long.h5", policy=PUSHING, episodes=count, min_length=least)
    assert found.digest == rlrec.select(whole, tmp_path / "picked.h5", min_length=least).digest
    assert replays(found) == count < 8


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run of mjlab's own training script."""
    flags = "--gpu-ids None --env.scene.num-envs 8 --agent.max-iterations 2 --agent.save-interval 1"
    flags += (
        " --agent.logger tensorboard --agent.actor.obs-normalization True --agent.clip-actions 1"
    )
    folder = tmp_path_factory.mktemp("training")
    subprocess.run(
        [Path(sys.executable).with_name("train"), TASK, *flags.split()], cwd=folder, check=True
    )
    (found,) = folder.glob("logs/rsl_rl/*/*")
    return found


def trainers_actor(file):
    settings = load_rl_cfg(TASK)
    settings.actor.obs_normalization = True
    runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(built(2)), asdict(settings))
    runner.load(file)
    return runner.get_inference_policy()


@pytest.mark.parametrize("stochastic", [False, True])
def test_a_training_run_acts_as_its_trainer_does(run, tmp_path, stochastic):
    (run / "exported_7.onnx").touch()
    dataset = collect(tmp_path / "a.h5", policy=run, stochastic=stochastic, episodes=12)
    assert len(dataset.manifest["sources"]) == 2
    for episode in list(dataset)[-2:]:
        actor = trainers_actor(run / f"model_{episode.source}.pt")
        seen = TensorDict({key: torch.tensor(each) for key, each in episode.observations.items()})
        with torch.no_grad():
            if not stochastic:
                np.testing.assert_allclose(episode.actions, actor(seen).clip(-1, 1), 0, 1e-5)
                continue
            actor(seen, stochastic_output=True)
            actions = torch.tensor(episode.actions)
            below = torch.distributions.Normal(actor.output_mean, actor.output_std).cdf(actions)[
                :, 0
            ]
            tails = torch.where(actions[:, 0] > 0, 1 - below, below).log()
            wanted = torch.where(actions[:, 0].abs() < 1, actor.get_output_log_prob(actions), tails)
        np.testing.assert_allclose(episode.log_probs, wanted, 0, 1e-5)
    assert not stochastic or abs(dataset.column("actions")).max() == 1


def test_workers_give_the_digest_of_one_process_and_a_few_episodes_replay(run, tmp_path):
    options = {
        "policy": run,
        "stochastic": True,
        "episodes": 6,
        "num_envs": 2,
        "max_episode_steps": 5,
    }
    alone = rlrec.collect(f"mjlab/{TASK}", tmp_path / "a.h5", **options)
    shared = rlrec.collect(f"mjlab/{TASK}", tmp_path / "b.h5", workers=2, **options)
    assert shared.digest == alone.digest and replays(alone, sample=2) == 2


def test_lanes_that_affect_each_other_replay_under_the_recorded_policy(run, tmp_path):
    """Each reset draws from the generator that the noise on all lanes' observations comes from."""
    from mjlab.utils.noise import UniformNoiseCfg

    config = falling_config()
    config.observations["actor"].enable_corruption = True
    for term in config.observations["actor"].terms.values():
        term.noise = UniformNoiseCfg(n_min=-0.1, n_max=0.1)
    register_mjlab_task("Noisy-Cartpole", config, config, load_rl_cfg(TASK))
    options = {"policy": run, "stochastic": True, "episodes": 12, "num_envs": 6}
    dataset = rlrec.collect("mjlab/Noisy-Cartpole", tmp_path / "a.h5", **options)
    odd = (each for each in dataset if each.source == 1)
    longest = max(odd, key=len).index
    one = rlrec.select(dataset, tmp_path / "one.h5", where=lambda each: each.index == longest)
    assert "needs --trust-code" in str(rlrec.verify(one, replay=True)["problems"])
    assert replays(one) == 1


def test_a_training_run_is_kept_and_lost_final_observations_are_absent(tmp_path):
    env = rlrec.Recorder(built(4), tmp_path / "a.h5")
    wrapped, taken = RslRlVecEnvWrapper(env), []
    step = wrapped.step
    wrapped.step = lambda actions: taken.append(actions.clone()) or step(actions)
    MjlabOnPolicyRunner(wrapped, asdict(load_rl_cfg(TASK))).learn(2)
    wrapped.close()
    dataset = rlrec.open(tmp_path / "a.h5")
    assert dataset.lengths.sum() == 4 * len(taken) == 256
    np.testing.assert_array_equal(dataset[2].actions, torch.stack(taken)[: len(dataset[2]), 2])
    absent = np.ma.getmaskarray(dataset.column("episodes/final_observations/actor")).all(axis=1)
    assert absent.tolist() == [not each.unfinished for each in dataset] and absent.sum() > 8
    assert rlrec.verify(dataset)["ok"] and not dataset[-1].infos


def test_a_loop_that_resets_lanes_itself_keeps_their_final_observations(tmp_path):
    finals = []
    with rlrec.Recorder(built(3, auto_reset=False), tmp_path / "a.h5") as env:
        env.reset()
        for _ in range(30):
            observations, _, terminateds, truncateds, _ = env.step(torch.randn(3, 1))
            if len(ended := (terminateds | truncateds).nonzero()[:, 0]):
                finals += observations["actor"][ended].tolist()
                env.reset(env_ids=ended)
    ended = [each for each in rlrec.open(tmp_path / "a.h5") if not each.unfinished]
    assert (
        sorted(each.final_observation["actor"].tolist() for each in ended) == sorted(finals) != []
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_args": {"sim.mujoco.timestap": 1}}, "has no timestap. Did you mean timestep"),
        ({"policy": valuing_at_first}, "gives values in some steps and not in others"),
        ({"env_args": {"seed": 1}}, "rlrec sets seed itself"),
        ({"reset_options": {"a": 1}}, "takes no reset options"),
        (
            {"policy": rlrec.batched(tensors=True)(lambda seen: seen["actor"])},
            r"shape \(4, 5\), where",
        ),
    ],
)
def test_a_mistake_gets_one_clear_message(tmp_path, options, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        collect(tmp_path / "a.h5", **options)
