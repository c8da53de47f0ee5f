"""The intervals of `inspect`, its differences of two datasets, and `verify --baseline`."""

import gymnasium
import numpy as np
import pytest

import rlrec
from rlrec.values import intervals
from tests.support import plain
from tests.support.shell import run


class Luck(gymnasium.Env):
    """One step, whose reward is the action plus much luck. It succeeds if that is above 0."""

    observation_space = action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, only_if_true=False):
        self.only_if_true = only_if_true

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = self.np_random.normal(0, 10)
        return np.array([self.luck], np.float32), {}

    def step(self, action):
        reward = self.luck + float(action[0])
        info = {} if self.only_if_true and reward <= 0 else {"is_success": reward > 0}
        return np.zeros(1, np.float32), reward, True, False, info


def skilled(observation, rng, skill=0.0):
    return np.array([rng.normal(skill, 0.5)], np.float32)


@pytest.fixture
def record(tmp_path):
    def recorded(skill, episodes=40, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.h5"
        policy = f"{__file__}:skilled(skill={skill})"
        rlrec.collect(Luck, path, policy=policy, episodes=episodes, **options).close()
        return path

    return recorded


def returns_of(path):
    return plain.read(path)["episodes/returns"]


def test_each_source_and_task_has_the_intervals_of_its_own_episodes(tmp_path):
    sources = [
        {"policy": f"{__file__}:skilled(skill={skill})", "task": task}
        for skill, task in ((-99, "left"), (0, "right"), (5, "right"))
    ]
    rlrec.collect(Luck, path := tmp_path / "a.h5", sources=sources, episodes=30)
    summary, arrays = rlrec.inspect(path), plain.read(path)
    source = arrays["episodes/sources"]
    parts = [(summary, source >= 0), *((summary["sources"][n], source == n) for n in range(3))]
    tasks = {each["task"]: each for each in summary["tasks"]}
    parts += [(tasks["left"], source == 0), (tasks["right"], source > 0)]
    for scores, among in parts:
        returns = arrays["episodes/returns"][among]
        assert scores["return_interval"] == list(intervals.of_mean(returns).interval)
        rate = intervals.of_rate(int((returns > 0).sum()), len(returns))
        assert (scores["success_rate"], tuple(scores["success_interval"])) == rate
    text = run("inspect", path).stdout
    assert "95% interval of the mean" in text
    assert text.count("0.0% (0.0% to 30.8%)") == 2  # source 0 and its task


def test_pairs_show_a_difference_that_luck_hides(record):
    old, new, other_seed = record(0), record(1), record(1, seed=1)
    paired, unpaired = rlrec.inspect(old, new, other_seed)["differences"]
    assert (paired["paired"], paired["pairs"], paired["left_out"]) == (True, 40, [0, 0])
    assert paired["returns"]["difference"] == pytest.approx(1)
    assert paired["returns"]["interval"] == pytest.approx([1, 1])
    assert [paired["returns"][key] for key in ("wins", "losses", "ties")] == [40, 0, 0]
    assert paired["success"]["wins"] == ((returns_of(new) > 0) & (returns_of(old) <= 0)).sum()
    assert not unpaired["paired"] and "same --seed" in unpaired["why_unpaired"]
    gap = unpaired["returns"]
    assert gap["difference"] == pytest.approx(
        returns_of(other_seed).mean() - returns_of(old).mean()
    )
    assert gap["interval"][0] < 0 < gap["interval"][1] and gap["wins"] is None
    text = run("inspect", old, new, other_seed).stdout
    assert "in 40 pairs" in text and "better" in text and "unpaired, since no episodes" in text


@pytest.mark.parametrize("options", [{}, {"vector": True, "num_envs": 4}])
def test_episodes_are_paired_by_their_start_and_not_their_place(options, tmp_path):
    old = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=30, **options)
    new = rlrec.collect(
        "CartPole-v1", tmp_path / "b.h5", episodes=20, policy="heuristic", **options
    )
    (difference,) = rlrec.inspect(old, new[::-1])["differences"]
    gains = returns_of(new.path) - returns_of(old.path)[:20]
    assert (difference["pairs"], difference["left_out"]) == (20, [10, 0])
    assert difference["returns"]["interval"] == pytest.approx(intervals.of_mean(gains).interval)
    first = difference["most_different"][0]
    assert np.diff(first["returns"]) == gains.max() and sum(first["episodes"]) == 19
    assert first["seed"] == old[first["episodes"][0]].seed


def test_the_same_seeds_in_another_environment_are_no_pairs(tmp_path):
    earth, moon = (
        rlrec.collect("Pendulum-v1", tmp_path / f"{g}.h5", episodes=2, env_args={"g": g})
        for g in (10, 1.6)
    )
    assert "differ in their environment" in str(rlrec.inspect(earth, moon)["differences"])


def test_the_gate_fails_only_what_is_surely_worse_by_more_than_the_margin(record):
    old, worse = record(0), record(-1)
    assert rlrec.verify(old, baseline=old)["ok"] and rlrec.verify(old, baseline=worse)["ok"]
    (problem,) = rlrec.verify(worse, baseline=old)["problems"]
    assert "mean return differs from the baseline's by -1" in problem
    assert not rlrec.verify(worse, baseline=old, margin=0.9)["ok"]
    assert "--baseline" in rlrec.verify(worse, baseline=old, margin=1.1)["passed"]
    assert rlrec.verify(record(-1, seed=1), baseline=old)["ok"]  # unpaired, it may be luck
    assert "worse" in run("verify", worse, "--baseline", old, status=1).stdout


def test_success_is_gated_by_its_own_margin(record):
    old, worse = record(0), record(-8)
    (problem,) = rlrec.verify(worse, baseline=old, margin=100)["problems"]
    assert "success rate" in problem
    assert rlrec.verify(worse, baseline=old, margin=100, success_margin=0.5)["ok"]


def test_a_policy_that_never_reports_success_does_not_pass(record):
    old, new = (record(skill, env_args={"only_if_true": True}) for skill in (0, -99))
    (problem,) = rlrec.verify(new, baseline=old, margin=1000)["problems"]
    assert "success rates cannot be compared" in problem


def test_the_worst_episodes_of_a_baseline_are_not_its_equal(record, tmp_path):
    old = record(0)
    worst = rlrec.select(old, tmp_path / "worst.h5", max_return=0)
    report = rlrec.verify(worst, baseline=old)
    assert not report["ok"] and "chosen by how they went" in report["baseline"]["why_unpaired"]


def test_a_gate_that_could_not_fail_does_not_pass(record):
    (problem,) = rlrec.verify(record(0, episodes=1), baseline=record(50, episodes=1))["problems"]
    assert "too few" in problem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": 1}, "--baseline old.h5"),
        ({"baseline": ""}, "--baseline old.h5"),
        ({"baseline": "missing.h5"}, "no dataset at missing.h5"),
        ({"baseline": "a.h5", "margin": -1}, "--margin"),
        ({"baseline": "a.h5", "success_margin": 5}, "--success-margin"),
    ],
)
def test_a_wrong_gate_is_refused(options, message, record):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.verify(record(0, episodes=1), **options)
