"""A recipe with --vector, built."""

import copy
import functools
from typing import TYPE_CHECKING, TypeGuard

from rlrec.base.devices import device_entry
from rlrec.base.errors import Notify, UsageError
from rlrec.base.generators import globals_restored, seed_globals
from rlrec.base.loading import name_of
from rlrec.base.types import JsonObject
from rlrec.datasets.manifest import Source
from rlrec.envs.batched.batches import autoreset_mode, lanes_and_spaces
from rlrec.envs.batched.choosing import Chosen, choose_adapter
from rlrec.envs.batched.making import (
    factory_takes_seed,
    make_vector_env,
    own_setting,
    vector_time_limit,
)
from rlrec.envs.batched.simulator import DeviceLanes, Simulator
from rlrec.envs.traits import running_statistics
from rlrec.options.recipe import Recipe, batched_prefix
from rlrec.policies.mixture import WeightedMixture
from rlrec.policies.policy import Policy, Task
from rlrec.policies.shared import SharedModels
from rlrec.policies.uniform import RandomPolicy
from rlrec.recording.guarded_env import close_quietly
from rlrec.recording.seeds import Seeds
from rlrec.recording.setup import SAFETY_CAP, RunSetup, versions_of
from rlrec.recording.units import rounds_in_unit
from rlrec.values.types import Space, VectorEnvLike

if TYPE_CHECKING:
    from rlrec.policies.traced import TracedPolicy

_TAKE_A_SEED = "Let its reset use the argument seed, or let its factory take seed and pass it on."
_ROUNDS_IF_ALONE = 2


def draws_batches(policy: Policy) -> TypeGuard[RandomPolicy]:
    """Returns whether a policy is random, and draws whole batches of actions from one generator."""
    return isinstance(policy, RandomPolicy) and policy.draws_arrays


