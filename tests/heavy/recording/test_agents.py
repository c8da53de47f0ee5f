"""PettingZoo's parallel environments."""

import importlib

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rlrec
from tests.core.formats.support import assert_same
from tests.support import games, plain
from tests.support.shell import run, run_json

TAG = "mpe2.simple_tag_v4:parallel_env"
ZOMBIES = "pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env"
DEADLY = {
    "env_args": {"spawn_delay": 2, "max_zombies": 30, "line_death": True, "max_cycles": 120},
}


def assert_matches_a_plain_loop(path, name, arguments):
    """Returns in how many steps some agent was absent."""
    arrays, step, absences = plain.read(path), 0, 0
    for episode, seed in enumerate(arrays["episodes/seeds"]):
        env = game_of(name, arguments)
        observations, _ = env.reset(seed=int(seed))
        while env.agents:
            plain.assert_equal(plain.row(arrays, "observations", step), observations)
            actions = plain.row(arrays, "actions", step)
            assert actions.keys() == set(env.agents)
            absences += len(actions) < len(env.possible_agents)
            observations, *results, _ = env.step(actions)
            keys = ("rewards", "terminateds", "truncateds")
            own = {
                agent: dict(zip(keys, (each[agent] for each in results))) for agent in results[0]
            }
            plain.assert_equal(plain.row(arrays, "agents", step), own)
            assert arrays["rewards"][step] == pytest.approx(sum(results[0].values()))
            assert (arrays["terminateds"][step] or arrays["truncateds"][step]) == (not env.agents)
            step += 1
        plain.assert_equal(plain.row(arrays, "episodes/final_observations", episode), observations)
    assert step == len(arrays["rewards"])
    return absences


def test_each_agent_has_its_own_policy(tmp_path):
    (tmp_path / "p.py").write_text("def stay(observation):\n    return 0\n")
    job = ["collect", TAG, "--episodes", 4, "--policy", "adversary_*=p.py:stay"]
    digest = run_json(*job, "-o", "a.h5", cwd=tmp_path)["digest"]
    assert run_json(*job, "-o", "b.zarr", "--workers", 2, cwd=tmp_path)["digest"] == digest
    assert assert_matches_a_plain_loop(tmp_path / "a.h5", TAG, {}) == 0
    actions = rlrec.open(tmp_path / "a.h5").column("actions")
    assert [name for name, each in actions.items() if each.any()] == ["agent_0"]
    assert "agents/agent_0/rewards" in run("inspect", tmp_path / "a.h5", "--stats").stdout
    run("inspect", tmp_path / "a.h5", "--episode", 1)
    run("inspect", tmp_path / "a.h5", "--html", tmp_path / "a.html")


@pytest.fixture(scope="module")
def deadly(tmp_path_factory):
    return rlrec.collect(ZOMBIES, tmp_path_factory.mktemp("agents") / "a.h5", episodes=4, **DEADLY)


def test_agents_that_die_are_masked(deadly):
    assert assert_matches_a_plain_loop(deadly.path, ZOMBIES, DEADLY["env_args"]) > 0


def test_statistics_leave_out_absent_agents(deadly):
    stats = rlrec.inspect(deadly, stats=True)["stats"]
    for agent, actions in deadly.column("actions").items():
        assert stats[f"actions/{agent}"]["mean"] == pytest.approx(actions.mean())


def test_replay_and_concat(deadly, tmp_path):
    assert rlrec.verify(deadly, replay=True, trust_code=True)["problems"] == []
    again = rlrec.replay(deadly[2:], tmp_path / "b.zarr", trust_code=True, workers=2)
    joined = rlrec.concat([deadly[:2], again], tmp_path / "c.h5")
    plain.assert_same_arrays(joined.path, deadly.path)
    assert joined.digest == deadly.digest


def game_of(name, arguments):
    return importlib.import_module(name.partition(":")[0]).parallel_env(**arguments)


