"""A policy's actions for a PyTorch simulator, chosen on the simulator's device."""

from collections import deque

from rlrec.base.tree import Tree, flatten
from rlrec.envs.tensors.lanes import TensorSimulator, to_host
from rlrec.policies.on_tensors import on_tensors
from rlrec.policies.policy import Policy
from rlrec.recording.schedule import NO_LIMIT
from rlrec.recording.seeds import Seeds
from rlrec.recording.vector.actor import Acted, Actor
from rlrec.recording.vector.setup import VectorSetup
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.values.types import Batch


class TensorActor(Actor):
    """Chooses the actions of all sub-environments (lanes) from the simulator's own tensors.

    If it `runs_ahead`, it also has the simulator take them, a block of steps at a time. A replay,
    which replaces some of the actions, must step the simulator itself.
    """

    def __init__(
        self, setup: VectorSetup, tracker: EpisodeTracker, policy: Policy, runs_ahead: bool
    ) -> None:
        super().__init__(setup, tracker)
        simulator = setup.simulator
        assert isinstance(simulator, TensorSimulator)
        self._policy, self._simulator, self._runs_ahead = policy, simulator, runs_ahead
        self._chosen: deque[tuple[Batch, dict[str, Tree]] | BaseException] = deque()

    def begin_unit(self, seed: int) -> None:
        own_seed = int(Seeds(self._setup.recipe.seed).for_unit(seed).integers(2**63))
        choose = on_tensors(self._policy, self._simulator.device, own_seed)
        assert choose is not None
        self._choose = choose

    def act(self) -> Acted:
        simulator = self._simulator
        if not self._runs_ahead:
            actions = to_host(self._choose(simulator.observations, simulator.steps)[0])
            return Acted(self._where_running(actions))
        if not self._chosen:
            # Only the host sees the time limit and a success, after which a lane idles.
            most = (self._setup.cap or NO_LIMIT) - simulator.steps
            most = most if self._setup.recipe.end_on_success is None else 1
            is_running, idle = self._tracker.is_running, self._idle_actions
            self._chosen.extend(simulator.run_ahead(self._choose, is_running, idle, most))
        if isinstance(chosen := self._chosen.popleft(), BaseException):
            raise chosen
        actions, outputs = chosen
        return Acted(
            actions,
            {p: rows for root in outputs for p, rows in flatten(outputs[root], root).items()},
        )
