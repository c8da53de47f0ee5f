"""`--vector`, and `Recorder` on single and vector environments."""

import itertools
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest

import rlrec
from tests.support import plain
from tests.support.envs import Chatty, CountToThree, Walk, walk
from tests.support.shell import ROOT, committed, wait_until

# Gymnasium 1.0 has only the first.
MODES = ["NextStep", "SameStep", "Disabled"][
    : 3 if hasattr(gymnasium.vector, "AutoresetMode") else 1
]
pytestmark = pytest.mark.filterwarnings("ignore:All .* episodes are the same")


def batch(env, mode):
    arguments = {"autoreset_mode": mode} if len(MODES) > 1 else {}
    return lambda num_envs: gymnasium.vector.SyncVectorEnv([env] * num_envs, **arguments)


def assert_counts_to_three(episode):
    assert (episode.observations.tolist(), episode.final_observation) == ([0, 1, 2], 3)
    assert episode.terminateds.tolist() == [False, False, True]
    assert episode.reset_info == {"fresh": True}
    assert [episode[t].info for t in range(3)] == [{"count": count} for count in (1, 2, 3)]


@pytest.mark.parametrize("mode", MODES)
def test_each_autoreset_mode(mode, out):
    dataset = rlrec.collect(batch(CountToThree, mode), out, episodes=7, vector=True, num_envs=3)
    assert len(dataset) == 7 and np.diff(plain.read(out)["episodes/seeds"]).tolist() == [1] * 6
    for episode in dataset:
        assert_counts_to_three(episode)


def test_an_undeclared_mode_is_asked_for(tmp_path):
    class Silent(gymnasium.vector.VectorEnv):
        def __init__(self, num_envs):
            inner = batch(CountToThree, "NextStep")(num_envs)
            self.num_envs, self.reset, self.step = num_envs, inner.reset, inner.step
            self.single_observation_space = inner.single_observation_space
            self.single_action_space = inner.single_action_space

    with pytest.raises(rlrec.UsageError, match="--autoreset-mode"):
        rlrec.collect(Silent, tmp_path / "a.h5", episodes=3, vector=True)
    with pytest.raises(rlrec.UsageError, match="autoreset_mode="):
        rlrec.Recorder(Silent(2), tmp_path / "a.h5")
    dataset = rlrec.collect(
        Silent, tmp_path / "a.h5", episodes=40, vector=True, autoreset_mode="next-step"
    )
    assert_counts_to_three(dataset[39])


@pytest.mark.parametrize("shape", [(), (2,)])
def test_infos_that_the_simulator_changes_in_place(shape, tmp_path):
    class InPlace(gymnasium.vector.VectorWrapper):
        counts = np.zeros((3, *shape), np.int32)

        def step(self, actions):
            observations, *rest, _ = self.env.step(actions)
            self.counts.T[...] = observations
            return observations, *rest, {"inner": {"count": self.counts}}

    env = InPlace(batch(CountToThree, "NextStep")(3))
    dataset = rlrec.collect(
        lambda num_envs: env, tmp_path / "a.h5", episodes=6, vector=True, num_envs=3
    )
    stored = plain.read(dataset.path)["infos/inner/count"]
    assert stored.dtype == np.int32
    assert stored.tolist() == [np.full(shape, count).tolist() for count in (1, 2, 3)] * 6


def arrays_of(call):
    """Three lanes' infos. They are large, so that rows are packed while the run goes on."""
    count = np.arange(3, dtype=np.int16) + call
    wide = np.broadcast_to(count[:, None], (3, 20_000))
    return {"count": count, "_count": np.ones(3, bool), "a/b": {"_wide": wide, "": count > 9}}


