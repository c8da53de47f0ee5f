"""`collect`: drive a policy through an environment, and record it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlrec.base.checks import as_tuple, check_flags, whole_number
from rlrec.base.errors import UsageError
from rlrec.base.generators import globals_restored
from rlrec.base.plain import to_plain
from rlrec.base.progress import Progress, silent
from rlrec.datasets.contents import load
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.parts import Journal
from rlrec.datasets.manifest import Manifest
from rlrec.envs.settings import EnvSettings
from rlrec.envs.vector import default_num_envs
from rlrec.policies.policy import Behaviour
from rlrec.recording.recipe import Recipe
from rlrec.recording.resume import find_earlier_run
from rlrec.recording.run import assemble, build_setup, record, skip
from rlrec.recording.scale import Scale, parse_shard, shard_range
from rlrec.recording.schedule import Schedule
from rlrec.recording.seeds import MAX_EPISODES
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
    check_flags(strict=strict, stochastic=stochastic, infos=infos, vector=vector)
    check_flags(trust_checkpoint=trust_checkpoint, resume=resume, overwrite=overwrite)
    scale = Scale(workers, num_envs, ray, episode_timeout, strict)
    run = _extent(episodes, steps, shard)
    whole_number(max_failures, "--max-failures", 0)
    if vector and (scale.in_workers or shard is not None or max_failures):
        raise UsageError(
            "--vector runs one simulator, whose episodes cannot be split or skipped. Drop "
            "--workers, --ray, --shard, --episode-timeout and --max-failures, and vary --seed."
        )
    if autoreset_mode and not vector:
        raise UsageError("--autoreset-mode describes a batched simulator. Add --vector.")
    recipe = Recipe(
        EnvSettings(
            env,
            dict(env_args or {}),
            dict(reset_options or {}),
            as_tuple(wrappers),
            max_episode_steps,
            action_repeat,
            preset,
            dict(preset_args or {}),
            pixels,
            pixel_size,
            sim_state,
        ),
        Behaviour(
            as_tuple(policy),
            None if weights is None else tuple(weights),
            stochastic,
            epsilon,
            action_noise,
            as_tuple(vecnormalize),
            trust_checkpoint,
        ),
        as_tuple(filters),
        infos,
        whole_number(seed, "--seed", 0, 2**64 - 1),
        (num_envs or default_num_envs(env)) if vector else None,
        autoreset_mode,
    )
    target = Output(output, overwrite, resume=resume)
    default_compression = choose_compression(target.name, compression)

    with target, globals_restored():
        with build_setup(recipe) as setup:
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
                    record(plan, setup, journal, scale, target, manifest)
        assemble(target, manifest, plan, scale.processes, progress)
    return Dataset(load(output))


def _extent(episodes: int | None, steps: int | None, shard: Any) -> dict[str, Any]:
    """The manifest's `run`: which episodes to record."""
    if (episodes is None) == (steps is None):
        raise UsageError("Give either --episodes N or --steps N.")
    if episodes is None:
        if shard is not None:
            raise UsageError("--shard divides --episodes. For steps, give each job its own --seed.")
        return {"first": 0, "episodes": None, "steps": whole_number(steps, "--steps", 1, 2**61)}
    episodes = whole_number(episodes, "--episodes", 1, MAX_EPISODES)
    if shard is None:
        return {"first": 0, "episodes": episodes, "steps": None}
    shard = parse_shard(shard)
    part = shard_range(shard, episodes)
    whole = {"index": shard[0], "count": shard[1], "episodes": episodes}
    return {"first": part.start, "episodes": len(part), "steps": None, "shard": whole}


def _is_written(output: Output, wanted: Manifest) -> bool:
    """Whether the finished dataset under the output's name is already all that was asked for."""
    if output.work.has_episodes() or not output.place.exists():
        return False
    found = load(str(output.place)).manifest
    return (found.meta, found.compression) == (wanted.meta, wanted.compression)
