"""Editing in time, against the same edits of arrays that plain h5py read, and against replays."""

import zipfile

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import rlrec
from rlrec.datasets import view
from tests.core.commands.helpers import MOTLEY, arrays, by_episode, forge, quick
from tests.support.games import shifts
from tests.support.shell import ROOT, run, run_json


class Slider(gymnasium.Env):
    """A point that the actions move. Time costs, and it succeeds in its last step alone."""

    observation_space = spaces.Box(-100, 100, (2,), np.float64)
    action_space = spaces.Box(-2, 2, (1,), np.float32)
    metadata = {"render_fps": 20, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, key="is_success", noise=0.0, render_mode=None):
        self.key, self.noise, self.render_mode = key, noise, render_mode

    def observe(self):
        return np.array([self.x, 0]) + self.noise * self.np_random.normal(size=2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1), 0
        return self.observe(), {"t": 0, "level": 7, "cost": False}

    def step(self, action):
        self.x, self.t = self.x + float(action[0] * action[0] * np.sign(action[0])), self.t + 1
        info = {"t": self.t, self.key: self.t == 40, "cost": self.t % 3 == 0}
        return self.observe(), 10.0 * (self.t == 40) - 0.1 * self.t, self.t == 40, False, info

    def render(self):
        return np.full((32, 32, 3), self.t, np.uint8)


def hesitant(observation, step):
    """Waits for 7 steps, moves for 21, and waits again."""
    return np.array([(0.6 + step / 100) * (7 <= step < 28)], np.float32)


def slid(path, **options):
    return rlrec.collect(Slider, path, **{"episodes": 3, "policy": hesitant} | options)


def assert_replays(dataset):
    report = rlrec.verify(dataset, replay=True, trust_code=True)
    assert report["ok"] and report["replay"]["episodes"] == len(dataset), report["problems"]
    return report


@quick(15)
@given(
    st.lists(st.tuples(st.integers(-6, 6), st.integers(-6, 9)), min_size=1, max_size=3),
    st.booleans(),
)
def test_stretches_have_the_rows_of_plain_slices(motley, tmp_path_factory, bounds, in_pieces):
    out, spans = (
        tmp_path_factory.mktemp("cut") / "cut.h5",
        [slice(*each) for each in [*bounds, (0, 1)]],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(view, "MAX_BLOCK_ROWS", 3 if in_pieces else view.MAX_BLOCK_ROWS)
        cut = rlrec.transform(motley, out, map=lambda episode: [episode[s] for s in spans])
    before, after = arrays(motley), arrays(out)
    lengths = before["episodes/lengths"]
    wanted = [(e, steps) for e, n in enumerate(lengths) for s in spans if (steps := range(n)[s])]
    assert after["episodes/lengths"].tolist() == [len(steps) for _, steps in wanted]
    for index, (episode, steps) in enumerate(wanted):
        is_cut = steps.stop < lengths[episode]
        for path in (p for p in after if "episodes/" not in p):
            rows = by_episode(before, path)[episode][steps.start : steps.stop].copy()
            if path == "truncateds":
                rows[-1] |= is_cut
            np.testing.assert_array_equal(by_episode(after, path)[index], rows, path)
        for key in ("position", "pair/0", "pair/1"):
            final = f"episodes/final_observations/{key}"
            seen = [*by_episode(before, f"observations/{key}")[episode], before[final][episode]]
            np.testing.assert_array_equal(after[final][index], seen[steps.stop])
        if is_cut:
            value = by_episode(before, "values")[episode][steps.stop]
            assert after["episodes/final_values"][index] == value
        assert after["episodes/returns"][index] == sum(by_episode(after, "rewards")[index])
        assert cut[index].trimmed == (steps.start, lengths[episode] - steps.stop)
        assert cut[index].unfinished == (before["episodes/unfinished"][episode] and not is_cut)
    assert_replays(cut)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"filters": ["stack:3"]}),
        ("Pendulum-v1", {"filters": ["scale-actions", "clip-rewards"], "max_episode_steps": 12}),
        ("Pendulum-v1", {"policy": lambda observation: np.float64([observation[0] / 3])}),
        ("Pendulum-v1", {"policy": lambda observation, step: np.float64([1 if step else 0.1])}),
        ("CartPole-v1", {"vector": True, "num_envs": 2}),
        (MOTLEY, {"env_args": {"shortest": 8, "longest": 12}, "end_on_success": 0}),
        (shifts, {}),
    ],
)
def test_a_trimmed_episode_replays_also_when_trimmed_twice(env, options, tmp_path):
    whole = rlrec.collect(env, tmp_path / "whole.h5", episodes=4, **options)
    once = rlrec.transform(whole, tmp_path / "once.zarr", map=lambda e: [e[2:], e[:5], e[1:-1]])
    twice = rlrec.transform(once, tmp_path / "twice.h5", map=lambda e: e[1:4])
    assert twice[0].trimmed == (3, len(whole[0]) - 6)
    for each in (once, twice, rlrec.concat([twice, whole], tmp_path / "both.h5")):
        assert_replays(each)