@pytest.mark.parametrize(
    "change",
    [
        lambda infos: infos,
        lambda infos: {},
        lambda infos: dict(reversed(infos.items())),
        lambda infos: infos | {"new": infos["count"]},
        lambda infos: infos | {"text": np.array(["a", "b", "c"])},
        lambda infos: infos | {"empty": {}},
        lambda infos: infos | {"shared": np.arange(2)},
        lambda infos: infos | {"count": infos["count"] + 0.5},
        lambda infos: infos | {"count": infos["count"].astype(">i2")},
        lambda infos: infos | {"_count": np.array([True, False, True])},
    ],
)
@pytest.mark.parametrize("changed_calls", [range(999), range(50, 51), range(50, 999)])
def test_infos_as_arrays_are_stored_like_a_dict_for_each_lane(change, changed_calls, tmp_path):
    def of_lane(infos, lane):
        return {
            key: of_lane(each, lane) if isinstance(each, dict) else each[lane]
            for key, each in infos.items()
            if key not in ("_count", "shared") and (key != "count" or infos["_count"][lane])
        } | {key: infos[key] for key in infos.keys() & {"shared"}}

    class Batched(gymnasium.vector.VectorWrapper):
        calls = 0

        def step(self, actions):
            self.calls += 1
            infos = arrays_of(self.calls)
            infos = change(infos) if self.calls in changed_calls else infos
            return *self.env.step(actions)[:4], infos

    class Listed(Batched):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, [of_lane(infos, lane) for lane in range(3)]

    def record(kind):
        env, path = kind(batch(CountToThree, "NextStep")(3)), tmp_path / f"{kind.__name__}.h5"
        rlrec.collect(lambda num_envs: env, path, episodes=75, vector=True, num_envs=3)
        return plain.read(path)

    batched, listed = record(Batched), record(Listed)
    assert batched.keys() == listed.keys()
    for path, values in listed.items():
        np.testing.assert_array_equal(batched[path], values, strict=True, err_msg=path)


@pytest.mark.parametrize("policy", ["random", "heuristic"])
def test_cartpole_obeys_its_physics_within_each_episode(policy, tmp_path):
    options = {"vector": True, "num_envs": 32, "max_episode_steps": 60, "policy": policy}
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=100, **options)
    env = gymnasium.make("CartPole-v1").unwrapped
    for episode in dataset:
        env.reset()
        assert np.abs(episode.observations[0]).max() <= 0.05
        for before, action, after in zip(
            episode.observations, episode.actions, episode.next_observations
        ):
            env.state = before.astype(float)
            observation, _, terminated, *_ = env.step(action)
            np.testing.assert_allclose(after, observation, atol=1e-5)
        assert (episode[-1].terminated, episode[-1].truncated) == (terminated, len(episode) == 60)
    assert dataset.returns.mean() > (59 if policy == "heuristic" else 15)


def test_short_episodes_are_not_favoured(tmp_path):
    dataset = rlrec.collect(
        "CartPole-v1", tmp_path / "a.h5", episodes=1000, vector=True, num_envs=1000
    )
    assert 21 < dataset.lengths.mean() < 24 and dataset.lengths.max() > 60


@pytest.mark.parametrize("mode", MODES)
def test_steps_and_resumes_give_a_prefix_of_one_run(mode, tmp_path):
    options = {"env": batch(Chatty, mode), "vector": True, "num_envs": 4, "resume": True}
    long = rlrec.collect(output=tmp_path / "long.h5", episodes=60, **options)
    for steps in (1, 37, 38, 200):
        part = rlrec.collect(output=tmp_path / "part.h5", steps=steps, **options)
        last, whole = part[-1], long[len(part) - 1]
        assert (
            part.steps == steps
            and last.unfinished == (len(last) < len(whole)) == last[-1].truncated
        )
        assert last.total_reward == sum(last.rewards.tolist())
        np.testing.assert_array_equal(
            part.column("observations/walk"), long.column("observations/walk")[:steps]
        )
        np.testing.assert_array_equal(
            last.final_observation["image"], whole[len(last) - 1].next_observation["image"]
        )
    assert rlrec.collect(output=tmp_path / "part.h5", episodes=60, **options).digest == long.digest


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_long_and_endless_episodes(mode, tmp_path):
    options = {"vector": True, "num_envs": 2}
    env = batch(lambda: Chatty(10**9), mode)
    capped = rlrec.collect(env, tmp_path / "a.h5", episodes=3, max_episode_steps=2600, **options)
    for episode in capped:
        assert episode.observations["walk"][:, 0].tolist() == list(range(2600))
        assert episode.truncateds.nonzero()[0].tolist() == [2599]
    assert rlrec.collect(env, tmp_path / "b.h5", steps=50, **options).lengths.tolist() == [50]


def test_recorder_leaves_the_loop_alone_and_stores_it(out):
    bare, recorded = Chatty(), rlrec.Recorder(Chatty(), out, meta={"who": "a loop"})
    with recorded:
        for seed in range(30):
            np.testing.assert_equal(recorded.reset(seed=seed), bare.reset(seed=seed))
            while True:
                np.testing.assert_equal(result := recorded.step(seed % 3), bare.step(seed % 3))
                if result[2]:
                    break
    recorded.close()
    plain.assert_matches_a_plain_loop(out, bare)
    assert (len(rlrec.open(out)), rlrec.open(out).meta) == (30, {"who": "a loop"})


