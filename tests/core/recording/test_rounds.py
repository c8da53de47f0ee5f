"""What a batched simulator's rounds give: the episodes of a plain loop, with every option."""

import gymnasium
import numpy as np
import pytest

import rlrec
from rlrec.policies.heuristic import HeuristicPolicy
from tests.support import plain
from tests.support.envs import Trap, Walk
from tests.support.simulators import MODES, Point, Points, SeededWhenBuilt, sampling, together

needs_masks = pytest.mark.skipif(not MODES[1:], reason="Gymnasium 1.0 cannot reset one lane")


def collect(env, path, **options):
    return rlrec.collect(env, path, **{"vector": True, "num_envs": 4, "episodes": 50} | options)


@pytest.mark.parametrize("mode", MODES)
def test_single_environments_together_give_the_episodes_of_a_plain_loop(mode, tmp_path):
    dataset = collect(together, tmp_path / "a.h5", env_args={"mode": mode})
    plain.assert_matches_a_plain_loop(dataset.path, Point())


@pytest.mark.slow
def test_a_cartpole_that_starts_early_is_the_one_of_its_round(tmp_path):
    env = gymnasium.make_vec("CartPole-v1", 4)
    for episode in collect("CartPole-v1", tmp_path / "a.h5", episodes=150):
        lane = episode.seed % 4
        observations, _ = env.reset(seed=episode.seed - lane)
        for step in episode:
            np.testing.assert_array_equal(observations[lane], step.observation)
            observations, _, terminateds, *_ = env.step(np.full(4, step.action))
            assert terminateds[lane] == step.terminated
        np.testing.assert_array_equal(observations[lane], episode.final_observation)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Points, together], ids=["waiting", "restarting"])
def test_lengths_are_those_of_single_environments(env, tmp_path):
    single = rlrec.collect(Point, tmp_path / "a.h5", episodes=3000).lengths
    batched = collect(env, tmp_path / "b.h5", episodes=3000, num_envs=64)
    assert batched.lengths.mean() == pytest.approx(single.mean(), rel=0.07)
    assert not batched.column("truncateds").any()


@pytest.mark.parametrize("env", [Points, together])
@pytest.mark.parametrize("delay", [0, 2])
def test_an_episode_ends_after_its_first_success(env, delay, tmp_path):
    dataset = collect(env, tmp_path / "a.h5", end_on_success=delay)
    for episode in dataset:
        successes = np.flatnonzero(episode.observations[1:, 0] > 0.6)
        assert len(episode) <= 1 + delay + successes.min(initial=10**6)
        assert episode[-1].terminated == (abs(episode.final_observation[0]) > 1)
        if episode[-1].truncated:
            assert episode.infos["success"].argmax() == len(episode) - 1 - delay
    assert 0 < dataset.column("truncateds").sum() < 50
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []


def test_success_and_the_task_are_read_from_each_lanes_info(tmp_path):
    dataset = collect(together, tmp_path / "a.h5", success=True, task_from="side")
    for episode in dataset:
        assert episode.task == ("left" if episode.observations[0, 0] < 0 else "right")
        assert episode.infos["success"].any()


@needs_masks
def test_each_episode_gets_its_own_reset_options(tmp_path):
    def start(number):
        return {"start": [0.1, -0.2, 0.3, 0.4, 0.5][number]}  # it has none for a later one

    dataset = collect(together, tmp_path / "a.h5", episodes=5, reset_options_from=start)
    assert [e.observations[0, 0] for e in dataset] == [e.reset_options["start"] for e in dataset]
    assert dataset[1].reset_options == {"start": -0.2}
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []
    bounds = {"reset_options_from": lambda number: {"low": number / 1000, "high": number / 1000}}
    poles = collect("CartPole-v1", tmp_path / "b.h5", **bounds)
    np.testing.assert_allclose([e.observations[0, 0] for e in poles], np.arange(50) / 1000)
    assert rlrec.verify(poles, replay=True)["problems"] == []
    with pytest.raises(rlrec.UsageError, match="with one set of options"):
        collect(Points, tmp_path / "c.h5", reset_options_from=start)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_an_error_of_the_simulator_skips_the_episodes_under_way_and_counts_once(tmp_path):
    def wrapped(num_envs, **arguments):
        return gymnasium.vector.VectorWrapper(together(num_envs, **arguments))

    whole = collect(wrapped, tmp_path / "whole.h5", episodes=12)
    trap = {"env_args": {"trap": whole[5].seed % 9}, "episodes": 12}
    with pytest.raises(rlrec.RlrecError, match="simulator's step raised ValueError: the trap"):
        collect(wrapped, tmp_path / "a.h5", **trap)
    dataset = collect(wrapped, tmp_path / "a.h5", **trap, max_failures=1, resume=True)
    skipped = [each["episode"] for each in dataset.manifest["run"]["failures"]]
    assert skipped == [number for number in range(4, 8) if len(whole[number]) > 1]
    assert sorted([*skipped, *dataset.column("episodes/numbers")]) == list(range(12))
    plain.assert_matches_a_plain_loop(dataset.path, Point())
    split = collect(wrapped, tmp_path / "shards", **trap, max_failures=1, shards=2)
    assert split.digest == dataset.digest


