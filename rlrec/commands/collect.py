"""`collect`: drive a policy through an environment, and record it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlrec.base.generators import globals_restored
from rlrec.base.plain import to_plain
from rlrec.base.progress import Progress, silent
from rlrec.datasets.contents import load
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.parts import Journal
from rlrec.datasets.manifest import Manifest
from rlrec.options.declare import options_of
from rlrec.options.run import CollectOptions, Extent
from rlrec.recording.resume import find_earlier_run
from rlrec.recording.run import assemble, build_setup, record, skip
from rlrec.recording.schedule import Schedule
from rlrec.stores.kinds import PathLike, choose_compression
from rlrec.writing.output import Output


def collect(
    env: Any,
    output: PathLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    preset: str | None = None,
    preset_args: Mapping[str, Any] | None = None,
    pixels: bool = False,
    pixel_size: str | None = None,
    sim_state: bool = False,
    strict: bool = False,
    max_failures: int = 0,
    policy: Any = "random",
    weights: Sequence[float] | None = None,
    stochastic: bool = False,
    epsilon: float = 0.0,
    action_noise: float = 0.0,
    vecnormalize: PathLike | Sequence[PathLike] | None = None,
    trust_checkpoint: bool = False,
    filters: Sequence[Any] = (),
    infos: bool = True,
    meta: Mapping[str, Any] | None = None,
    compression: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    workers: int | str | None = None,
    num_envs: int | None = None,
    episode_timeout: float | None = None,
    shard: str | tuple[int, int] | None = None,
    ray: str | None = None,
    vector: bool = False,
    autoreset_mode: str | None = None,
    progress: Progress = silent,
) -> Dataset:
    """Record `episodes` episodes, or exactly `steps` steps, to `output`.

    The arguments are the options of `rlrec collect`. Where that takes `file.py:name`, this also
    takes the class or function itself.
    """
    arguments = locals()
    options = CollectOptions(
        **{each.name: arguments[each.name] for each in options_of(CollectOptions)}
    )
    run = _extent(options)
    target = Output(output, overwrite, resume=resume)
    default_compression = choose_compression(target.name, compression)

    with target, globals_restored():
        with build_setup(options) as setup:
            plain_meta = to_plain(dict(meta or {}))
            manifest = Manifest(
                setup.spaces(), setup.sources(), plain_meta, run, compression=compression
            )
            earlier = find_earlier_run(target, manifest, overwrite) if resume else None
            resumed = earlier is not None
            manifest, ledger = earlier or (manifest, CommitIndex(run["first"]))
            manifest = replace(manifest, compression=manifest.compression or default_compression)
            with Journal(target.work.parts, target.scratch) as journal:
                on_skip = functools.partial(skip, journal)
                plan = Schedule(
                    ledger, run["episodes"], run["steps"], max_failures, on_skip, progress
                )
                journal.reward_shape = ledger.reward_shape
                del earlier, ledger  # an index of all the episodes, which assembly reads again
                if plan.done and _is_written(target, manifest):
                    return Dataset(load(output))
                target.begin_run(manifest, journal, resumed)
                if not plan.done:
                    record(plan, setup, journal, options, target, manifest)
        assemble(target, manifest, plan, options.processes, progress)
    return Dataset(load(output))


def _extent(extent: Extent) -> dict[str, Any]:
    """The manifest's `run`: which episodes to record."""
    if extent.shard is None or extent.episodes is None:
        return {"first": 0, "episodes": extent.episodes, "steps": extent.steps}
    (index, count), episodes = extent.shard, extent.episodes
    first, stop = episodes * index // count, episodes * (index + 1) // count
    whole = {"index": index, "count": count, "episodes": episodes}
    return {"first": first, "episodes": stop - first, "steps": None, "shard": whole}


def _is_written(output: Output, wanted: Manifest) -> bool:
    """Whether the finished dataset under the output's name is already all that was asked for."""
    if output.work.has_episodes() or not output.place.exists():
        return False
    found = load(str(output.place)).manifest
    return (found.meta, found.compression) == (wanted.meta, wanted.compression)
