"""`Recorder`: recording a loop that someone else runs."""

import abc
import contextlib
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, cast

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlrec.base.checks import as_tuple, check_flags, lenient_flag
from rlrec.base.errors import UsageError, WarnOnce, warn
from rlrec.base.plain import to_plain
from rlrec.base.types import JsonObject, PathLike, Spec
from rlrec.datasets.manifest import Manifest, Source, stored_spaces
from rlrec.envs import old_gym
from rlrec.envs.batched.batches import autoreset_mode as find_autoreset_mode
from rlrec.envs.batched.batches import lanes_and_spaces, resets_twice, take_automatic_resets
from rlrec.envs.batched.named import gives_tensors
from rlrec.envs.batched.simulator import DeviceLanes
from rlrec.envs.costs import with_cost_in_info
from rlrec.envs.sb3_vec_env import AsVectorEnv, is_sb3
from rlrec.envs.traits import frame_rate
from rlrec.envs.wrapper import layers
from rlrec.filters.chain import FilterChain
from rlrec.policies.policy import NO_OUTPUTS
from rlrec.recording.resume import find_earlier_run
from rlrec.recording.sb3_recorder import VecEnvProxy, record_vec_env
from rlrec.recording.scalar.buffer import FIELDS, EpisodeLog, ScalarBuffer
from rlrec.recording.setup import versions_of
from rlrec.recording.starts import storable_options
from rlrec.recording.vector.buffer import VectorBuffer
from rlrec.recording.vector.tracker import EveryEpisodeTracker
from rlrec.stores.kinds import choose_compression
from rlrec.values.snapshot import as_dict, snapshot, snapshot_info
from rlrec.values.types import (
    Batch,
    Info,
    ResetOptions,
    ResetResult,
    Space,
    StepResult,
    Value,
    VectorEnvLike,
    VectorReset,
    VectorStep,
    Wrapper,
)
from rlrec.writing.encoder import Encoder, Start, UnstorableError
from rlrec.writing.head import Head
from rlrec.writing.output import Output
from rlrec.writing.segmenter import Segmenter
from rlrec.writing.sink import Sink
from rlrec.writing.writer import write_dataset

# The wrappers that `gymnasium.make` adds, and two that only add to the infos.
_HARMLESS_WRAPPERS = {
    "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor", "RecordEpisodeStatistics",
}  # fmt: skip


def _storable_seed(seed: int | None) -> int | None:
    """Returns a seed as an int, or None if it is missing or does not fit the column."""
    return None if seed is None or not 0 <= seed < 2**63 else operator.index(seed)


