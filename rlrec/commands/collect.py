"""`collect`: drive a policy through an environment, and record it."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlrec.base.errors import exits_as_errors
from rlrec.base.types import PathLike, Progress, silent
from rlrec.datasets.dataset import Dataset, contents_of
from rlrec.options.declare import options_of
from rlrec.options.run import CollectOptions
from rlrec.recording.run import run_collect


@exits_as_errors()
def collect(
    env: Any,
    output: PathLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    success: bool | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ended: str | Sequence[str] | None = None,
    where: Any = None,
    max_attempts: int | None = None,
    end_on_success: int | None = None,
    sources: Sequence[Mapping[str, Any]] = (),
    sweep: Mapping[str, Sequence[Any]] | None = None,
    episodes_per_source: int | None = None,
    task: str | None = None,
    task_from: str | None = None,
    reset_options_from: Any = None,
    env_args: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    preset: str | None = None,
    preset_args: Mapping[str, Any] | None = None,
    pixels: bool = False,
    cameras: str | Sequence[str] = (),
    depth: bool = False,
    fast_frames: bool = False,
    pixel_size: str | None = None,
    sim_state: bool = False,
    strict: bool = False,
    max_failures: int = 0,
    policy: Any = "random",
    weights: Sequence[float] | None = None,
    stochastic: bool = False,
    squashed: bool | None = None,
    epsilon: float = 0.0,
    action_noise: float = 0.0,
    vecnormalize: PathLike | Sequence[PathLike] | None = None,
    trust_checkpoint: bool = False,
    device: str | None = None,
    filters: Sequence[Any] = (),
    infos: bool = True,
    meta: Mapping[str, Any] | None = None,
    compression: str | None = None,
    resume: bool = False,
    allow_changes: bool = False,
    overwrite: bool = False,
    workers: int | str | None = None,
    num_envs: int | None = None,
    episode_timeout: float | None = None,
    shard: str | tuple[int, int] | None = None,
    shards: int | None = None,
    store: str | None = None,
    ray: str | None = None,
    vector: bool = False,
    autoreset_mode: str | None = None,
    progress: Progress = silent,
) -> Dataset:
    """Record `episodes` episodes, or exactly `steps` steps, to `output`.

    The arguments are the options of `rlrec collect`. Where that takes `file.py:name`, this also
    takes the class or function itself. `env` can be None if each of `sources` has its own.
    """
    arguments = locals()
    options = CollectOptions(
        **{each.name: arguments[each.name] for each in options_of(CollectOptions)}
    )
    if options.shards:
        from rlrec.recording.workers.shards import run_shards

        run_shards(options, progress)
    else:
        run_collect(options, progress)
    return Dataset(contents_of(output))
