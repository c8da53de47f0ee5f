"""A recipe, built: environments, a policy and filters that are ready to run."""

import functools
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import gymnasium

from rlrec.base.code_files import code_hashes
from rlrec.base.devices import CPU, CUDA
from rlrec.base.errors import Notify, RlrecError
from rlrec.base.generators import seed_globals
from rlrec.base.loading import file_of, hash_file, name_of
from rlrec.base.side_effects import open_file_count
from rlrec.base.types import JsonObject, Spec
from rlrec.base.version import __version__
from rlrec.datasets.manifest import PolicyEntry, Source
from rlrec.envs import old_gym, traits
from rlrec.envs.headless import opengl_backend, prefer_gpu
from rlrec.envs.lookup import find_env
from rlrec.envs.seeding import constructor_takes_seed, is_seeded_when_built, make_seeded
from rlrec.envs.simulator import is_dm_control, owner_of
from rlrec.filters.chain import FilterChain
from rlrec.options.recipe import RANDOM_STEP, Recipe, split_agent
from rlrec.options.stored import recipe_to_json
from rlrec.policies.frames import WithFrames, frames_in
from rlrec.policies.make import make_policy
from rlrec.policies.policy import Policy, Task, task_of_env
from rlrec.policies.shared import SharedModels
from rlrec.recording.branches import Branches
from rlrec.recording.guarded_env import GuardedEnv, close_quietly
from rlrec.recording.units import rounds_in_unit
from rlrec.values.types import Env, Space
from rlrec.writing.filtering import check_filters_for_labels

if TYPE_CHECKING:
    from rlrec.policies.traced import TracedPolicy

SAFETY_CAP = 100_000
_STEPS_IN_UNIT = 2048


