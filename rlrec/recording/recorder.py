"""`Recorder`: recording a loop that someone else runs."""

import contextlib
import operator
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import gymnasium
import numpy as np

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.errors import UsageError, warn
from rlrec.base.plain import to_plain
from rlrec.datasets.contents import Contents, read_index
from rlrec.datasets.journal.parts import Journal
from rlrec.datasets.manifest import Manifest
from rlrec.envs.make import layers
from rlrec.envs.vector import autoreset_mode as find_autoreset_mode
from rlrec.envs.vector import lanes_and_spaces
from rlrec.filters.chain import FilterChain
from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.guards import Notices, Refusal
from rlrec.recording.scalar.buffer import FIELDS, Log, ScalarBuffer
from rlrec.recording.setup import stored_spaces, versions_of
from rlrec.recording.vector.buffer import VectorBuffer
from rlrec.recording.vector.tracker import EpisodeTracker
from rlrec.stores.kinds import PathLike, choose_compression
from rlrec.values.snapshot import as_dict, snapshot, snapshot_info
from rlrec.writing.filtering import BlockFilter
from rlrec.writing.output import Output
from rlrec.writing.segmenter import Segmenter
from rlrec.writing.writer import write_dataset

_PLAIN_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


class _Recording:
    """The output, and the journal in which a recorder's episodes wait for its `close`."""

    def __init__(
        self,
        env: Any,
        spaces: tuple[Any, Any],
        path: PathLike,
        filters: Sequence[Any],
        meta: Mapping[str, Any] | None,
        compression: str | None,
        overwrite: bool,
    ) -> None:
        check_flags(overwrite=overwrite)
        self.notify = Notices()
        self._output = output = Output(path, overwrite)
        self._compression = choose_compression(output.name, compression)
        chain = FilterChain(as_tuple(filters), *spaces)
        recipe = _recipe_of(env) | ({"filters": chain.settings} if chain.settings else {})
        policy = {"name": "the caller's loop", "kind": "recorder"}
        source = {"recipe": recipe, "seed": None, "policy": policy, "versions": versions_of(env)}
        stored = stored_spaces(chain.observation_space, chain.action_space)
        self._manifest = Manifest(stored, [source], to_plain(dict(meta or {})))
        with contextlib.ExitStack() as stack:
            stack.enter_context(output)
            self._journal = stack.enter_context(Journal(output.work.parts, output.scratch))
            output.begin_run(self._manifest, self._journal, resumed=False)
            self._stack = stack.pop_all()
        block_filter = BlockFilter(chain, *spaces, self.notify)
        self.segmenter = Segmenter(block_filter, output.scratch, self._journal.append)
        self._process: int | None = os.getpid()
        self._last_steps = lambda: None

    def on_close(self, last_steps: Any) -> None:
        self._last_steps = last_steps
        # Training scripts often end without closing. `atexit` is too late to start threads.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]

    @property
    def closed(self) -> bool:
        return self._process != os.getpid()  # a forked child must not finish its parent's file

    def close(self) -> None:
        if self.closed:
            return
        self._process, last_steps, self._last_steps = None, self._last_steps, lambda: None
        with self._stack:
            try:
                last_steps()
            except Refusal:  # the good episodes are still a dataset
                self._publish()
                raise
            self._publish()

    def _publish(self) -> None:
        self._journal.close()
        output = self._output
        view = read_index(output.place, output.work, self._manifest).view()
        if len(view) and not self._journal.before_first_commit:
            write_dataset(Contents(view, self._manifest), output, self._compression)
        else:
            warn(f"No episode was recorded, so {output.name} was not written.")


def _recipe_of(env: Any) -> dict[str, Any]:
    """How to make the environment again, if it is just what `gymnasium.make` gives."""
    spec = getattr(env.unwrapped, "spec", None)
    if not isinstance(env, gymnasium.Env) or spec is None or spec.id not in gymnasium.registry:
        return {}
    wrappers = [type(layer).__name__ for layer in layers(env)[:-1]]
    # Stable-Baselines3's Monitor adds to the infos, and changes nothing else.
    if not set(wrappers) <= {*_PLAIN_WRAPPERS, "Monitor", "RecordEpisodeStatistics"}:
        return {}
    registered = gymnasium.registry[spec.id]
    arguments = {
        key: to_plain(value)
        for key, value in spec.kwargs.items()
        if key != "render_mode" and to_plain(registered.kwargs.get(key)) != to_plain(value)
    }
    limits = [
        each._max_episode_steps for each in layers(env) if hasattr(each, "_max_episode_steps")
    ]
    recipe: dict[str, Any] = {"env": spec.id} | ({"env_args": arguments} if arguments else {})
    if min(limits, default=None) != registered.max_episode_steps:
        recipe["max_episode_steps"] = min(limits, default=0)
    return recipe


def _storable(seed: Any) -> int | None:
    return None if seed is None or not 0 <= seed < 2**63 else operator.index(seed)


