"""The kinds of sample: transitions, windows of steps, and chunks of actions."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlrec.base.checks import real_number, whole_number
from rlrec.datasets.contents import Contents
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.sampling.columns import Cut, Rows, SampledColumn, presence_of
from rlrec.datasets.sampling.draws import Drawn
from rlrec.datasets.sampling.goals import Goals
from rlrec.datasets.sampling.returns_to_go import RETURNS_TO_GO, with_returns_to_go
from rlrec.datasets.sampling.steps import ACTED, END_FLAGS, Steps, rows_of_all
from rlrec.values.columns import FINAL_OBSERVATIONS, REWARDS, paths_under

MAX_N_STEP, MAX_SPAN = 100_000, 1 << 24


class Cutter(ABC):
    """A kind of sample, and which rows of which columns make one."""

    @property
    def has_goals(self) -> bool:
        """Whether a sample has a goal, which is drawn and can be of any episode."""
        return False

    def sample_counts(self, contents: Contents) -> np.ndarray:
        """Returns for each episode how many of its first steps can begin a sample."""
        return contents.view.lengths

    @abstractmethod
    def prepare(self, steps: Steps, contents: Contents) -> Callable[[Drawn], Cut]:
        """Returns the function that names the rows of drawn samples. It reads none of them."""


def _lacks_final_observation(contents: Contents) -> np.ndarray:
    """Flags the episodes whose last step has no next observation, as in some imports."""
    view, path = contents.view, paths_under(contents.view.schema, FINAL_OBSERVATIONS)[0]
    if contents.agents or (flags := presence_of(view, path)) is None:
        return np.zeros(len(view), bool)
    return ~np.concatenate(list(flags.blocks()))


def _steps_with_an_outcome(contents: Contents) -> np.ndarray:
    """Returns each episode's length, less a truncated last step that has no next observation."""
    view = contents.view
    if not (lacks := _lacks_final_observation(contents)).any():
        return view.lengths
    return np.asarray(view.lengths - (lacks & ~Outcomes.of(view).terminated))


def _any_in_time(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.any(axis=1))


def _discounted_sum(discount: float, rewards: np.ndarray) -> np.ndarray:
    """Sums each sample's rewards over their axis of time, in the order of a plain loop."""
    total = rewards[:, 0].copy()
    for ahead in range(1, rewards.shape[1]):
        total += discount**ahead * rewards[:, ahead]
    return total


@dataclass(frozen=True)
class Transitions(Cutter):
    """Cuts transitions of up to `n_step` steps."""

    n_step: int
    discount: float
    next_actions: bool
    goals: Goals | None

    def __post_init__(self) -> None:
        whole_number(self.n_step, "n_step", 1, MAX_N_STEP)
        real_number(self.discount, "discount", 0, 1)

    @property
    def has_goals(self) -> bool:
        return self.goals is not None

    def sample_counts(self, contents: Contents) -> np.ndarray:
        return _steps_with_an_outcome(contents)

    def prepare(self, steps: Steps, contents: Contents) -> Callable[[Drawn], Cut]:
        lengths, usable = contents.view.lengths, self.sample_counts(contents)
        ahead = np.arange(min(self.n_step, lengths.max()))
        last_steps = lengths - _lacks_final_observation(contents) if self.goals else lengths
        summed = functools.partial(_discounted_sum, self.discount)

        def cut(drawn: Drawn) -> Cut:
            episodes, first = drawn.episodes, drawn.steps
            rows = last_rows = spanned = steps.rows(episodes, first)
            following, is_real, reduce_rewards, reduce_flags = first + 1, None, None, None
            if self.n_step > 1:
                spans = np.minimum(usable.take(episodes) - first, self.n_step)
                following, last_rows = first + spans, rows + spans - 1
                spanned = np.minimum(rows[:, None] + ahead, last_rows[:, None])
                is_real = ahead < spans[:, None]
                reduce_rewards, reduce_flags = summed, _any_in_time
            batch = {
                "observations": steps.observations(episodes, first),
                "actions": rows_of_all(steps.actions, rows),
                **rows_of_all(steps.rewards, spanned, is_real, reduce_rewards),
                "next_observations": steps.observations(episodes, following),
                **rows_of_all(steps.flags, last_rows),
                **steps.task(episodes, first),
                **rows_of_all(steps.outputs, rows),
                **steps.infos(episodes, first),
                **steps.infos(episodes, following, name="next_infos"),
            }
            for agent, own in steps.agents.items():
                batch.setdefault("agents", {})[agent] = {
                    REWARDS: Rows(own[REWARDS], spanned, is_real, reduce_rewards),
                    **{flag: Rows(own[flag], spanned, None, reduce_flags) for flag in END_FLAGS},
                    ACTED: Rows(own[ACTED], rows),
                }
            if self.n_step > 1:
                batch["discounts"] = float(self.discount) ** spans
            if self.next_actions:
                has = batch["has_next_action"] = following < lengths.take(episodes)
                batch["next_actions"] = rows_of_all(steps.actions, last_rows + has, has)
            if self.goals:
                goal_episodes, goal_steps = self.goals.draw(drawn, last_steps)
                distances = np.where(goal_episodes == episodes, goal_steps - first, -1)
                batch["goals"] = steps.observations(goal_episodes, goal_steps)
                batch |= {"goal_reached": distances == 0, "steps_to_goal": distances.clip(-1)}
            return batch

        return cut


