"""A game whose agents come and go, and plain loops over games with PettingZoo's parallel API."""

import numpy as np
from gymnasium import spaces

from rlrec.envs.agents import ParallelAgents
from tests.support import plain

SHIFTS = {"steady": [(0, 14)], "early": [(0, 2), (9, 14)], "late": [(5, 11)]}
RESULTS = ("rewards", "terminateds", "truncateds")


class Shifts:
    """Each agent acts in its ranges of steps, and terminates at the end of each but the game's.

    `goals` gives an agent the steps whose info has a true `key`. With `greets`, an agent gets a
    reward in the step before its first action.
    """

    def __init__(self, shifts=SHIFTS, greets=False, key="is_success", goals=(), render_mode=None):
        self.shifts, self.greets, self.key, self.goals = shifts, greets, key, dict(goals)
        self.possible_agents, self.render_mode = list(shifts), render_mode
        self.end = max(stop for ranges in shifts.values() for _, stop in ranges)

    @property
    def unwrapped(self):
        return self

    def observation_space(self, agent):
        place = spaces.Box(-np.inf, np.inf, (3 if agent == "late" else 2,))
        return spaces.Dict({"place": place, "mood": spaces.Discrete(3, start=1)})

    def action_space(self, agent):
        reach = 4 if agent == "late" else 2
        return spaces.Box(-reach, reach, (1,))

    def reset(self, seed=None, options=None):
        self.t, self.rng = 0, np.random.default_rng(seed)
        self.agents = self._acting()
        return self._observations(self.agents), self._infos(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        self.agents = self._acting()
        seen = [agent for agent in self.shifts if agent in actions or agent in self.agents]
        rewards = {
            agent: float(actions[agent][0]) + self.t / 10 if agent in actions else 0.25
            for agent in (seen if self.greets else actions)
        }
        is_over = self.t == self.end
        terminated = {agent: agent not in self.agents and not is_over for agent in rewards}
        truncated = dict.fromkeys(rewards, is_over)
        return self._observations(seen), rewards, terminated, truncated, self._infos(seen)

    def _acting(self):
        return [a for a, ranges in self.shifts.items() if any(i <= self.t < j for i, j in ranges)]

    def _observations(self, agents):
        sizes = {agent: self.observation_space(agent)["place"].shape for agent in agents}
        return {
            agent: {"mood": 1 + self.t % 3, "place": self.t + self.rng.random(size, np.float32)}
            for agent, size in sizes.items()
        }

    def _infos(self, agents):
        infos = {agent: {"t": self.t, "twice": 2 * self.t} for agent in agents}
        for agent in infos.keys() & self.goals.keys():
            infos[agent][self.key] = self.t in self.goals[agent]
        return infos

    def render(self):
        return np.full((8, 8, 3), self.t, np.uint8)

    def close(self):
        pass


def shifts(**arguments):
    """The game as rlrec wraps one of PettingZoo's, which the core tests do without."""
    return ParallelAgents(Shifts(**arguments))


def assert_repeats_like_a_plain_loop(path, game, times):
    """Returns how often an agent left before its repeat was over, and how often one joined."""
    arrays, step, left_early, joins = plain.read(path), 0, 0, 0
    for episode, seed in enumerate(arrays["episodes/seeds"]):
        observations, _ = game.reset(seed=int(seed))
        while game.agents:
            plain.assert_equal(plain.row(arrays, "observations", step), observations)
            actions = plain.row(arrays, "actions", step)
            assert actions.keys() == set(game.agents)
            observations, infos, results = {}, {}, {}
            for _ in range(times):
                left_early += len(game.agents) < len(actions)
                seen, rewards, *flags, told = game.step({a: actions[a] for a in game.agents})
                observations |= seen
                infos |= {agent: info for agent, info in told.items() if info}
                for agent, reward in rewards.items():
                    total = results.get(agent, {"rewards": 0})["rewards"] + reward
                    results[agent] = dict(zip(RESULTS, (total, *(each[agent] for each in flags))))
                has_joined = not actions.keys() >= set(game.agents)
                joins += has_joined
                if has_joined or not game.agents:
                    break
            plain.assert_equal(plain.row(arrays, "agents", step), results)
            stored = plain.row(arrays, "infos", step)
            plain.assert_equal({key: stored[key] for key in stored if key != "state"}, infos)
            total = sum(each["rewards"] for each in results.values())
            np.testing.assert_allclose(arrays["rewards"][step], total, atol=1e-9)
            step += 1
        plain.assert_equal(plain.row(arrays, "episodes/final_observations", episode), observations)
    assert step == len(arrays["rewards"])
    return left_early, joins


def assert_filters_like_a_plain_loop(path, raw_path, game, stacked, reward):
    """Plays the raw dataset's actions, and expects each agent's `stacked` latest observations.

    `stacked` takes those of the agent's present life, and `reward` maps one reward.
    """
    arrays, raw, step = plain.read(path), plain.read(raw_path), 0
    for episode, seed in enumerate(raw["episodes/seeds"]):
        lives = {agent: [seen] for agent, seen in game.reset(seed=int(seed))[0].items()}
        while game.agents:
            expected = {agent: stacked(life) for agent, life in lives.items()}
            plain.assert_equal(plain.row(arrays, "observations", step), expected)
            actions = plain.row(raw, "actions", step)
            assert plain.row(arrays, "actions", step).keys() == actions.keys()
            seen, rewards, *flags, _ = game.step({agent: actions[agent] for agent in game.agents})
            lives = {a: [*(lives[a] if a in actions else []), new] for a, new in seen.items()}
            results = {
                agent: dict(zip(RESULTS, (reward(given), *(each[agent] for each in flags))))
                for agent, given in rewards.items()
            }
            plain.assert_equal(plain.row(arrays, "agents", step), results)
            total = sum(map(reward, rewards.values()))
            np.testing.assert_allclose(arrays["rewards"][step], total, atol=1e-9)
            step += 1
        expected = {agent: stacked(life) for agent, life in lives.items()}
        plain.assert_equal(plain.row(arrays, "episodes/final_observations", episode), expected)
    assert step == len(arrays["rewards"])


def last_three(life):
    return np.array([life[0], life[0], *life][-3:])
