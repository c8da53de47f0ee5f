"""`--vector`: the loop that drives a batched simulator."""

import inspect
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.generators import seed_globals
from rlrec.base.loading import name_of
from rlrec.datasets.contents import read_index
from rlrec.datasets.journal.parts import Journal
from rlrec.datasets.journal.segment import Segment, SegmentBuilder
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.view import View
from rlrec.envs.vector import (
    DISABLED,
    autoreset_mode,
    default_num_envs,
    lanes_and_spaces,
    make_vector_env,
    split_infos,
)
from rlrec.options.recipe import Recipe
from rlrec.policies.policy import Task, Turn
from rlrec.policies.uniform import RandomPolicy
from rlrec.recording.schedule import Schedule
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import SAFETY_CAP, RunSetup
from rlrec.recording.vector.buffer import Start, VectorBuffer
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values import columns
from rlrec.values.columns import Column, final_path, paths_under, text_array
from rlrec.values.infos import Notify
from rlrec.values.returns import episode_sums
from rlrec.values.snapshot import snapshot
from rlrec.writing.output import Output


class VectorSetup(RunSetup):
    def __init__(self, recipe: Recipe, num_envs: int | None, notify: Notify) -> None:
        self._num_envs = num_envs or default_num_envs(recipe.env)
        super().__init__(recipe, notify)

    def _recipe_json(self) -> dict[str, Any]:
        return super()._recipe_json() | {"vector": self._num_envs}

    def _make_env(self) -> Any:
        # Simulators seed their lanes with this plus 0, 1, 2 and so on, and want 31 bits.
        self.simulator_seed = Seeds(self.recipe.seed).for_reset(0) // 2
        seed_globals(self.recipe.seed)
        return make_vector_env(self.recipe, self._num_envs, self.simulator_seed)

    def _look_at(self, env: Any) -> tuple[Any, Any, Task]:
        self.lanes, observation_space, action_space = lanes_and_spaces(env)
        if getattr(env, "batch_size", self.lanes) != self.lanes:
            raise UsageError("--vector steps all environments together. Leave batch_size unset.")
        self.mode = autoreset_mode(env, self.recipe.autoreset_mode)
        settings, spec = self.recipe, getattr(env, "spec", None)
        cap = settings.max_episode_steps
        cap = getattr(spec, "max_episode_steps", None) if cap is None else cap
        name = getattr(spec, "id", name_of(settings.env))
        return (
            observation_space,
            action_space,
            Task(name, observation_space, action_space, cap or None),
        )

    @property
    def cap(self) -> int | None:
        lifted = self.recipe.max_episode_steps == 0
        return None if lifted else self.task.max_episode_steps or SAFETY_CAP


class _Actor:
    """Gives the policy each lane as a turn, or lets a random one draw for all at once."""

    def __init__(self, setup: VectorSetup, lanes: EpisodeTracker) -> None:
        self._setup, self._lanes, self._policy = setup, lanes, setup.policy
        self._seeds = Seeds(setup.recipe.seed)
        self._rng = np.random.default_rng(setup.recipe.seed)
        self._turns: dict[int, Turn] = {}
        self._batch_space = batch_space(setup.observation_space, lanes.count)
        # EpisodeTracker between episodes are stepped too, with whatever they last did.
        setup.action_space.seed(setup.simulator_seed)
        self._actions = [setup.action_space.sample()] * lanes.count
        policy = self._policy
        self._random = policy if isinstance(policy, RandomPolicy) and policy.draws_arrays else None
        self._outputs = text_array([self._random.outputs if self._random else {}] * lanes.count)

    def act(self, observations: Any, infos: Any) -> tuple[Any, np.ndarray]:
        lanes = self._lanes
        if self._random and "action_mask" not in infos:
            return self._random.draw(self._rng, lanes.count), self._outputs
        live = np.flatnonzero(lanes.numbers >= 0).tolist()
        rows = list(iterate(self._batch_space, observations))
        own = split_infos(infos, live, lanes.count)
        turns = [self._turn(lane, rows[lane], info) for lane, info in zip(live, own)]
        outputs = self._outputs.copy()
        for lane, (action, output) in zip(live, self._policy.act(turns) if turns else ()):
            self._actions[lane], outputs[lane] = snapshot(action), output
        space = self._setup.action_space
        empty: Any = create_empty_array(space, lanes.count)
        return concatenate(space, self._actions, empty), outputs

    def _turn(self, lane: int, observation: Any, info: Any) -> Turn:
        if (turn := self._turns.get(lane)) is None:
            turn = self._turns[lane] = Turn()
            turn.number, turn.rng = -1, np.random.default_rng(0)
        turn.observation, turn.info, turn.step = observation, info, int(self._lanes.lengths[lane])
        if turn.number != (number := int(self._lanes.numbers[lane])):
            turn.number, turn.source = number, 0
            self._seeds.rewind(turn.rng, number)
            self._policy.start(turn)
            if turn.source and number in self._lanes.wanted:
                starts = self._lanes.tape.starts
                starts[number] = starts.get(number, Start())._replace(source=turn.source)
        return turn


