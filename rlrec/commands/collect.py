"""`collect`, which records a policy in an environment."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlrec.base.errors import UsageError, exits_as_errors
from rlrec.base.types import PathLike, Progress, Spec, silent
from rlrec.datasets.costs import check_cost_keys
from rlrec.datasets.dataset import Dataset, contents_of
from rlrec.options.declare import options_of
from rlrec.options.run import CollectOptions
from rlrec.recording.run import run_collect
from rlrec.recording.stored_environments import with_stored_environments
from rlrec.web.images import require_packages


@exits_as_errors()
def collect(
    env: Spec,
    output: PathLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    success: bool | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    max_cost: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ended: str | Sequence[str] | None = None,
    where: Spec | Sequence[Spec] = None,
    max_attempts: int | None = None,
    end_on_success: int | None = None,
    sources: Sequence[Mapping[str, Any]] = (),
    sweep: Mapping[str, Sequence[Any]] | None = None,
    episodes_per_source: int | None = None,
    task: str | None = None,
    task_from: str | None = None,
    reset_options_from: Spec = None,
    start_from: PathLike | Dataset | None = None,
    start_step: int | Spec = None,
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Spec] = (),
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    cost_key: str | None = None,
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
    policy: Spec | Sequence[Spec] = "random",
    weights: Sequence[float] | None = None,
    stochastic: bool = False,
    squashed: bool | None = None,
    epsilon: float = 0.0,
    action_noise: float = 0.0,
    action_chunk: int | None = None,
    policy_keys: Mapping[str, str] | None = None,
    vecnormalize: PathLike | Sequence[PathLike] | None = None,
    trust_checkpoint: bool = False,
    device: str | None = None,
    expert: Spec | Sequence[Spec] = (),
    expert_share: float = 0.0,
    expert_when: Spec = None,
    expert_options: Mapping[str, Any] | None = None,
    controls: PathLike | None = None,
    host: str | None = None,
    port: int | None = None,
    filters: Sequence[Spec] = (),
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
    """Records a policy in an environment.

    Give either `episodes` or `steps`. Wherever an argument takes a class or a function, it also
    takes its name as "file.py:name" or "module:name".

    Args:
        env: A registered id, "module:id", a simulator's id such as "brax/hopper", or a class or
            function that makes the environment. It can be None if each of `sources` has its own,
            or with `start_from`.
        output: The path to write, which ends in .h5, .hdf5 or .zarr. With `shards` it is a folder.
        episodes: How many episodes to record. With conditions, only the kept ones count.
        steps: Exactly how many steps to record. The last episode is cut short if needed.
        seed: The seed from which every episode's own seed is derived.
        success: True keeps only episodes whose infos report success, and False only the others.
        min_return: Keep only episodes with at least this return.
        max_return: Keep only episodes with at most this return.
        max_cost: Keep only episodes whose costs add up to at most this.
        min_length: Keep only episodes of at least this many steps.
        max_length: Keep only episodes of at most this many steps.
        ended: Keep only episodes that ended this way: "terminated" or "truncated".
        where: Keep only episodes for which this function of an `Episode` is true. It can also be
            "file.py:name", or a list of functions.
        max_attempts: With conditions, how many episodes to try before giving up. By default 100 for
            each one wanted, and at least 1,000.
        end_on_success: Truncate each episode this many steps after it first reports success.
        sources: To record several environments, policies or tasks, a dict for each, of the
            arguments in which it differs, and optionally its `weight` or `episodes`.
        sweep: Lists of values by the name of an environment's argument, `epsilon` or
            `action_noise`. Each combination is recorded as a source.
        episodes_per_source: How many episodes to record of each source, in place of `episodes`.
        task: The instruction to store with each episode.
        task_from: The key of the first observation or info that holds each episode's instruction.
        reset_options_from: A function that returns each episode's reset options. It can have the
            parameters `number` and `rng`.
        start_from: A dataset in the middle of whose episodes the new ones begin.
        start_step: The step to begin at: by default 0, and counted from the end if negative. It can
            also be "random", or a function of an `Episode` that returns a step or None to skip it.
        trust_code: Whether rlrec may run the Python code that `start_from` names, to make its
            environment.
        env_args: Keyword arguments for making the environment.
        reset_options: The `options` to pass to every `reset`.
        wrappers: Wrappers to put around the environment, innermost first.
        max_episode_steps: The time limit, or 0 for none. By default the environment's own, or else
            100,000.
        action_repeat: How many times to take each action. The rewards and costs are summed.
        cost_key: The key of the info that has each step's cost. By default "cost".
        preset: "atari" applies the preprocessing of DQN.
        preset_args: Settings of the preset, such as {"size": 64}.
        pixels: Whether to store a rendered frame beside each observation.
        cameras: The names of MuJoCo cameras whose frames to store beside each observation.
        depth: Whether to store each camera's depth too.
        fast_frames: Whether to draw the cameras without shadows, reflections and anti-aliasing.
        pixel_size: The size of the frames, as "WIDTHxHEIGHT" or one number for a square.
        sim_state: Whether to add MuJoCo's state to the infos.
        strict: Whether a NaN or a value out of bounds is an error instead of a warning.
        max_failures: How many episodes that raise an exception to skip before the run stops.
        policy: "random", "heuristic", "human" to play in the browser, a function or class, or the
            path of a checkpoint or of a folder or glob of them. The policies in a list take turns.
            "AGENT=SPEC" is the policy of one of several agents.
        weights: Each policy's share of the episodes. By default the shares are equal.
        stochastic: Whether to sample from a checkpoint's distribution instead of taking its best
            action.
        squashed: Whether a script or an exported model acts from -1 to 1, so that its actions must
            be scaled to the bounds. With None, a model that looks so is refused.
        epsilon: The probability of replacing an action by a random one.
        action_noise: The standard deviation of Gaussian noise on the actions, as a share of half
            their range.
        action_chunk: For a policy that gives at least this many actions at once, after how many
            steps to ask it again.
        policy_keys: For a LeRobot policy, the part of the observation that goes into each of its
            inputs, where that is not what an export calls by the input's name.
        vecnormalize: The file of a checkpoint's VecNormalize statistics, "none", or a list with one
            for each checkpoint. By default rlrec looks beside the checkpoint.
        trust_checkpoint: Whether a checkpoint may run code when it loads.
        device: Where a checkpoint, a script, or a JAX or PyTorch simulator runs: "cpu", "cuda" or
            "auto". By default "cpu", and "auto" for such a simulator.
        expert: A second policy, whose action in each step is stored in `extras/expert_actions`.
            With "human", you take over from the policy while you hold a key.
        expert_share: The probability that the expert's action is sent in a step.
        expert_when: A function of the observation that is true when the expert is to act. It can
            have the optional parameters of a policy's script.
        expert_options: The expert's own values of such arguments as `squashed` and `stochastic`.
        controls: For a person who plays, a TOML file that says which keys give which actions.
        host: The address on which to serve that person's page. By default only this machine can
            connect.
        port: The port of that page, where 0 is any free one. By default 7532, if that is free.
        filters: Changes to what is stored, in order: names such as "resize:64", or your own
            functions or `Filter`s.
        infos: Whether to store the infos. The policy gets them either way.
        meta: Notes to store with the dataset.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        resume: Whether to continue or extend the run that is at `output`, if there is one.
        allow_changes: Whether a resume may continue with a changed policy or environment, which is
            then listed as a new source.
        overwrite: Whether to replace an existing output, once the new one is complete.
        workers: How many processes record, or "auto" for one on each core.
        num_envs: How many episodes run side by side in each process, for a batched policy or
            simulator.
        episode_timeout: The seconds after which a running episode counts as failed.
        shard: Record only part I of N of the episodes, given as "I/N" or (I, N), counted from 0.
        shards: Write the episodes as this many datasets in the folder `output`.
        store: The format of the shards: "hdf5" (the default on a disk) or "zarr" (the default on
            S3).
        ray: The address of a Ray cluster to record on, or "local" to start one.
        vector: Whether to record the environment's batched (vector) implementation.
        autoreset_mode: "next-step", "same-step" or "disabled", for a batched simulator that does
            not declare its mode.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The recorded dataset.
    """
    if isinstance(start_from, Dataset):
        start_from = _path_of_whole(start_from)
    arguments = locals()
    options = CollectOptions(
        **{each.name: arguments[each.name] for each in options_of(CollectOptions)}
    )
    options = with_stored_environments(options)
    if options.shards:
        from rlrec.recording.workers.shards import run_shards

        run_shards(options, progress)
    elif options.is_played:
        require_packages("A person's page")
        from rlrec.recording.play.plan import PlayPlan

        run_collect(options, progress, PlayPlan)
    else:
        run_collect(options, progress)
    contents = contents_of(output)
    check_cost_keys(contents)
    return Dataset(contents)


def _path_of_whole(dataset: Dataset) -> str:
    """Returns the path from which workers can read a dataset. Raises if it is only a selection."""
    with Dataset(contents_of(dataset.path)) as stored:
        if stored.digest != dataset.digest:
            raise UsageError("start_from takes a stored dataset. Write this one with rlrec.concat.")
    return dataset.path