def test_recorder_marks_an_early_reset_and_a_close(out):
    with rlrec.Recorder(walk(99)(), out) as env:
        for seed, steps in ((5, 16), (6, 0), (None, 3)):
            env.reset(seed=seed)
            for _ in range(steps):
                env.step(0)
    facts = [
        (len(e), e.seed, e[-1].truncated, e.unfinished, e.final_observation[0])
        for e in rlrec.open(out)
    ]
    assert facts == [(16, 5, True, False, 16), (3, None, True, True, 3)]


@pytest.mark.parametrize("mode", MODES)
def test_recorder_on_a_vector_environment(mode, out):
    with rlrec.Recorder(batch(CountToThree, mode)(2), out) as env:
        env.reset(seed=10)
        for _ in range(8 + 2 * (mode == "NextStep")):
            ended = env.step(np.array([0, 1]))[2]
            if mode == "Disabled" and ended.any():
                env.reset(options={"reset_mask": ended})
    dataset = rlrec.open(out)
    assert [episode.seed for episode in dataset] == [10, 11, None, None, None, None]
    for episode in dataset[:4]:
        assert_counts_to_three(episode)
    for lane, episode in enumerate(dataset[4:]):
        assert (episode.actions.tolist(), episode.final_observation) == ([lane] * 2, 2)
        assert episode.unfinished and episode[-1].truncated


@pytest.mark.parametrize("ending", ["", "import time; time.sleep(600)"])
def test_recorder_survives_a_missing_close_and_a_kill(ending, out):
    program = (
        "import rlrec, sys; from tests.support.envs import Walk\n"
        "env = rlrec.Recorder(Walk(2), sys.argv[1])\n"
        "for _ in range(5): env.reset(); env.step(0); env.step(1)\n"
    )
    with subprocess.Popen([sys.executable, "-c", program + ending, out], cwd=ROOT) as process:
        try:
            wait_until(lambda: committed(out) == 5 if ending else process.poll() is not None)
        finally:
            process.kill()
    assert (committed(out), rlrec.open(out).complete) == (5, not ending)


def test_recorder_ends_an_episode_at_an_exception_and_outlives_a_bad_value(out):
    def observe(self):
        if (self.seed, self.t) == (1, 2):
            raise TimeoutError
        return np.full(2 + (self.seed == 2), self.t)

    env, refusals = rlrec.Recorder(walk(4, observe=observe)(), out), []
    calls = [
        call
        for seed in range(4)
        for call in [partial(env.reset, seed=seed), *[partial(env.step, 0)] * 4]
    ]
    for call in [*calls, env.close]:
        try:
            call()
        except (TimeoutError, rlrec.RlrecError) as error:
            refusals.append(type(error))
    assert refusals[:3] == [TimeoutError, rlrec.UsageError, rlrec.UsageError]  # steps after it
    assert len(refusals) == 4
    assert [(each.seed, len(each), each.unfinished) for each in rlrec.open(out)] == [
        (0, 4, False),
        (1, 1, True),
        (3, 4, False),
    ]


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"env_args": {"max_episode_steps": 700}}, 700),
        ({"env_args": {"max_episode_steps": 30}}, 30),
        ({"env_args": {"max_episode_steps": None}}, 500),
        ({"env_args": {"max_episode_steps": 30}, "max_episode_steps": 40}, 40),
    ],
)
@pytest.mark.parametrize("vector", [False, True])
def test_the_time_limit_is_that_of_a_single_environment(tmp_path, options, length, vector):
    dataset = rlrec.collect(
        "CartPole-v1", tmp_path / "a.h5", episodes=2, num_envs=2, policy="heuristic",
        vector=vector, **options,
    )  # fmt: skip
    assert dataset.lengths.tolist() == [length] * 2


class SkipsSteps(gymnasium.vector.VectorWrapper):
    """Whenever one lane resets, the others show what they showed before."""

    def reset(self, **arguments):
        self.shown, infos = self.env.reset(**arguments)
        self.ended = np.zeros(self.num_envs, bool)
        return self.shown, infos

    def step(self, actions):
        observations, rewards, terminateds, truncateds, infos = self.env.step(actions)
        if self.ended.any():
            observations = np.where(self.ended[:, None], observations, self.shown)
        self.shown, self.ended = observations, terminateds | truncateds
        return observations, rewards, terminateds, truncateds, infos


