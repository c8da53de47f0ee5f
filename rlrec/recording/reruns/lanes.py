"""Running stored episodes of a batched simulator again, each in its round and its lane."""

import itertools
import tempfile
from dataclasses import replace

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError, describe_error
from rlrec.base.private_paths import with_home
from rlrec.base.tree import flatten, map_leaves
from rlrec.datasets.view import View
from rlrec.envs.batched.simulator import DeviceLanes
from rlrec.filters.chain import FilterChain
from rlrec.options.declare import options_of
from rlrec.options.recipe import Behaviour
from rlrec.options.stored import recipe_from_json
from rlrec.policies.make import BUILT_IN, make_policy
from rlrec.policies.mixture import WeightedMixture, place_of
from rlrec.policies.policy import Policy
from rlrec.recording.reruns.actions import stored_actions
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.recording.schedule import Assignment
from rlrec.recording.starts import NO_OPTIONS, EpisodeOptions
from rlrec.recording.vector.actor import Acted, Actor
from rlrec.recording.vector.loop import VectorLoop
from rlrec.recording.vector.rollout import Lineup
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.columns import ACTIONS, NUMBERS, paths_under
from rlrec.values.types import Batch, VectorInfos
from rlrec.writing.encoder import Encoder
from rlrec.writing.segmenter import Segmenter


class StoredLanes(VectorLoop):
    """A loop that replays a vector environment's stored episodes, each in its original lane.

    A lane is a sub-environment, and the lanes without a stored episode idle. That is enough unless
    lanes affect each other, as when they share a generator. Then the episodes that the dataset
    lacks must run too, under the policy that recorded it.
    """

    _plan: RerunPlan
    runs_policy = False
    """Whether the recorded policy acts in the other lanes."""

    def __init__(self, plan: RerunPlan, encoder: Encoder, segmenter: Segmenter) -> None:
        super().__init__(plan, encoder, segmenter)
        self._policies: dict[int, Policy] = {}
        self.why_no_policy: dict[int, str] = {}
        """For each setup whose recorded policy could not be loaded, a clause that says why."""

    def can_use_policy(self, index: int) -> bool:
        """Loads the policy that recorded setup `index` if lanes may affect each other.

        It returns whether that policy is loaded.
        """
        setup = self._switch_to_setup(index)
        if not (setup.simulator.has_independent_lanes or index in self._policies):
            try:
                self._policies[index] = self._recorded_policy(index)
            except USERS_ERRORS as error:
                problem = describe_error(error).rstrip(".")
                self.why_no_policy[index] = f"it was not loaded: {problem}"
        return index in self._policies

    def _prepare(self, assignment: Assignment) -> tuple[VectorSetup, Actor, Lineup]:
        """Returns the environment's setup, an actor with the stored actions, and what to run."""
        plan, episodes = self._plan, np.array(assignment.numbers)
        index = plan.setup_of(assignment.number)
        setup = self._switch_to_setup(index)
        numbers = np.full(setup.rounds * setup.lanes, -1)
        places, limits = plan.seeds[episodes] % numbers.size, np.zeros_like(numbers)
        numbers[places], limits[places] = episodes, plan.view.lengths[episodes]
        others, first_number = Actor(setup, self._tracker), 0
        with plan.reading:
            view = plan.view.select(episodes)
            actions = _actions_of(view, plan.recorded_chain(index))
            if self.runs_policy:
                policy, number = self._policies[index], int(view.column(NUMBERS).values[0])
                if isinstance(policy, WeightedMixture) and isinstance(setup.env, DeviceLanes):
                    policy = policy.policies[place_of(number, policy.shares)[0]]  # one to a round
                others = self._actor(index, policy, is_recording=False)
                first_number = number - int(places[0])
        first_rows = np.zeros(numbers.size, int)
        first_rows[places] = view.offsets[:-1]
        actor = _StoredActor(setup, self._tracker, others, actions, first_rows, first_number)

        def own_options(number: int) -> EpisodeOptions:
            return plan.options_of(number, index) if number >= 0 else NO_OPTIONS

        seed = plan.seed_of(assignment.number) - int(places[0])
        runs = (numbers >= 0) | self.runs_policy
        options = own_options if plan.has_own_options(episodes) else None
        return setup, actor, Lineup(seed, numbers, limits, runs, own_options=options)

    def _recorded_policy(self, index: int) -> Policy:
        """Loads the policy that the dataset names for setup `index`, if it is trusted."""
        setup, trust = self._plan.setups[index], self._plan.trust
        recipe = recipe_from_json(with_home(self._plan.recorded[index]["recipe"]))
        policy_settings = {each.name: getattr(recipe, each.name) for each in options_of(Behaviour)}
        named = {*recipe.policy, *recipe.expert, recipe.expert_when} - {*BUILT_IN, None}
        if named and not trust.code:
            raise RlrecError(f"{min(named)} needs --trust-code")
        return make_policy(replace(setup.recipe, **policy_settings), setup.task)