def test_a_replay_of_a_trimmed_episode_finds_a_changed_value(tmp_path):
    for column, row, value in (("observations", 0, 5), ("rewards", 0, 5), ("rewards", 20, 5)):
        out = tmp_path / f"{column}{row}.h5"
        rlrec.transform(slid(tmp_path / "a.h5", overwrite=True), out, trim_idle=True).close()
        forge(out, column, row, value)
        with rlrec.open(out) as dataset:
            forge_return = dataset[0].rewards.cumsum()[-1]
        forge(out, "episodes/returns", 0, forge_return)
        found = rlrec.verify(out, replay=True, trust_code=True)["replay"]["first_difference"]
        assert found == {"episode": 0, "step": row, "column": column}


def test_a_cut_start_has_the_task_and_the_info_of_its_step(tmp_path):
    tasks = ["reach"] * 10 + ["lift"] * 30
    told = rlrec.transform(
        slid(tmp_path / "a.h5"), tmp_path / "b.h5", map=lambda e: {"tasks": tasks}
    )
    cut = rlrec.transform(
        told, tmp_path / "c.h5", map=lambda e: [e[8:12], e[15:]] if e.index else {}
    )
    assert [(e.task, list(e.tasks)) for e in cut[:3]] == [
        ("reach", tasks), ("reach", tasks[8:12]), ("lift", tasks[15:]),
    ]  # fmt: skip
    assert [e.reset_info for e in cut[:3]] == [
        {"t": t, "level": 7, "cost": False} for t in (0, 8, 15)
    ]
    assert cut.manifest["sources"] == told.manifest["sources"]
    assert not assert_replays(cut)["warnings"]


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("noise", [0, 0.002])
def test_trim_idle_keeps_the_ending_the_success_the_return_and_the_cost(key, noise, out):
    whole = slid(out.with_name("whole.h5"), env_args={"key": key, "noise": noise})
    summary = run_json("transform", whole.path, "-o", out, "--trim-idle")
    cut, before = rlrec.open(out), rlrec.inspect(whole)
    for old, new in zip(whole, cut):
        start, end = new.trimmed
        assert (start, end) == (7, 12) if not noise else start in (5, 6, 7) and end in (10, 11, 12)
        np.testing.assert_array_equal(new.next_observations, old.next_observations[start:-end])
        np.testing.assert_array_equal(new.rewards[1:-1], old.rewards[start + 1 : -end - 1])
        assert new.terminateds[-1] and not new.truncateds.any()
    np.testing.assert_allclose(cut.returns, whole.returns, rtol=1e-14)
    assert (summary["success_rate"], summary["costs"]) == (1, before["costs"])
    assert not assert_replays(cut)["warnings"]
    parts = rlrec.transform(cut, out.with_name("parts.h5"), map=lambda e: [e[:3], e[1:]])
    assert not assert_replays(parts)["warnings"]


def test_trim_idle_leaves_what_moves_and_one_step_of_what_does_not(tmp_path):
    for env in ("CartPole-v1", "Pendulum-v1", MOTLEY):
        whole = rlrec.collect(env, tmp_path / "a.h5", episodes=20, overwrite=True)
        assert (
            rlrec.transform(whole, tmp_path / "b.h5", trim_idle=True, overwrite=True).digest
            == whole.digest
        )
    still = slid(tmp_path / "c.h5", policy=lambda observation: np.float32([0]))
    cut = rlrec.transform(still, tmp_path / "d.h5", trim_idle=True)
    assert cut.lengths.tolist() == [1, 1, 1] and np.allclose(cut.returns, still.returns)
    assert_replays(cut)


def test_replay_draws_a_trimmed_episode_and_start_from_branches_off_it(tmp_path):
    cut = rlrec.transform(slid(tmp_path / "a.h5"), tmp_path / "cut.h5", trim_idle=True)
    drawn = rlrec.replay(cut, tmp_path / "drawn.h5", pixels=True, trust_code=True)
    recorded = slid(tmp_path / "frames.h5", pixels=True)
    assert drawn.digest == rlrec.transform(recorded, tmp_path / "b.h5", trim_idle=True).digest
    assert drawn[0].observations["pixels"][:, 0, 0, 0].tolist() == list(range(7, 28))
    assert drawn[0].trimmed == (7, 12)
    assert_replays(drawn)
    branch = rlrec.collect(Slider, tmp_path / "c.h5", start_from=cut, start_step=3, episodes=2)
    np.testing.assert_array_equal(branch[1].observations[0], cut[1].observations[3])
    assert_replays(branch)


def test_a_filter_that_never_saw_the_cut_steps_is_not_replayed(tmp_path):
    whole = slid(tmp_path / "a.h5")
    cut = rlrec.transform(
        whole, tmp_path / "b.h5", trim_idle=True, filters=["stack:2", "clip-rewards"]
    )
    assert "changed observations, rewards" in assert_replays(cut)["warnings"][0]


