"""PettingZoo's parallel environments."""

import importlib

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rlrec
from tests.support import plain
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
        env = importlib.import_module(name.partition(":")[0]).parallel_env(**arguments)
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
        ([TAG, "--filter", "clip-rewards"], "Drop --filter"),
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