class Anew:
    """Builds the game at each reset, since the zombies' timer outlasts one."""

    def __init__(self, name, arguments):
        self.name, self.arguments = name, arguments

    def reset(self, seed):
        self.game = game_of(self.name, self.arguments)
        return self.game.reset(seed=seed)

    def __getattr__(self, name):
        return getattr(self.game, name)


GAMES = pytest.mark.parametrize("name, arguments", [(TAG, {}), (ZOMBIES, DEADLY["env_args"])])


@GAMES
def test_filters(name, arguments, tmp_path):
    options, filters = (
        {"episodes": 4, "env_args": arguments},
        ["stack:3", "scale-rewards:2,shift=1"],
    )
    raw = rlrec.collect(name, tmp_path / "raw.h5", **options)
    dataset = rlrec.collect(name, tmp_path / "a.zarr", filters=filters, workers=2, **options)
    games.assert_filters_like_a_plain_loop(
        dataset.path, raw.path, Anew(name, arguments), games.last_three, lambda r: 2 * r + 1
    )
    assert rlrec.transform(raw, tmp_path / "b.h5", filters=filters).digest == dataset.digest
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []


@GAMES
def test_an_action_repeat(name, arguments, tmp_path):
    dataset = rlrec.collect(
        name, tmp_path / "a.h5", episodes=4, env_args=arguments, action_repeat=4
    )
    left_early, _ = games.assert_repeats_like_a_plain_loop(dataset.path, Anew(name, arguments), 4)
    assert bool(left_early) == (name == ZOMBIES)
    assert rlrec.verify(dataset, replay=True, trust_code=True)["problems"] == []


@pytest.mark.parametrize("serve", ["memory", "mmap", "stream"])
def test_the_samplers(deadly, serve, tmp_path):
    arrays, options = plain.read(deadly.path), {"serve": serve, "cache": tmp_path}
    names = list(deadly.action_space)
    acted = {a: arrays.get(f"masks/actions/{a}", np.ones(deadly.steps, bool)) for a in names}
    stored = {
        tuple(
            (arrays[f"observations/{a}"][t].tobytes(), acted[a][t], arrays[f"actions/{a}"][t],
             arrays[f"agents/{a}/rewards"][t], arrays[f"agents/{a}/terminateds"][t])
            for a in names
        )
        for t in range(deadly.steps)
    }  # fmt: skip
    batch = next(iter(deadly.transitions(500, **options)))
    for row in range(500):
        own = batch["agents"]
        assert stored >= {
            tuple(
                (batch["observations"][a][row].tobytes(), own[a]["acted"][row],
                 batch["actions"][a][row], own[a]["rewards"][row], own[a]["terminateds"][row])
                for a in names
            )
        }  # fmt: skip
    assert not all(each["acted"].all() for each in batch["agents"].values())
    windows = next(iter(deadly.windows(4, length=6, **options)))
    assert windows["agents"][names[0]]["acted"].shape == (4, 6)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["mpe2.simple_tag_v4:env"], "turn-based"),
        ([TAG, "--policy", "hunter=random"], "Its agents are adversary_0"),
        ([TAG, "--filter", "resize:8"], "for adversary_0: It needs an image"),
    ],
)
def test_what_is_refused(arguments, message, tmp_path):
    status = 1 if message == "turn-based" else 2
    job = ["collect", *arguments, "--episodes", 1, "-o", tmp_path / "a.h5"]
    assert message in run(*job, status=status).stderr


class Relay(ParallelEnv):
    """Each agent ends at its own step, and none leaves `agents`. All can see `common`."""

    possible_agents = ("first", "second")

    def __init__(self, ends=(3, 3), how="terminated", common=False):
        self.ends, self.how, self.common = dict(zip(self.possible_agents, ends)), how, common

    def observation_space(self, agent):
        return spaces.Discrete(100)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.rng = list(self.possible_agents), 0, np.random.default_rng(seed)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        rewards = {agent: float(actions[agent]) for agent in self.agents}
        flags = [
            {agent: self.t >= self.ends[agent] and self.how == how for agent in self.agents}
            for how in ("terminated", "truncated")
        ]
        return self.observe(), rewards, *flags, {agent: {} for agent in self.agents}

    def observe(self):
        shared = {"common": self.rng.random(3)} if self.common else {}
        return dict.fromkeys(self.agents, self.t) | shared