def test_an_export_drops_the_seed_that_no_longer_gives_the_episode(tmp_path):
    whole = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=1)
    cut = rlrec.transform(whole, tmp_path / "b.h5", map=lambda e: [e, e[:4], e[4:]])
    rlrec.export(cut, tmp_path / "cut-v0", format="minari")
    back = rlrec.import_dataset(tmp_path / "cut-v0", tmp_path / "c.h5")
    assert back.seeds.tolist() == [whole[0].seed, None, None]
    rlrec.export(cut, tmp_path / "all.npz", format="npz")
    assert_replays(rlrec.import_dataset(tmp_path / "all.npz", tmp_path / "d.h5"))


def test_npz_keeps_the_final_observations_that_only_cut_episodes_have(tmp_path):
    def without_final(episode):
        return {"observations": episode.observations, "final_observation": None}

    lacking = rlrec.transform(slid(tmp_path / "a.h5"), tmp_path / "b.h5", map=without_final)
    cut = rlrec.transform(lacking, tmp_path / "c.h5", map=lambda e: [e[:9], e[9:]])
    rlrec.export(cut, tmp_path / "all.npz", format="npz")
    assert rlrec.import_dataset(tmp_path / "all.npz", tmp_path / "d.h5").digest == cut.digest
    assert rlrec.transform(lacking, tmp_path / "e.h5", trim_idle=True)[0].trimmed == (7, 12)


def test_trim_idle_keeps_a_last_action_that_shows_in_no_observation(tmp_path):
    whole = rlrec.collect("Blackjack-v1", tmp_path / "a.h5", episodes=100)
    cut = rlrec.transform(whole, tmp_path / "b.h5", trim_idle=True)
    assert [each.actions[-1] for each in cut] == [each.actions[-1] for each in whole]


def test_robomimics_end_flags_are_those_of_the_new_steps(tmp_path):
    with zipfile.ZipFile(ROOT / "tests/robots/other_tools/robomimic-0.3.0.zip") as archive:
        whole = rlrec.import_dataset(archive.extract("low_dim.hdf5", tmp_path), tmp_path / "a.h5")
    for name, edit in (("every", {"every": 3}), ("cut", {"map": lambda e: e[1:-1]})):
        cut = rlrec.transform(whole, tmp_path / f"{name}.h5", **edit)
        rlrec.export(cut, tmp_path / f"{name}.hdf5", format="robomimic")
        back = rlrec.import_dataset(tmp_path / f"{name}.hdf5", tmp_path / f"{name}-back.h5")
        for flags in ("terminateds", "truncateds"):
            np.testing.assert_array_equal(back.column(flags), cut.column(flags))


@pytest.mark.parametrize("every", [2, 3, 100])
def test_every_nth_step(every, tmp_path):
    whole = slid(tmp_path / "a.h5", env_args={"key": "success"}, meta={"fps": 30})
    thin = rlrec.transform(whole, tmp_path / "b.h5", every=every)
    firsts = np.arange(0, 40, every)
    for old, new in zip(whole, thin):
        np.testing.assert_array_equal(new.observations, old.observations[::every])
        np.testing.assert_array_equal(new.actions, old.actions[::every])
        np.testing.assert_array_equal(new.final_observation, old.final_observation)
        np.testing.assert_allclose(new.rewards, np.add.reduceat(old.rewards, firsts))
        assert new.infos["t"].tolist() == [*firsts[1:], 40] and new.infos["cost"].sum() == 13
        assert (
            new.terminateds.tolist()
            == new.infos["success"].tolist()
            == [False] * (len(new) - 1) + [True]
        )
    assert (thin.meta["fps"], thin.manifest["sources"][0]["fps"]) == (30 / every, 20 / every)
    assert rlrec.verify(thin)["ok"]
    assert f"one step in {every}" in rlrec.verify(thin, replay=True)["problems"][0]
    with pytest.raises(rlrec.RlrecError, match=f"--every {every}"):
        rlrec.concat([whole, thin], tmp_path / "c.h5")


def test_what_is_refused(tmp_path):
    whole, out = slid(tmp_path / "a.h5"), tmp_path / "b.h5"
    assert "from 2 up" in run("transform", whole.path, "-o", out, "--every", 0, status=2).stderr
    for function, message in (
        (lambda e: e[50:], "no step of it"),
        (lambda e: whole[0][:3], "another episode"),
        (lambda e: [e[:3], {}], "a list of such stretches"),
    ):
        with pytest.raises(rlrec.RlrecError, match=message):
            rlrec.transform(whole, out, map=function)
    game = rlrec.collect(shifts, tmp_path / "game.h5", episodes=1)
    with pytest.raises(rlrec.UsageError, match="--agent"):
        rlrec.transform(game, out, trim_idle=True)
    assert not out.exists()