@pytest.mark.parametrize("num_envs", [2, 32])
def test_a_simulator_that_skips_steps_is_refused_with_no_advice_to_resume(out, num_envs):
    with pytest.raises(rlrec.RlrecError, match="skips the step of its other") as raised:
        rlrec.collect(
            "CartPole-v1", out, episodes=100, vector=True, num_envs=num_envs, wrappers=[SkipsSteps]
        )
    assert not out.exists()
    assert not hasattr(raised.value, "__notes__")


class NotKnown(gymnasium.vector.VectorWrapper):
    unwrapped = property(lambda self: self)
    autoreset_mode = "NextStep"


def test_lanes_that_stand_still_by_themselves_are_not_refused(tmp_path):
    for seed in range(20):
        with rlrec.Recorder(
            NotKnown(gymnasium.make_vec("FrozenLake-v1", 2)), tmp_path / f"{seed}.h5"
        ) as env:
            env.reset(seed=seed)
            for _ in range(300):
                env.step(np.zeros(2, int))
        assert len(rlrec.open(tmp_path / f"{seed}.h5")) > 2


def test_reset_options_reach_every_episode(out):
    def pendulums(num_envs):
        return gymnasium.make_vec("Pendulum-v1", num_envs, "sync")

    options = {"vector": True, "num_envs": 2, "reset_options": {"x_init": 0.01}}
    dataset = rlrec.collect(pendulums, out, episodes=10, **options)
    assert max(abs(episode.observations[0, 1]) for episode in dataset) <= 0.01
    options |= {"reset_options": {"low": 0.0}, "overwrite": True}
    dataset = rlrec.collect("CartPole-v1", out, episodes=10, **options)
    assert min(episode.observations[0].min() for episode in dataset) >= 0


class Unseeded(gymnasium.vector.VectorEnv):
    """Its lanes come to rest after 80 steps, and end at random, whatever the seed."""

    single_observation_space, single_action_space = Walk.observation_space, Walk.action_space
    metadata = {"autoreset_mode": "NextStep"}  # noqa: RUF012

    def __init__(self, num_envs):
        self.num_envs, self.rng = num_envs, np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self.t, self.ended = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        return np.zeros((self.num_envs, 2)), {}

    def step(self, actions):
        self.t = np.where(self.ended, 0, self.t + 1)
        self.ended = (self.t > 90) & (self.rng.random(self.num_envs) < 0.002)
        observations = np.minimum(self.t, 80)[:, None].repeat(2, axis=1)
        return observations, self.t, self.ended, np.zeros(self.num_envs, bool), {}


def test_a_simulator_that_rests_and_does_not_repeat_is_recorded_and_resumed(out):
    steps = itertools.count()

    class Stopping(Unseeded):
        def step(self, actions):
            if next(steps) == 900:
                raise KeyboardInterrupt
            return super().step(actions)

    options = {"episodes": 200, "vector": True, "num_envs": 64}
    with pytest.raises(KeyboardInterrupt):
        rlrec.collect(Stopping, out, **options)
    assert "later episodes are kept" in rlrec.inspect(out)["note"]
    assert len(rlrec.collect(Stopping, out, **options, resume=True)) == 200
    assert rlrec.verify(out)["ok"]


class Nested(gymnasium.vector.VectorObservationWrapper):
    """Its space has the keys `a` and `b`, and its batches have `keys`."""

    def __init__(self, keys):
        super().__init__(gymnasium.vector.SyncVectorEnv([walk(3)] * 2))
        self.keys = keys
        leaf = self.env.single_observation_space
        self.single_observation_space = gymnasium.spaces.Dict(a=leaf, b=leaf)

    def observations(self, observations):
        return dict.fromkeys(self.keys, observations)


@pytest.mark.filterwarnings("ignore:No episode was recorded")
def test_a_batch_that_lacks_a_key_is_refused(tmp_path):
    refused = pytest.raises(rlrec.RlrecError, match="observations lacks the part 'b'")
    with rlrec.Recorder(Nested("a"), tmp_path / "a.h5") as env, refused:
        env.reset(seed=0)


@pytest.mark.filterwarnings("ignore:No episode was recorded")
def test_a_key_that_the_space_lacks_is_refused(tmp_path):
    refused = pytest.raises(rlrec.RlrecError, match=r"has only \['a', 'b'\]")
    with rlrec.Recorder(Nested("abc"), tmp_path / "a.h5") as env, refused:
        env.reset(seed=0)