@pytest.mark.parametrize("how", ["terminated", "truncated"])
@pytest.mark.parametrize("ends", [(3, 3), (1, 3)])
def test_agents_that_end_but_stay(ends, how, tmp_path):
    options = {"env_args": {"ends": ends, "how": how}, "max_episode_steps": 9}
    for episode in rlrec.collect(Relay, tmp_path / "a.h5", episodes=2, **options):
        assert getattr(episode, f"{how}s").tolist() == [False, False, True]
        assert episode.terminateds[-1] != episode.truncateds[-1]


def test_an_observation_that_is_no_agents(out, tmp_path):
    dataset = rlrec.collect(f"{__file__}:Relay", out, episodes=3, env_args={"common": True})
    shown = set()
    for episode in dataset:
        env = Relay(common=True)
        seen = [env.reset(episode.seed)[0]["common"]]
        seen += [env.step(episode[t].action)[0]["common"] for t in range(3)]
        stored = [episode.reset_info["observations"]["common"]]
        np.testing.assert_equal([*stored, *episode.infos["observations"]["common"]], seen)
        shown |= {each.tobytes() for each in seen[:-1]}
    report = rlrec.verify(dataset, replay=True, trust_code=True)
    assert report["problems"] + report["warnings"] == []
    plain.assert_same_arrays(rlrec.replay(dataset, tmp_path / "b.h5", trust_code=True).path, out)
    batch = next(iter(dataset.transitions(200, infos="observations/common")))
    assert {row.tobytes() for row in batch["infos"]["observations/common"]} == shown


class Shifts(Relay):
    """`first` acts in steps 0 to 5. `second` acts in 1 and 2, where it ends, and again from 4."""

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.start = ["first"], 0, 10 * (seed % 9)
        return {"first": self.start}, {"first": {"t": 0}}

    def step(self, actions):
        self.t += 1
        self.agents = ["first", "second"][: {3: 1, 6: 0}.get(self.t, 2)]
        seen = dict.fromkeys([*actions, *self.agents], self.start + self.t)
        rewards = {agent: self.t + action / 2 for agent, action in actions.items()}
        terminated = {agent: (agent, self.t) == ("second", 3) for agent in actions}
        truncated = dict.fromkeys(actions, self.t == 6)
        return seen, rewards, terminated, truncated, {agent: {"t": self.t} for agent in seen}

    def state(self):
        return np.float32([self.start, self.t])


def certain(observation):
    extras = {"note": 2 * observation}
    return rlrec.Decision(observation % 2, log_prob=-1.0 * observation, extras=extras)


@pytest.fixture(scope="module")
def shifts(tmp_path_factory):
    path = tmp_path_factory.mktemp("agents") / "shifts.h5"
    return rlrec.collect(f"{__file__}:Shifts", path, episodes=3, policy=certain)


def test_the_state_is_an_info(shifts):
    for episode in shifts:
        states = [episode.reset_info["state"], *episode.infos["state"]]
        assert_same(np.array(states), [[episode[0].observation["first"], t] for t in range(7)])


