"""The output of a `Recorder`, from its first step to its `close`."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.errors import WarnOnce, warn
from rlrec.base.plain import to_plain
from rlrec.base.types import PathLike
from rlrec.datasets.manifest import Manifest, Source, stored_spaces
from rlrec.envs.make import layers
from rlrec.envs.sb3_vec_env import AsVectorEnv
from rlrec.envs.traits import frame_rate
from rlrec.filters.chain import FilterChain
from rlrec.recording.resume import find_earlier_run
from rlrec.recording.setup import versions_of
from rlrec.stores.kinds import choose_compression
from rlrec.writing.encoder import Encoder, UnstorableError
from rlrec.writing.head import Head
from rlrec.writing.output import Output
from rlrec.writing.segmenter import Segmenter
from rlrec.writing.sink import Sink
from rlrec.writing.writer import write_dataset

# Those of `gymnasium.make`, and two that only add to the infos.
_HARMLESS_WRAPPERS = {
    "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor", "RecordEpisodeStatistics",
}  # fmt: skip


class CallerRun:
    """A run whose loop is the caller's. Give steps to `encoder` and `segmenter`, then `close`."""

    def __init__(
        self,
        env: Any,
        spaces: tuple[Any, Any],
        path: PathLike,
        filters: Sequence[Any],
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
            versions=versions_of(env),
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
        """`last_steps` ends the episodes that are under way, and passes them on."""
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
            except UnstorableError:  # the good episodes are still a dataset
                self._publish()
                raise
            self._publish()

    def _publish(self) -> None:
        if self._sink.episodes_taken:
            write_dataset(self._sink.contents(), self._output, self._compression, head=self._head)
        else:
            warn(f"No episode was recorded, so {self._output.name} was not written.")


def _recipe_of(env: Any) -> dict[str, Any]:
    """How to make the environment again, if it is just what `gymnasium.make` gives."""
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


def _recipe_of_spec(spec: Any, limit: int | None) -> dict[str, Any]:
    if spec.id not in gymnasium.registry:
        return {}
    registered = gymnasium.registry[spec.id]
    arguments = {
        key: to_plain(value)
        for key, value in spec.kwargs.items()
        if key != "render_mode" and to_plain(registered.kwargs.get(key)) != to_plain(value)
    }
    recipe: dict[str, Any] = {"env": spec.id} | ({"env_args": arguments} if arguments else {})
    if limit != registered.max_episode_steps:
        recipe["max_episode_steps"] = limit or 0
    return recipe