@needs_masks
@pytest.mark.parametrize("how", ["reset", "step"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_an_error_of_one_single_environment_skips_only_its_episode(how, mode, tmp_path):
    def traps(num_envs, seeds=()):
        return gymnasium.vector.SyncVectorEnv(
            [lambda: Trap(seeds, how)] * num_envs, autoreset_mode=mode
        )

    seeds = collect(traps, tmp_path / "whole.h5").column("episodes/seeds").tolist()
    trapped = {"env_args": {"seeds": [seeds[n] for n in (0, 4, 5, 30, 45)]}, "episodes": 40}
    with pytest.raises(rlrec.RlrecError, match=f"Episode 0 .* failed: {how}.* raised ValueError"):
        collect(traps, tmp_path / "a.h5", **trapped)
    dataset = collect(traps, tmp_path / "a.h5", **trapped, max_failures=4, resume=True)
    assert [each["episode"] for each in dataset.manifest["run"]["failures"]] == [0, 4, 5, 30]
    assert len(dataset) == 36
    plain.assert_matches_a_plain_loop(dataset.path, Walk())


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_script_that_raises_loses_only_its_own_episode(tmp_path):
    def careful(observation, step):
        assert not (step == 0 and observation[0] > 0.3)
        return 1

    whole = collect(together, tmp_path / "whole.h5", policy=lambda observation: 1)
    dataset = collect(together, tmp_path / "a.h5", policy=careful, max_failures=50)
    kept = [episode.seed for episode in whole if episode.observations[0, 0] <= 0.3]
    assert [episode.seed for episode in dataset] == kept and len(kept) < 50


@pytest.mark.slow
def test_a_resume_does_not_run_the_simulator_from_its_start(tmp_path):
    class Counting(Points):
        steps = 0

        def step(self, actions):
            Counting.steps += 1
            return super().step(actions)

    collect(Counting, tmp_path / "a.h5", episodes=4000)
    at_first, Counting.steps = Counting.steps, 0
    collect(Counting, tmp_path / "a.h5", episodes=4010, resume=True)
    assert Counting.steps < at_first / 10


def test_a_lane_between_episodes_keeps_to_its_mask(tmp_path):
    class Strict(Point):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], self.mask()

        def step(self, action):
            assert action == self.allowed
            return *super().step(action)[:4], self.mask()

        def mask(self):
            self.allowed = int(self.np_random.integers(2))
            return {"action_mask": np.eye(2, dtype=np.int8)[self.allowed]}

    def waiting(num_envs):
        return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Strict] * num_envs))

    plain.assert_matches_a_plain_loop(collect(waiting, tmp_path / "a.h5").path, Strict())


def test_a_seed_that_the_user_gives_a_factory_does_not_make_rounds_alike(tmp_path):
    given = []

    def make(num_envs, seed):
        given.append(seed)
        return SeededWhenBuilt(num_envs, seed)

    collect(make, tmp_path / "a.h5", env_args={"seed": 42}, num_envs=10, episodes=200)
    assert len({seed + lane for seed in given[-20:] for lane in range(10)}) == 200