class VectorSetup(RunSetup):
    """A built vector environment with its policy and filters. A lane is a sub-environment.

    `env` is only inspected. The adapter `simulator`, which is chosen on first use, steps it.
    """

    seeded_builder = None
    _weight: float | None = None
    """The policy's share of the episodes, if it was taken out of a mixture."""

    def __init__(
        self, recipe: Recipe, lanes: int, notify: Notify, models: SharedModels | None = None
    ) -> None:
        self.lanes = lanes
        # Simulators seed their lanes with this plus 0, 1, 2 and so on, and want 31 bits.
        self._run_seed = Seeds(recipe.seed).for_reset(0) // 2
        super().__init__(recipe, notify, models)

    def _recipe_json(self) -> JsonObject:
        return super()._recipe_json() | {"vector": self.lanes}

    def _make_env(self, seed: int | None = None) -> VectorEnvLike:
        with globals_restored():
            seed_globals(self.recipe.seed)
            seed = self._run_seed if seed is None else seed
            return make_vector_env(self.recipe, self.lanes, seed, self.recipe.device)

    def _spaces_and_task(self, env: VectorEnvLike) -> tuple[Space, Space, Task]:
        self.lanes, *spaces = lanes_and_spaces(env)
        if (own_setting(env, "batch_size") or self.lanes) != self.lanes:
            raise UsageError("--vector steps all environments together. Leave batch_size unset.")
        self.mode = autoreset_mode(env, self.recipe.autoreset_mode)
        spec = getattr(env, "spec", None)
        limit, device = getattr(spec, "max_episode_steps", None), None
        if isinstance(env, DeviceLanes):
            limit, device = env.time_limit, env.device
        own_name = name_of(self.recipe.env).removeprefix(batched_prefix(self.recipe.env))
        name, cap = getattr(spec, "id", own_name), vector_time_limit(self.recipe, limit)
        return spaces[0], spaces[1], Task(name, spaces[0], spaces[1], cap, device=device)

    def sources(self) -> list[Source]:
        """Returns the manifest's entries, with a JAX or PyTorch simulator's device and versions."""
        sources = super().sources()
        if self.starts_together:
            sources = [source | {"starts_together": True} for source in sources]
        if isinstance(env := self.env, DeviceLanes):
            for source in sources:
                entry = device_entry(env.device)
                source["recipe"] = source["recipe"] | {"device": entry.pop("device")}
                source["versions"] |= versions_of(env, env.packages) | entry
                if self._weight is not None:
                    source["policy"]["weight"] = self._weight
                if not self._chosen.repeats:
                    source["repeatable"] = False
        return sources

    @functools.cached_property
    def _chosen(self) -> Chosen:
        """The adapter that steps the environment, with what the choice found out about seeding.

        It warns if episodes do not repeat, and raises if --reset-options-from cannot work.
        """
        env, self._unguarded = self._unguarded or self._make_env(), None
        seed = self._run_seed if factory_takes_seed(self.recipe.env) else None
        options = self.recipe.reset_options
        chosen = choose_adapter(env, self._make_env, self.mode, options, seed)
        if not chosen.repeats:
            cause = f"the same seed and actions gave other episodes. {_TAKE_A_SEED}"
            if wrapper := running_statistics(self.env):
                cause = f"the wrapper {wrapper} carries statistics across episodes."
            elif isinstance(self.env, DeviceLanes):
                cause = "the same seed and actions can give this simulator other results."
            self.notify("not repeatable", f"This run cannot be repeated or replayed: {cause}")
        if self.recipe.reset_options_from and self.is_functional:
            raise UsageError("A JAX simulator takes no reset options. Drop --reset-options-from.")
        if self.recipe.reset_options_from and not chosen.simulator.restart_steps:
            chosen.simulator.close()
            raise UsageError(
                f"{self.task.name} resets all its environments with one set of options, so "
                "--reset-options-from cannot give each episode its own. Make each set a source "
                "with its own reset options, or drop --vector."
            )
        return chosen

    @property
    def simulator(self) -> Simulator:
        return self._chosen.simulator

    @property
    def is_functional(self) -> bool:
        return isinstance(self.env, DeviceLanes) and self.env.is_functional

    @functools.cached_property
    def traced_policy(self) -> "TracedPolicy | None":
        if not self.is_functional or self.recipe.task_from:
            return None
        from rlrec.policies.traced import traced

        return traced(self.policy, self.action_space)

    def acts_on_device(self, policy: Policy) -> bool:
        """Returns whether the simulator is PyTorch's, and `policy` can act on its tensors."""
        if not isinstance(self.env, DeviceLanes) or self.is_functional:
            return False
        from rlrec.policies.on_tensors import on_tensors

        return on_tensors(policy, self.env.device, 0) is not None

    def for_each_policy(self) -> list[RunSetup]:
        """Returns a setup for each policy of a mixture, if the simulator is JAX's or PyTorch's.

        A policy on a device acts for all lanes at once. The setups share this one's simulator.
        """
        if not (
            isinstance(self.env, DeviceLanes)
            and isinstance(mixture := self.policy, WeightedMixture)
        ):
            return []
        self._chosen  # noqa: B018 (it is chosen once, before the copies)
        setups = [copy.copy(self) for _ in mixture.shares]
        for setup, policy, entry in zip(setups, mixture.policies, mixture.describe()):
            setup.policy, setup._weight = policy, entry["weight"]
        return [*setups]

    def batch_size(self, asked: int | None) -> int:
        return self.lanes

    @property
    def rounds(self) -> int:
        """How many episodes each lane runs in one unit, a block that is recorded together."""
        # A traced policy's lanes run on from one unit into the next.
        if self.traced_policy or self.starts_together:
            return 1
        rounds = rounds_in_unit(self.simulator.restart_steps, self.task.max_episode_steps)
        # A lane that waits then costs the policy nothing, and small units suit workers better.
        return min(rounds, _ROUNDS_IF_ALONE) if self.has_lone_episodes else rounds

    @property
    def has_lone_episodes(self) -> bool:
        """Whether an episode comes out the same whichever others run beside it or before it."""
        acts_on_batches = self.policy.runs_user_code or draws_batches(self.policy)
        return self.simulator.has_independent_lanes and not acts_on_batches

    @property
    def cap(self) -> int | None:
        """The step limit at which the loop truncates an episode, or None for no limit."""
        lifted = self.recipe.max_episode_steps == 0
        return None if lifted else self.task.max_episode_steps or SAFETY_CAP

    @property
    def why_not_splittable(self) -> str | None:
        if not self._chosen.has_one_stream:
            return None
        return (
            f"{self.task.name} takes no seed, and would start the same episodes each time that it "
            f"is built. {_TAKE_A_SEED}"
        )

    def close(self) -> None:
        """Closes the environment, and its adapter if one has been chosen."""
        super().close()
        if "_chosen" in vars(self):  # reading the cached property would build a new simulator
            close_quietly(self.simulator)