def test_a_dataset_without_the_state_still_verifies(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rlrec.envs.agents.ParallelAgents._state", lambda self: None)
        rlrec.collect(TAG, tmp_path / "a.h5", episodes=2)
    resumed = rlrec.collect(TAG, tmp_path / "a.h5", episodes=4, resume=True)
    assert resumed.digest == rlrec.collect(TAG, tmp_path / "b.h5", episodes=4).digest
    assert ["state" in episode.reset_info for episode in resumed] == [False, False, True, True]
    report = rlrec.verify(resumed, replay=True, trust_code=True)
    assert report["problems"] + report["warnings"] == []


@pytest.mark.parametrize("block_rows", [2, 1000])
def test_an_agents_view_has_an_episode_for_each_life(shifts, tmp_path, monkeypatch, block_rows):
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", block_rows)
    view = rlrec.select(shifts, tmp_path / "second.h5", agent="second")
    assert rlrec.verify(view)["problems"] == []
    lives = [(episode, np.array(t)) for episode in shifts for t in ([1, 2], [4, 5])]
    for found, (whole, t) in zip(view, lives, strict=True):
        seen = whole[0].observation["first"] + t
        assert_same((found.observations, found.next_observations), (seen, seen + 1))
        assert_same((found.actions, found.rewards), (seen % 2, t + 1 + seen % 2 / 2))
        assert_same((found.terminateds, found.truncateds), (t == 2, t == 5))
        assert_same((found.log_probs, found.extras), (-seen, {"note": 2 * seen}))
        assert_same(found.infos, {"t": t + 1, "state": whole.infos["state"][t]})
        assert_same(found.reset_info, {"t": t[0], "state": whole.infos["state"][t[0] - 1]})
    with pytest.raises(rlrec.RlrecError, match="all the agents"):
        view.make_env(trust_code=True)


def test_an_agents_view_stops_where_it_ended_but_stayed(tmp_path):
    dataset = rlrec.collect(Relay, tmp_path / "a.h5", episodes=2, env_args={"ends": (2, 4)})
    view = rlrec.transform(dataset, tmp_path / "b.h5", agent="first", filters=["flatten"])
    assert view.lengths.tolist() == [2, 2]
    assert view[1].final_observation.argmax() == 2 and view[1].terminateds[-1]


def test_the_view_of_an_agent_that_dies_is_exported(deadly, tmp_path):
    arrays = plain.read(deadly.path)
    agent = next(name for name in deadly.action_space if f"masks/actions/{name}" in arrays)
    job = ["export", deadly.path, "--format", "d4rl", "-o", tmp_path / "one.hdf5"]
    assert f"--agent NAME: {', '.join(deadly.action_space)}"[:30] in run(*job, status=1).stderr
    run(*job, "--agent", agent)
    steps = [e[t] for e in deadly for t in range(len(e)) if e[t].action[agent] is not None]
    with h5py.File(tmp_path / "one.hdf5") as file:
        for name, field in ("observations", 0), ("actions", 1), ("next_observations", 3):
            assert_same(file[name][:], np.array([step[field][agent] for step in steps]))
        acted = arrays[f"masks/actions/{agent}"]
        assert_same(file["rewards"][:], arrays[f"agents/{agent}/rewards"][acted])
        assert_same(file["terminals"][:], arrays[f"agents/{agent}/terminateds"][acted])


@pytest.mark.parametrize("format", ["minari", "robomimic"])
def test_an_agents_export_names_no_environment(shifts, tmp_path, format, recwarn):
    options = {"format": format, "agent": "first", "trust_code": True}
    result = rlrec.export(shifts, tmp_path / "one-v0", **options)
    said = " ".join([*result["notes"], *(str(each.message) for each in recwarn)])
    assert "names no environment" in said or "cannot recover its environment" in said
    assert "transform" not in said


def test_the_lives_of_one_game_share_a_split(shifts, tmp_path):
    rlrec.export(shifts, tmp_path / "one.npz", format="npz", agent="second", validation=0.5)
    first_lives, second_lives = (
        np.load(tmp_path / "one.npz")["episodes/splits/valid"].reshape(3, 2).T
    )
    assert first_lives.tolist() == second_lives.tolist() and first_lives.sum() == 2


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_all_agents_go_out_and_come_back(shifts, tmp_path, format):
    assert rlrec.export(shifts, tmp_path / f"all.{format}", format=format)["steps"] == 18
    back = rlrec.import_dataset(tmp_path / f"all.{format}", tmp_path / "back.h5")
    assert back.digest == shifts.digest
    assert_same(back.column("infos/state"), shifts.column("infos/state"))
    assert rlrec.verify(back)["problems"] == []