class Recorder(gymnasium.Wrapper):
    """Wraps an environment or a vector environment, and records all that passes through.

    The dataset is finished by `close`, or when the program ends.
    """

    def __new__(cls, env: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(env, gymnasium.vector.VectorEnv):
            return VectorRecorder(env, *arguments, **options)
        return super().__new__(cls)

    def __init__(
        self,
        env: Any,
        path: PathLike,
        *,
        infos: bool = True,
        filters: Sequence[Any] = (),
        meta: Mapping[str, Any] | None = None,
        compression: str | None = None,
        overwrite: bool = False,
        autoreset_mode: str | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise UsageError(
                f"Recorder wraps a Gymnasium environment, not a {type(env).__name__}. With "
                "Stable-Baselines3's VecEnv, wrap each environment inside it."
            )
        super().__init__(env)
        spaces = env.observation_space, env.action_space
        self._recording = _Recording(env, spaces, path, filters, meta, compression, overwrite)
        self._packer = ScalarBuffer(
            *spaces, self._recording.segmenter, False, self._recording.notify
        )
        self._keeps_infos, self._episodes = infos, -1
        self._log: Log | None = None
        self._observation: Any = None
        self._recording.on_close(self._last_steps)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._end(False, True)
        observation, info = self.env.reset(seed=seed, options=options)
        if not self._recording.closed:
            self._episodes += 1
            self._log = Log(self._episodes, _storable(seed), 0, self._kept(info), [], 0)
            self._observation = snapshot(observation)
        return observation, info

    def step(self, action: Any) -> Any:
        if (log := self._log) is None:
            message = "Steps outside an episode are not recorded. Call reset after each one ends."
            self._recording.notify("no episode", message)
            return self.env.step(action)
        kept_action = snapshot(action)
        try:
            observation, reward, terminated, truncated, info = result = self.env.step(action)
        except BaseException:  # it may have moved on, so the next step would not follow the last
            self._end(False, True, unfinished=True)
            raise
        # Before this step is added, so that a row is always left for the end flags.
        if (held := len(log.steps) // FIELDS) >= self._packer.stretch_rows:
            self._log = None  # for good, if the stretch is refused
            self._packer.hold(log)
            log = self._log = log._replace(steps=[], handed_over=log.handed_over + held)
        log.steps.extend(
            (self._observation, kept_action, snapshot(reward), self._kept(info), NO_OUTPUTS)
        )
        self._observation = snapshot(observation)
        if terminated or truncated:
            self._end(bool(terminated), bool(truncated))
        return result

    def _kept(self, info: Any) -> Any:
        return snapshot_info(as_dict(info)) if self._keeps_infos else {}

    def _end(self, terminated: bool, truncated: bool, unfinished: bool = False) -> None:
        log, self._log = self._log, None
        if log and log.steps:
            self._packer.add(Log(*log[:6], self._observation, terminated, truncated, unfinished))

    def _last_steps(self) -> None:
        with self._packer:
            self._end(False, True, unfinished=True)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A Recorder holds its output, so it cannot be copied. Copy its `env`.")

    def close(self) -> None:
        with contextlib.closing(self.env):
            self._recording.close()


class VectorRecorder(gymnasium.vector.VectorWrapper):
    """What `Recorder` gives for a vector environment."""

    def __init__(
        self,
        env: Any,
        path: PathLike,
        *,
        infos: bool = True,
        filters: Sequence[Any] = (),
        meta: Mapping[str, Any] | None = None,
        compression: str | None = None,
        overwrite: bool = False,
        autoreset_mode: str | None = None,
    ) -> None:
        super().__init__(env)
        count, observation_space, action_space = lanes_and_spaces(env)
        spaces, mode = (observation_space, action_space), find_autoreset_mode(env, autoreset_mode)
        self._recording = _Recording(env, spaces, path, filters, meta, compression, overwrite)
        tape = VectorBuffer(spaces, self._recording.segmenter, False, self._recording.notify)
        self._lanes = EpisodeTracker(count, spaces, mode, tape, infos)
        self._recording.on_close(self._last_steps)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        count = self._lanes.count
        # Read first, since Gymnasium takes the mask out of the options.
        lanes = np.flatnonzero((options or {}).get("reset_mask", np.ones(count, bool)))
        observations, infos = self.env.reset(seed=seed, options=options)
        # Only these two are known to give each environment a seed of its own.
        per_lane = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
        seeds = None
        if seed is not None and isinstance(self.env.unwrapped, per_lane):
            seeds = list(map(_storable, seed if np.ndim(seed) else range(seed, seed + count)))
        if not self._recording.closed:
            self._lanes.reset(lanes, observations, infos, seeds)
        return observations, infos

    def step(self, actions: Any) -> Any:
        if self._recording.closed or not self._lanes.started:
            return self.env.step(actions)
        kept = self._lanes.copy_actions(actions)
        try:
            result = self.env.step(actions)
        except BaseException:
            self._lanes.cut(np.arange(self._lanes.count), unfinished=True)
            raise
        self._lanes.step(kept, result)
        return result

    def _last_steps(self) -> None:
        self._lanes.cut(np.arange(self._lanes.count), unfinished=True)
        self._lanes.tape.clerk.close(None)

    def close(self, **options: Any) -> None:
        try:
            self._recording.close()
        finally:
            self.env.close(**options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