def test_a_simulator_that_raises_on_a_forbidden_action_is_still_seeded(tmp_path):
    class Picky(SeededWhenBuilt):
        def step(self, actions):
            assert actions[self.is_new].all()  # no mask says so, and the script knows it
            result = super().step(actions)
            self.is_new = self.is_new & False
            return result

        def reset(self, **arguments):
            self.is_new = np.ones(self.num_envs, bool)
            return super().reset(**arguments)

    class Contrary(Picky):
        def step(self, actions):
            return super().step(1 - actions)

    for action, env in enumerate([Contrary, Picky]):
        policy = rlrec.batched(lambda seen, action=action: np.full(len(seen), action))
        whole = collect(env, tmp_path / f"{action}.h5", policy=policy)
        assert collect(env, tmp_path / f"{action}", policy=policy, shards=2).digest == whole.digest


def test_processes_without_shared_memory_do_not_reset_twice(tmp_path):
    def make(num_envs):
        return gymnasium.vector.AsyncVectorEnv([Point] * num_envs, shared_memory=False)

    plain.assert_matches_a_plain_loop(collect(make, tmp_path / "a.h5", num_envs=2).path, Point())
    with rlrec.Recorder(make(1), tmp_path / "b.h5") as env:
        for seed in range(3):
            env.reset(seed=seed)
            while not env.step(np.ones(1, int))[2].any():
                pass
    plain.assert_matches_a_plain_loop(tmp_path / "b.h5", Point())


def test_a_budget_does_not_keep_every_lane_running(tmp_path, monkeypatch):
    rows, act = [], HeuristicPolicy.act
    monkeypatch.setattr(HeuristicPolicy, "act", lambda self, t: rows.append(len(t)) or act(self, t))
    options = {"policy": "heuristic", "max_episode_steps": 0, "episodes": None, "num_envs": 256}
    assert collect("CartPole-v1", tmp_path / "a.h5", steps=2000, **options).lengths.tolist() == [
        2000
    ]
    assert sum(rows) < 256 * 2000 / 20


@pytest.mark.parametrize(
    "fixed",
    [
        lambda num_envs: SeededWhenBuilt(num_envs, 1),
        lambda num_envs, seed: SeededWhenBuilt(num_envs, 1),
    ],
)
def test_a_simulator_that_takes_no_seed_is_neither_split_nor_resumed(fixed, tmp_path):

    with pytest.warns(rlrec.RlrecWarning, match="cannot be repeated"):
        dataset = collect(fixed, tmp_path / "a.h5")
        assert len({episode.observations[0, 0] for episode in dataset}) == 50
        for name, options in {"a.h5": {"resume": True}, "b": {"shards": 2}}.items():
            with pytest.raises(rlrec.RlrecError, match="would start the same episodes"):
                collect(fixed, tmp_path / name, episodes=60, **options)


def test_running_statistics_are_not_split(tmp_path):
    wrappers = [gymnasium.wrappers.vector.NormalizeReward]
    with pytest.raises(rlrec.RlrecError, match="NormalizeReward would have other statistics"):
        collect("CartPole-v1", tmp_path / "a", wrappers=wrappers, shards=2)


def test_lanes_that_bear_on_each_other_need_their_policy_for_a_replay(tmp_path):
    dataset = collect(Points, tmp_path / "a.h5", policy=lambda observation, rng: rng.integers(2))
    assert rlrec.verify(dataset[:48], replay=True, trust_code=True)["problems"] == []
    (problem,) = rlrec.verify(dataset[::2], replay=True, trust_code=True)["problems"]
    assert "the recorded policy must run the episodes that the dataset lacks" in problem


def test_independent_lanes_replay_without_their_policy(tmp_path):
    policy = rlrec.batched(lambda observations: sampling(observations))
    dataset = collect("CartPole-v1", tmp_path / "a.h5", policy=policy, filters=["stack:2"])
    assert rlrec.verify(dataset[::7], replay=True, workers=2)["problems"] == []


def test_a_replay_of_batched_and_single_episodes_keeps_both(tmp_path):
    batched = collect("CartPole-v1", tmp_path / "a.h5", episodes=6)
    single = rlrec.collect("CartPole-v1", tmp_path / "b.h5", episodes=2)
    joined = rlrec.concat([batched[:3], single, batched[3:]], tmp_path / "c.h5")
    assert rlrec.verify(joined, replay=True)["problems"] == []
    plain.assert_same_arrays(rlrec.replay(joined, tmp_path / "d.h5").path, joined.path)