class _StoredActor(Actor):
    """Chooses a vector environment's actions: stored ones in the lanes that replay an episode.

    A lane is a sub-environment. The actor `others` acts in the remaining lanes.
    """

    def __init__(
        self,
        setup: VectorSetup,
        tracker: EpisodeTracker,
        others: Actor,
        actions: Batch,
        first_rows: np.ndarray,
        first_number: int,
    ) -> None:
        """`first_rows` has the row in `actions` at which each episode of the block begins."""
        self._tracker, self._others, self._actions = tracker, others, actions
        self._first_rows, self._first_number = first_rows, first_number
        self._lane_rows = np.zeros(setup.lanes, int)

    def begin_unit(self, seed: int) -> None:
        self._others.begin_unit(seed)

    def see_step(self, infos: VectorInfos) -> None:
        self._others.see_step(infos)

    def see_starts(
        self, lanes: np.ndarray, numbers: np.ndarray, seeds: np.ndarray, infos: VectorInfos
    ) -> None:
        """Finds, by its seed, where the stored actions of each newly begun episode start."""
        places = seeds % len(self._first_rows)
        self._lane_rows[lanes] = self._first_rows[places]
        self._others.see_starts(lanes, self._first_number + places, seeds, infos)

    def idle_batch(self) -> Batch:
        return self._others.idle_batch()

    def act(self) -> Acted:
        lanes = (self._tracker.numbers >= 0).nonzero()[0]
        rows, actions = (self._lane_rows + self._tracker.lengths)[lanes], self._others.act().actions
        map_leaves(
            lambda batch, stored: batch.__setitem__(lanes, stored[rows]), actions, self._actions
        )
        return Acted(actions)


def _actions_of(view: View, chain: FilterChain) -> Batch:
    """Returns all of a view's actions with the filters undone, in memory-mapped temporary files."""

    def room_for(rows: np.ndarray) -> np.ndarray:
        shape = view.steps, *rows.shape[1:]
        if rows.dtype.hasobject or not rows.size:
            return np.empty(shape, rows.dtype)
        with tempfile.TemporaryFile() as file:
            return np.asarray(np.memmap(file, rows.dtype, "w+", shape=shape))

    whole, paths = None, paths_under(view.schema, ACTIONS)
    bounds = view.offsets.tolist() if "actions" in chain.changes else [0, view.steps]
    for start, stop in itertools.pairwise(bounds):
        filters = chain.start()  # each episode has its own
        for first, block in view.step_blocks(paths, start, stop):
            actions = filters.restore_actions(stored_actions(chain.action_space, block))
            whole = map_leaves(room_for, actions) if whole is None else whole
            for into, rows in zip(flatten(whole, "").values(), flatten(actions, "").values()):
                into[first : first + len(rows)] = rows
    return whole