class Recorder(Wrapper, metaclass=abc.ABCMeta):
    """A wrapper that records every episode of a loop that you, or a trainer, run.

    The dataset is finished by `close`, or when the program ends.

    Args:
        env: A Gymnasium environment or vector environment, Stable-Baselines3's VecEnv, or a batch
            of ManiSkill's, mjlab's or Isaac Lab's environments.
        path: The dataset to write. It ends in .h5, .hdf5 or .zarr.
        infos: Whether to store the infos.
        filters: Filters for what is stored, such as "resize:64x64". The loop's values are
            unchanged.
        meta: Notes to keep in the manifest.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        overwrite: Whether to replace an existing dataset, once the new one is whole.
        resume: Whether to add to what an earlier Recorder left at `path`.
        autoreset_mode: "next-step", "same-step" or "disabled", for a vector environment that does
            not declare its own.
    """

    def __new__(cls, env: Any, *arguments: Any, **options: Any) -> Any:
        if gives_tensors(env):
            from rlrec.envs.tensors.libraries import as_tensor_lanes
            from rlrec.recording.tensor_recorder import TensorRecorder

            return TensorRecorder(env, VectorRecorder(as_tensor_lanes(env), *arguments, **options))
        if isinstance(env, gymnasium.vector.VectorEnv):
            return VectorRecorder(env, *arguments, **options)
        if is_sb3(env):
            return record_vec_env(env, lambda each: VectorRecorder(each, *arguments, **options))
        return super().__new__(cls)

    def __init__(
        self,
        env: Any,
        path: PathLike,
        *,
        infos: bool = True,
        filters: Sequence[Spec] = (),
        meta: Mapping[str, Any] | None = None,
        compression: str | None = None,
        overwrite: bool = False,
        resume: bool = False,
        autoreset_mode: str | None = None,
    ) -> None:
        if old_gym.is_from_gym(env):
            raise UsageError(
                f"Recorder cannot wrap an environment of the old gym package. {old_gym.PORT}"
            )
        if not isinstance(env, gymnasium.Env):
            raise UsageError(
                "Recorder wraps a Gymnasium environment or Stable-Baselines3's VecEnv, not a "
                f"{type(env).__name__}."
            )
        super().__init__(env)
        self._keeps_infos = lenient_flag("infos", infos)
        spaces = env.observation_space, env.action_space
        self._run = CallerRun(env, spaces, path, filters, meta, compression, overwrite, resume)
        self._buffer = ScalarBuffer(self._run.encoder, self._run.segmenter)
        self._episodes = self._run.first - 1
        self._log: EpisodeLog | None = None
        self._observation: Any = None
        self._run.on_close(self._end_open_episodes)

    def reset(self, *, seed: int | None = None, options: ResetOptions | None = None) -> ResetResult:
        self._end(False, True)
        # Before the environment changes them.
        plain_options = storable_options(options, self._run.notify)
        observation, info = self.env.reset(seed=seed, options=options)
        if not self._run.closed:
            self._episodes += 1
            start = Start(_storable_seed(seed), 0, self._kept_info(info), plain_options)
            self._log = EpisodeLog(self._episodes, start, [])
            self._observation = snapshot(observation)
        return observation, info

    def step(self, action: Value) -> StepResult:
        if (log := self._log) is None:
            if self._run.closed:
                return self.env.step(action)
            raise UsageError(
                "No episode is under way, so this step could not be recorded. Call reset after "
                "each episode ends. A wrapper that resets by itself goes around the Recorder."
            )
        kept_action = snapshot(action)
        try:
            result = self.env.step(action)
            observation, reward, terminated, truncated, info = with_cost_in_info(result)
        except BaseException:  # the environment may have moved on, so this episode cannot continue
            self._end(False, True, unfinished=True)
            raise
        # Before this step is added, so that a row is always left for the end flags.
        if (held := len(log.steps) // FIELDS) >= self._buffer.piece_rows:
            self._log = None  # for good, if the piece is refused
            self._buffer.add_piece(log)
            log = self._log = log._replace(steps=[], earlier_steps=log.earlier_steps + held)
        log.steps.extend(
            (self._observation, kept_action, snapshot(reward), self._kept_info(info), NO_OUTPUTS)
        )
        self._observation = snapshot(observation)
        if terminated or truncated:
            self._end(bool(terminated), bool(truncated))
        return result

    def _kept_info(self, info: object) -> Info:
        return cast(Info, snapshot_info(as_dict(info))) if self._keeps_infos else {}

    def _end(self, terminated: bool, truncated: bool, unfinished: bool = False) -> None:
        """Ends the episode under way, if it has a step, and hands it to the buffer."""
        log, self._log = self._log, None
        if log and log.steps:
            ended = log._replace(
                final_observation=self._observation,
                terminated=terminated,
                truncated=truncated,
                unfinished=unfinished,
            )
            self._buffer.add_episode(ended)

    def _end_open_episodes(self) -> None:
        """Stores the episode under way as unfinished, and closes the buffer."""
        with self._buffer:
            self._end(False, True, unfinished=True)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A Recorder holds its output, so it cannot be copied. Copy its `env`.")

    def close(self) -> None:
        """Finishes the dataset, and closes the environment."""
        with contextlib.closing(self.env):
            self._run.close()


@Recorder.register
class VectorRecorder(gymnasium.vector.VectorWrapper):
    """The `Recorder` of a vector environment. A lane is one of its sub-environments."""

    def __init__(
        self,
        env: VectorEnvLike,
        path: PathLike,
        *,
        infos: bool = True,
        filters: Sequence[Spec] = (),
        meta: Mapping[str, Any] | None = None,
        compression: str | None = None,
        overwrite: bool = False,
        resume: bool = False,
        autoreset_mode: str | None = None,
    ) -> None:
        super().__init__(env)
        infos = lenient_flag("infos", infos)
        lanes, observation_space, action_space = lanes_and_spaces(env)
        spaces, mode = (observation_space, action_space), find_autoreset_mode(env, autoreset_mode)
        self._run = CallerRun(env, spaces, path, filters, meta, compression, overwrite, resume)
        buffer = VectorBuffer(lanes, self._run.encoder, self._run.segmenter)
        self.tracker = EveryEpisodeTracker(env, mode, buffer, infos, isinstance(env, DeviceLanes))
        self.before_close: Callable[[], None] = lambda: None
        """A function that gives the tracker any steps that are still held elsewhere."""
        self.tracker.started = self._run.first
        self._run.on_close(self._end_open_episodes)

    def reset(self, *, seed: Any = None, options: ResetOptions | None = None) -> VectorReset:
        count = self.tracker.count
        # Read first, since Gymnasium takes the mask out of the options.
        own_options = dict(options or {})
        lanes = np.flatnonzero(own_options.pop("reset_mask", np.ones(count, bool)))
        plain_options = storable_options(own_options, self._run.notify)
        if resets_twice(self.env, self.tracker.mode):  # or the episode's first step would be false
            take_automatic_resets(self.env, lanes[self.tracker.awaits_reset[lanes]])
        observations, infos = self.env.reset(seed=seed, options=options)
        # Only these two are known to give each environment a seed of its own.
        per_lane = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
        seeds: list[int | None] = [None] * count
        if seed is not None and isinstance(self.env.unwrapped, per_lane):
            seeds = list(map(_storable_seed, seed if np.ndim(seed) else range(seed, seed + count)))
        if not self._run.closed:
            starts = [Start(seeds[lane], reset_options=plain_options) for lane in lanes.tolist()]
            self.tracker.reset(lanes, observations, infos, starts)
        return observations, infos

    @property
    def is_closed(self) -> bool:
        return self._run.closed

    @property
    def is_recording(self) -> bool:
        """Whether steps are recorded, as they are from the first reset until `close`."""
        return not self.is_closed and self.tracker.started > self._run.first

    def step(self, actions: Batch) -> VectorStep:
        if not self.is_recording:
            return self.env.step(actions)
        kept = self.tracker.copy_actions(actions)
        try:
            self.tracker.step(kept, result := self.env.step(actions))
        except BaseException:
            self.tracker.cut(np.arange(self.tracker.count), unfinished=True)
            raise
        return result

    def _end_open_episodes(self) -> None:
        """Stores the episodes under way as unfinished, and closes the buffer."""
        with self.tracker.buffer:
            self.before_close()
            self.tracker.cut(np.arange(self.tracker.count), unfinished=True)

    def close(self, **options: Any) -> None:
        try:
            self._run.close()
        finally:
            self.env.close(**options)

    def __del__(self) -> None:
        """Does nothing. Gymnasium 1.0 would close it here, even if its constructor had raised."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


Recorder.register(VecEnvProxy)


class CallerRun:
    """The dataset that a `Recorder` is writing, while the user's own loop steps the environment.

    The recorder passes its steps through `encoder` and `segmenter`, and `close` publishes them.
    """

    def __init__(
        self,
        env: Any,
        spaces: tuple[Space, Space],
        path: PathLike,
        filters: Sequence[Spec],
        meta: Mapping[str, Any] | None,
        compression: str | None,
        overwrite: bool,
        resume: bool,
    ) -> None:
        check_flags(overwrite=overwrite, resume=resume)
        self.notify = WarnOnce()
        self._output = output = Output(path, overwrite, resume=resume)
        default_compression = choose_compression(output.name, compression)
        chain = FilterChain(as_tuple(filters), *spaces)
        source = Source(
            recipe=_recipe_of(env) | ({"filters": chain.settings} if chain.settings else {}),
            seed=None,
            policy={"name": "the caller's loop", "kind": "recorder"},
            versions=versions_of(env, env.packages if isinstance(env, DeviceLanes) else ()),
        )
        if fps := frame_rate(env):
            source["fps"] = fps
        stored = stored_spaces(chain.observation_space, chain.action_space)
        manifest = Manifest(stored, [source], to_plain(dict(meta or {})), compression=compression)
        with contextlib.ExitStack() as stack:
            stack.enter_context(output)
            resumed = find_earlier_run(output, manifest, overwrite) if resume else None
            manifest, index, head = resumed or (manifest, None, None)
            self._head: Head | None = head
            self._compression = manifest.compression or default_compression
            self.first = int(index.entries["number"].max(initial=-1)) + 1 if index else 0
            """The number of the next episode."""
            self._sink = stack.enter_context(Sink(output.work, output.scratch, manifest, index))
            self._stack = stack.pop_all()
        self.encoder = Encoder(spaces, self.notify)
        self.segmenter = Segmenter(chain, self.notify, output.scratch, self._sink.add)
        self._process: int | None = os.getpid()
        self._last_steps: Callable[[], None] = lambda: None

    def on_close(self, last_steps: Callable[[], None]) -> None:
        """Arranges that `close` runs at exit, and first calls `last_steps` to end episodes."""
        self._last_steps = last_steps
        # Training scripts often end without closing. `atexit` is too late to start threads.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]

    @property
    def closed(self) -> bool:
        return self._process != os.getpid()  # a forked child must not finish its parent's file

    def close(self) -> None:
        """Ends the episodes under way and writes the dataset. A second call does nothing."""
        if self.closed:
            return
        self._process, last_steps, self._last_steps = (None, self._last_steps, lambda: None)
        with self._stack:
            try:
                last_steps()
            except UnstorableError:  # the good episodes are still a dataset
                self._publish()
                raise
            self._publish()

    def _publish(self) -> None:
        if self._sink.episodes_taken:
            write_dataset(self._sink.contents(), self._output, self._compression, head=self._head)
        else:
            warn(f"No episode was recorded, so {self._output.name} was not written.")


def _recipe_of(env: Any) -> JsonObject:
    """Returns the settings that would make `env` again, or {} if they are not known.

    They are known if `gymnasium.make` built it, and no further wrapper changes its steps.
    """
    if isinstance(env, AsVectorEnv) and env.single_spec:
        return _recipe_of_spec(env.single_spec, env.single_spec.max_episode_steps)
    if not isinstance(env, gymnasium.Env) or env.unwrapped.spec is None:
        return {}
    if not {type(layer).__name__ for layer in layers(env)[:-1]} <= _HARMLESS_WRAPPERS:
        return {}
    limits = [
        each._max_episode_steps for each in layers(env) if hasattr(each, "_max_episode_steps")
    ]
    return _recipe_of_spec(env.unwrapped.spec, min(limits, default=None))


def _recipe_of_spec(spec: EnvSpec, limit: int | None) -> JsonObject:
    """Returns a spec's id, with the arguments and time limit that are not its registered ones."""
    if spec.id not in gymnasium.registry:
        return {}
    registered = gymnasium.registry[spec.id]
    arguments = {
        key: to_plain(value)
        for key, value in spec.kwargs.items()
        if key != "render_mode" and to_plain(registered.kwargs.get(key)) != to_plain(value)
    }
    recipe: JsonObject = {"env": spec.id} | ({"env_args": arguments} if arguments else {})
    if limit != registered.max_episode_steps:
        recipe["max_episode_steps"] = limit or 0
    return recipe
