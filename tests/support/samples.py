"""Each kind of sample, cut from an episode by a plain loop."""

import itertools

import numpy as np

from rlrec.base.tree import map_leaves


def first(batches, count):
    return list(itertools.islice(batches, count))


def samples_in(batches):
    for batch in batches:
        for row in range(len(batch["sources"])):
            yield map_leaves(lambda values, row=row: values[row], batch)


def place_of(sample):
    return int(sample["episode_indices"]), int(np.ravel(sample["timesteps"])[0])


def joined(values):
    return map_leaves(lambda *each: np.stack(each), *values)


def zeros(value):
    return map_leaves(np.zeros_like, value)


class Plain:
    """An episode as lists. It has one more observation, and one more info `t`, than steps."""

    def __init__(self, episode, stack=None):
        self.steps = [episode[t] for t in range(len(episode))]
        self.observations = [step.observation for step in self.steps] + [episode.final_observation]
        if stack:
            padded = self.observations[:1] * (stack - 1) + self.observations
            self.observations = [joined(padded[t : t + stack]) for t in range(len(episode) + 1)]
        self.counts = [episode.reset_info["t"], *episode.infos["t"]]
        self.common = {"episode_indices": episode.index, "sources": episode.source}

    def transition(self, t, n_step, discount):
        taken, end = self.steps[t : t + n_step], min(t + n_step, len(self.steps))
        reward = 0.0
        for ahead, step in enumerate(taken):
            reward += discount**ahead * step.reward
        goes_on = end < len(self.steps)
        return self.common | {
            "timesteps": t,
            "observations": self.observations[t],
            "actions": taken[0].action,
            "rewards": reward,
            "next_observations": self.observations[end],
            "terminateds": taken[-1].terminated,
            "truncateds": taken[-1].truncated,
            "infos": {"t": self.counts[t]},
            "next_infos": {"t": self.counts[end]},
            "has_next_action": goes_on,
            "next_actions": self.steps[end].action if goes_on else 0,
            **({"discounts": discount ** len(taken)} if n_step > 1 else {}),
        }

    def window(self, t, length, discount, final_observation):
        rows = []
        for now in range(t, min(t + length, len(self.steps))):
            step, to_go = self.steps[now], 0.0
            for later in reversed(self.steps[now:]):
                to_go = later.reward + discount * to_go
            rows.append({
                "actions": step.action, "rewards": step.reward, "terminateds": step.terminated,
                "truncateds": step.truncated, "returns_to_go": to_go, "timesteps": now,
                "mask": True, "infos": {"t": self.counts[now]},
                "next_infos": {"t": self.counts[now + 1]},
            })  # fmt: skip
        window = joined(rows + [zeros(rows[0])] * (length - len(rows)))
        seen = self.observations[t : t + len(rows) + final_observation]
        missing = length - len(rows)
        window["observations"] = joined(seen + [zeros(seen[0])] * missing)
        if final_observation:
            window["observation_mask"] = [True] * len(seen) + [False] * missing
        return self.common | window

    def chunk(self, t, horizon, history):
        past, coming = range(t - history + 1, t + 1), range(t, t + horizon)
        return self.common | {
            "timesteps": t,
            "observations": joined([self.observations[max(each, 0)] for each in past]),
            "observation_mask": [each >= 0 for each in past],
            "actions": [self.steps[min(each, len(self.steps) - 1)].action for each in coming],
            "action_mask": [each < len(self.steps) for each in coming],
            "infos": {"t": [self.counts[max(each, 0)] for each in past]},
            "task": "",
        }