class RunSetup:
    """The environment, policy and filters that a recipe (a run's settings) describes, built.

    It makes further instances of the environment on request, and `close` closes them all.
    """

    has_cap = True
    """Whether the step loop cuts an episode that outlasts its time limit or the safety cap."""

    def __init__(
        self,
        recipe: Recipe,
        notify: Notify,
        models: SharedModels | None = None,
        branches: Branches | None = None,
    ) -> None:
        """`models` are those of the run's earlier sources, which this one's policy can share."""
        self.recipe, self.notify, self.branches = recipe, notify, branches
        self._build_seed = branches.entry["seed"] if branches else recipe.seed
        self._guarded: list[GuardedEnv] = []
        self._unguarded: Any = None
        try:
            files_before = open_file_count()
            self.env = self._unguarded = self._make_env()
            self.env_holds_files = open_file_count() > files_before
            """Whether building `env` opened a file or socket, such as a log or a robot's link."""
            self.observation_space, self.action_space, self.task = self._spaces_and_task(self.env)
            self.frame_rate = traits.frame_rate(self.env)
            self.chain = FilterChain(recipe.filters, self.observation_space, self.action_space)
            seed_globals(recipe.seed)
            self.policy = self._make_policy(SharedModels(models))
            self.starts_together = self.policy.starts_together
        except BaseException:
            self.close()
            raise

    def _make_policy(self, models: SharedModels) -> Policy:
        recipe, chain = self.recipe, self.chain
        has_instructions = bool(recipe.task or recipe.task_from)
        has_instructions |= bool(self.branches and self.branches.has_tasks)
        self.task = replace(self.task, models=models, has_instructions=has_instructions)
        if recipe.renders:
            frames = frames_in(chain, chain.observation_space, self.observation_space)
            self.task = replace(self.task, pixel_space=frames)
        if recipe.expert:
            check_filters_for_labels(chain)
        policy = make_policy(recipe, self.task)
        return WithFrames(policy, chain) if policy.sees_frames else policy

    def _make_env(self, seed: int | None = None) -> Env:
        """Builds an instance of the environment. `seed`, if given, goes to its constructor."""
        if self.recipe.cameras:  # before an import chooses another way to draw
            prefer_gpu()
        return make_seeded(self.recipe, self._build_seed, seed)

    def _spaces_and_task(self, env: Any) -> tuple[Space, Space, Task]:
        """Returns an environment's spaces and `Task`, and warns of wrappers that carry state."""
        for message in traits.carried_state(env):
            self.notify(message, message)
        return *spaces_of(env), task_of_env(env, name_of(self.recipe.env))

    @property
    def cap(self) -> int | None:
        """The step limit at which the loop truncates an episode, or None for no limit.

        It is --max-episode-steps, or else the environment's time limit, or else `SAFETY_CAP`.
        """
        asked = self.recipe.max_episode_steps
        if asked == 0 or not self.has_cap:
            return None
        spec = self.env.unwrapped.spec
        return (
            asked or self.task.max_episode_steps or (spec and spec.max_episode_steps) or SAFETY_CAP
        )

    @functools.cached_property
    def traced_policy(self) -> "TracedPolicy | None":
        """The policy as a function to compile into a JAX simulator's rollout, if both allow it."""
        return None

    def for_each_policy(self) -> list["RunSetup"]:
        """Returns a setup for each policy of a mixture if they cannot share a batch, or else []."""
        return []

    def notify_of_safety_cap(self, number: int) -> None:
        self.notify(
            "safety cap",
            f"Episode {number} was cut at the safety cap of {SAFETY_CAP:,} steps. "
            "Set another with --max-episode-steps, where 0 lifts it.",
        )

    @functools.cached_property
    def self_contained(self) -> bool:
        """Whether nothing in the run can draw from the global random generators."""
        return self._env_is_self_contained() and not self.policy.runs_user_code

    def _env_is_self_contained(self) -> bool:
        """Returns whether the environment is known not to use the global random generators."""
        return traits.is_self_contained(self.env) and not self._env_has_own_code()

    def _env_has_own_code(self) -> bool:
        recipe = self.recipe
        return bool(recipe.wrappers or recipe.reset_options_from) or callable(find_env(recipe.env))

    def batch_size(self, asked: int | None) -> int:
        """Returns how many episodes to run at once: as `asked`, or else several if that is safe."""
        safe = self._env_is_self_contained() and not self.recipe.renders
        return asked or (self.policy.batch_size if safe else 1)

    @property
    def rounds(self) -> int:
        """How many episodes run one after another in each row of a batched policy's batch.

        Together they make a unit, which is a fixed block of episodes that always run together.
        """
        if self.starts_together:
            return 1
        return rounds_in_unit(_STEPS_IN_UNIT, self.task.max_episode_steps)

    @functools.cached_property
    def seeded_builder(self) -> Callable[[int], Env] | None:
        """A function that builds an environment from a seed, or None if `reset` takes the seed.

        If the user gave a `seed` argument (`base`), each episode's seed is combined with it by xor.
        """
        if not constructor_takes_seed(self.recipe.env):
            return None
        self.close()  # some simulators allow only one instance at a time
        if not is_seeded_when_built(self.recipe, self._build_seed):
            return None
        base = self.recipe.env_args.get("seed") or 0
        self.notify(
            "seeded when built",
            f"{self.task.name} ignores the seed of reset, so it is built anew for each episode, "
            f"with seed= the episode's seed{f' xor {base}' if base else ''}. That can be slow.",
        )
        return lambda seed: self._make_env(seed ^ base)

    def new_env(self) -> GuardedEnv:
        """Returns a guarded environment: at first the one already built, and then new ones."""
        builder = self.seeded_builder
        env = self._make_env() if self._unguarded is None else self._unguarded
        self._unguarded = None
        options, seeds_globals = dict(self.recipe.reset_options), not self.self_contained
        self._guarded.append(guarded := GuardedEnv(env, options, seeds_globals, builder))
        return guarded

    def _recipe_json(self) -> JsonObject:
        return recipe_to_json(self.recipe)

    def _own_functions(self) -> list[Spec]:
        """Returns the recipe's functions that choose episodes, starts and interventions."""
        recipe = self.recipe
        start = None if isinstance(recipe.start_step, int) else recipe.start_step
        functions = (*recipe.where, recipe.reset_options_from, recipe.expert_when, start)
        return [each for each in functions if each not in (None, RANDOM_STEP)]

    def _code(self) -> list[Spec]:
        """Returns everything in the recipe that can name a Python file of the user's."""
        recipe, innermost = self.recipe, type(getattr(self.env, "unwrapped", self.env))
        policies = [split_agent(spec)[1] for spec in recipe.policy + recipe.expert]
        scripts = [*recipe.wrappers, *recipe.filters, *self._own_functions()]
        return [recipe.env, *policies, *scripts, innermost]

    def _draws_with_opengl(self) -> bool:
        """Returns whether the run renders MuJoCo frames, which depend on the OpenGL library."""
        if self.recipe.pixels and not self.recipe.cameras:
            return is_dm_control(self.env) or owner_of(self.env, "mujoco_renderer") is not None
        return bool(self.recipe.cameras)

    @property
    def why_not_splittable(self) -> str | None:
        """A message if workers, shards or a resume would repeat episodes, or else None."""
        return None

    @property
    def may_vary_when_built(self) -> bool:
        """Whether a second instance may differ from the first, and can safely be built to check."""
        is_known = self._env_is_self_contained() and not self.recipe.env_args
        is_known |= traits.draws_nothing_when_built(self.env) and not self._env_has_own_code()
        return not (is_known or traits.is_atari(self.env) or self.env_holds_files)

    def sources(self) -> list[Source]:
        """Returns the manifest's entry for each policy: settings, file hashes and versions."""
        recipe = self._recipe_json()
        if self.chain.settings:
            recipe["filters"] = self.chain.settings
        env_hashes, sources = _file_hashes(self.recipe.env, *self.recipe.wrappers), []
        script_hashes = _file_hashes(*self._own_functions())
        policies, own_files = self.policy.describe(), code_hashes(self._code())
        # The recipe gets the device that was used, which `auto` would not tell.
        devices = {policy["device"] for policy in policies if "device" in policy}
        recipe.pop("device", None)
        if devices:
            recipe["device"] = CUDA if CUDA in devices else CPU
        for policy in policies:
            versions = versions_of(self.env, policy.pop("packages", ()))
            if "gpu" in policy:
                versions["gpu"] = policy.pop("gpu")
            if self._draws_with_opengl():
                versions["opengl"] = opengl_backend()
            source = Source(
                recipe=recipe,
                seed=self.recipe.seed,
                env_hashes=env_hashes,
                filter_hashes=self.chain.user_file_hashes,
                policy=cast(PolicyEntry, policy),
                versions=versions,
            )
            if script_hashes:
                source["script_hashes"] = script_hashes
            if own_files:
                source["files"] = own_files
            if self.branches:
                source["starts"] = self.branches.entry
            if self.frame_rate:
                source["fps"] = self.frame_rate
            sources.append(source)
        return sources

    def close(self) -> None:
        if self._unguarded is not None:
            close_quietly(self._unguarded)
            self._unguarded = None
        for env in self._guarded:
            env.close()


def _file_hashes(*specs: Spec) -> list[str]:
    return [hash_file(file) for spec in specs if (file := file_of(name_of(spec)))]


def spaces_of(env: Env) -> tuple[Space, Space]:
    spaces = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    if not all(isinstance(space, gymnasium.Space) for space in spaces):
        is_old = any(map(old_gym.is_from_gym, spaces))
        raise RlrecError(
            f"{type(env.unwrapped).__name__} must set observation_space and action_space "
            f"to Gymnasium spaces{', not to those of the old gym package' if is_old else ''}."
        )
    return env.observation_space, env.action_space


def versions_of(env: object, packages: Sequence[str] = ()) -> dict[str, str]:
    """Returns the versions of rlrec, Python, `packages` and the environment's own packages."""
    versions = {"rlrec": __version__, "python": platform.python_version()}
    if packages:
        from importlib.metadata import version  # slow to import

        versions |= {package: version(package) for package in packages}
    return versions | traits.package_versions(env)