@dataclass(frozen=True)
class Windows(Cutter):
    """Cuts windows of `length` consecutive steps of one episode."""

    length: int
    discount: float
    pad: bool
    final_observation: bool

    def __post_init__(self) -> None:
        whole_number(self.length, "length", 1, MAX_SPAN)
        real_number(self.discount, "discount", 0, 1)

    def sample_counts(self, contents: Contents) -> np.ndarray:
        if self.pad:
            return contents.view.lengths
        usable = (
            _steps_with_an_outcome(contents) if self.final_observation else contents.view.lengths
        )
        return np.asarray(np.maximum(usable - self.length + 1, 0))

    def prepare(self, steps: Steps, contents: Contents) -> Callable[[Drawn], Cut]:
        lengths, last_steps = contents.view.lengths, contents.view.lengths - 1
        if self.final_observation:
            last_steps = lengths - _lacks_final_observation(contents)
        to_go = SampledColumn(with_returns_to_go(steps.view, self.discount), RETURNS_TO_GO)
        by_step = {"actions": steps.actions, **steps.rewards, **steps.flags, RETURNS_TO_GO: to_go}
        by_step |= steps.outputs | ({"agents": steps.agents} if steps.agents else {})

        def cut(drawn: Drawn) -> Cut:
            episodes = drawn.episodes
            times = drawn.steps[:, None] + np.arange(self.length + self.final_observation)
            seen = np.minimum(times, last_steps.take(episodes)[:, None])
            taken = np.minimum(times[:, : self.length], lengths.take(episodes)[:, None] - 1)
            is_seen, mask = seen == times, taken == times[:, : self.length]
            is_real = mask if self.pad else None
            return {
                "observations": steps.observations(
                    episodes, seen, None if is_seen.all() else is_seen
                ),
                **rows_of_all(by_step, steps.rows(episodes, taken), is_real),
                **steps.infos(episodes, taken, is_real),
                **steps.infos(episodes, taken + 1, is_real, "next_infos"),
                "timesteps": taken * mask,
                "mask": mask,
                **({"observation_mask": is_seen} if self.final_observation else {}),
                **steps.task(episodes, drawn.steps),
            }

        return cut


@dataclass(frozen=True)
class Chunks(Cutter):
    """Cuts `history` observations up to a step, and `horizon` actions from that step on."""

    horizon: int
    history: int

    def __post_init__(self) -> None:
        whole_number(self.horizon, "horizon", 1, MAX_SPAN)
        whole_number(self.history, "history", 1, MAX_SPAN)

    def prepare(self, steps: Steps, contents: Contents) -> Callable[[Drawn], Cut]:
        by_action = {"actions": steps.actions, **steps.outputs}
        if steps.agents:
            by_action["agents"] = {name: {ACTED: own[ACTED]} for name, own in steps.agents.items()}

        def cut(drawn: Drawn) -> Cut:
            episodes = drawn.episodes
            past = drawn.steps[:, None] + np.arange(1 - self.history, 1)
            coming = steps.rows(episodes, drawn.steps)[:, None] + np.arange(self.horizon)
            seen, last_rows = (
                np.maximum(past, 0),
                steps.view.offsets.take(episodes + 1)[:, None] - 1,
            )
            return {
                "observations": steps.observations(episodes, seen),
                **rows_of_all(by_action, np.minimum(coming, last_rows)),
                "observation_mask": past >= 0,
                "action_mask": coming <= last_rows,
                **steps.infos(episodes, seen),
                **(
                    steps.task(episodes, drawn.steps)
                    or {"task": np.full(len(episodes), "", object)}
                ),
            }

        return cut