def record_vector(
    plan: Schedule,
    setup: VectorSetup,
    journal: Journal,
    output: Output,
    manifest: Manifest,
    strict: bool,
) -> None:
    """A resume runs the simulator from its start again, and keeps only what is missing."""
    passed: set[int] = set()

    def on_passed(numbers: list[int], lengths: list[int], unfinished: list[bool]) -> None:
        for result in zip(numbers, lengths, unfinished):
            if result[0] >= plan.settled:
                plan.finished(*result)
        passed.update(numbers)
        passed.difference_update([number for number in passed if number < plan.settled])

    spaces = setup.observation_space, setup.action_space
    tape = VectorBuffer(
        spaces, setup.segmenter(output.scratch, journal.append), strict, setup.notify, on_passed
    )
    lanes = EpisodeTracker(setup.lanes, spaces, setup.mode, tape, setup.recipe.infos)
    lanes.wanted = range(plan.settled, plan.stop)
    try:
        _drive(setup, lanes, plan, passed)
    except BaseException as error:
        tape.clerk.close(error)
        if isinstance(error, RlrecError | OSError) or not isinstance(error, Exception):
            raise
        raise RlrecError(f"The simulator or the policy raised {describe_error(error)}.") from error
    tape.clerk.close(None)
    if not plan.done:  # the budget of steps ends inside this episode
        journal.commit()
        view = read_index(output.place, output.work, manifest).view(plan.settled + 1)
        journal.append(_cut_short(view, plan.settled, plan.steps_left, output.scratch))
        view.release()
        plan.finished(plan.settled, plan.steps_left, True)


def _drive(setup: VectorSetup, lanes: EpisodeTracker, plan: Schedule, passed: set[int]) -> None:
    env, actor, cap = setup.env, _Actor(setup, lanes), setup.cap
    everyone, options = np.arange(lanes.count), dict(setup.recipe.reset_options)

    def reset(which: np.ndarray, **arguments: Any) -> tuple[Any, Any]:
        mask = {} if len(which) == lanes.count else {"reset_mask": np.isin(everyone, which)}
        if options or mask:
            arguments["options"] = snapshot(options) | mask
        result = env.reset(**arguments)
        lanes.reset(which, *result)
        return result

    takes_seed = "seed" in inspect.signature(env.reset).parameters
    observations, infos = reset(everyone, **({"seed": setup.simulator_seed} if takes_seed else {}))
    unsettled_steps = 0
    while lanes.started < plan.stop or ((lanes.numbers >= 0) & (lanes.numbers < plan.stop)).any():
        actions, outputs = actor.act(observations, infos)
        kept = lanes.copy_actions(actions)
        observations, *_, infos = result = env.step(actions)
        ended, _ = lanes.step(kept, result, outputs)
        if cap and lanes.lengths.max() >= cap:
            capped = np.flatnonzero((lanes.lengths >= cap) & (lanes.numbers >= 0))
            if len(capped) and cap == SAFETY_CAP:
                setup.notify_of_safety_cap(int(lanes.numbers[capped[0]]))
            lanes.cut(capped, unfinished=False)
            if lanes.mode == DISABLED:
                ended = np.union1d(ended, capped)
            elif len(capped) and (lanes.numbers < 0).all():  # they might never reset by themselves
                observations, infos = reset(everyone)
        if lanes.mode == DISABLED and len(ended):
            observations, fresh = reset(ended)
            infos = split_infos(infos, everyone.tolist(), lanes.count)
            for lane, info in zip(ended, split_infos(fresh, ended.tolist(), lanes.count)):
                infos[lane] = info
            infos = infos if any(infos) else {}
        unsettled_steps += lanes.count
        if unsettled_steps >= plan.steps_left:
            unsettled_steps = 0
            lanes.tape.clerk.flush()
            oldest = np.flatnonzero(lanes.numbers == plan.settled)
            if (
                plan.done
                or plan.settled in passed
                or lanes.lengths[oldest].sum() >= plan.steps_left
            ):
                lanes.cut(oldest, unfinished=True)
                return


def _cut_short(view: View, number: int, steps: int, scratch: str) -> Segment:
    """The first `steps` steps of the view's last episode, as an unfinished episode."""
    start, builder, total = int(view.offsets[-2]), SegmentBuilder(scratch), 0.0
    for first, block in view.step_blocks(None, start, start + steps):
        rewards = np.insert(block[columns.REWARDS].values, 0, total, axis=0)
        total = episode_sums(rewards, np.array([len(rewards)]))[0]
        block[columns.TRUNCATEDS].values[-1] = first + len(rewards) - 1 == start + steps
        builder.add_steps(block)
    observed = paths_under(view.schema, columns.OBSERVATIONS)
    following = view.read_steps(start + steps, start + steps + 1, observed)
    row = view.read_episodes(len(view) - 1, len(view)) | {
        columns.LENGTHS: Column(np.array([steps])),
        columns.RETURNS: Column(np.array([total])),
        columns.UNFINISHED: Column(np.array([True])),
        **{final_path(path): column for path, column in following.items()},
    }
    return builder.finish([number], row)
