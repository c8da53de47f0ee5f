"""The function `replay`, and its checks of the input and of an earlier output."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlrec.base.checks import as_tuple, check_flags
from rlrec.base.code_files import code_hashes
from rlrec.base.errors import RlrecError, UsageError, exits_as_errors, warn
from rlrec.base.loading import name_of
from rlrec.base.private_paths import as_stored
from rlrec.base.types import PathLike, Progress, Spec, silent
from rlrec.base.wording import counted, listed
from rlrec.commands.replay.plan import Replayed, ReplayPlan
from rlrec.datasets.contents import Contents, load
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.manifest import HistoryEntry, recipe_of_source
from rlrec.datasets.privacy import trust_for
from rlrec.datasets.provenance import canonical, history_after, transformed, why_not_rebuilt
from rlrec.datasets.table import StoredTable
from rlrec.envs.batched.making import names_a_functional_env
from rlrec.envs.rebuild import settings_of
from rlrec.filters.chain import runs_user_code
from rlrec.filters.specs import parse_filter
from rlrec.options.recipe import NOT_RENDERED, REPLAY_CHANGES, EnvSettings
from rlrec.options.run import CollectOptions
from rlrec.recording.run import run_collect
from rlrec.stores.kinds import place_of
from rlrec.values.columns import INFOS, OBSERVATIONS, REWARDS, SEEDS
from rlrec.values.schema import presence
from rlrec.writing.derive import without_unused_sources
from rlrec.writing.output import Output

_ENV_COLUMNS = (OBSERVATIONS, REWARDS, INFOS)


@exits_as_errors()
def replay(
    dataset: Input,
    output: PathLike,
    *,
    pixels: bool = False,
    cameras: str | Sequence[str] = (),
    depth: bool = False,
    fast_frames: bool = False,
    pixel_size: str | None = None,
    wrappers: Sequence[Spec] = (),
    sim_state: bool = False,
    filters: Sequence[Spec] = (),
    drop_transforms: bool = False,
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
    workers: int | str | None = None,
    resume: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Records a dataset's episodes again from their seeds and actions, with other settings.

    It stops at the first observation, reward or end flag that differs from the stored one.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        output: The path to write, which ends in .h5, .hdf5 or .zarr.
        pixels: Whether to store a rendered frame beside each observation.
        cameras: The names of MuJoCo cameras whose frames to store beside each observation.
        depth: Whether to store each camera's depth too.
        fast_frames: Whether to draw the cameras without shadows, reflections and anti-aliasing.
        pixel_size: The size of the frames, as "WIDTHxHEIGHT" or one number for a square.
        wrappers: Wrappers to put around the recorded ones. They must pass the actions on unchanged.
        sim_state: Whether to add MuJoCo's state to the infos.
        filters: Changes to what is stored, in order. The dataset's own filters are not applied
            again.
        drop_transforms: Whether to store the environment's own values in columns that `transform`
            had changed.
        trust_code: Whether rlrec may run the Python code that the dataset names, to rebuild its
            environment.
        env_args: The values, by name, of credentials that the environment needs and the dataset
            omits.
        workers: How many processes replay, or "auto" for one on each core.
        resume: Whether to continue a stopped replay at `output`.
        compression: "gzip", "zstd" or "none". By default gzip in HDF5 and zstd in Zarr.
        overwrite: Whether to replace an existing output, once the new one is complete.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The new dataset.
    """
    arguments = locals()
    check_flags(trust_code=trust_code, drop_transforms=drop_transforms)
    contents = without_unused_sources(input_contents(dataset, allow_incomplete))
    _check_replayable(contents, drop_transforms)
    trust = trust_for(contents, trust_code, env_args)
    Output(output, overwrite, [contents], resume=resume)  # raises if it is the input
    recipes = list(map(recipe_of_source, contents.manifest.sources))
    frames = {name: arguments[name] for name in NOT_RENDERED}
    if not (pixels or cameras):  # the dataset's own frames are drawn again, maybe in another size
        frames = {name: given or getattr(recipes[0], name) for name, given in frames.items()}
    changes = EnvSettings(**frames, wrappers=as_tuple(wrappers), sim_state=sim_state)
    for stored in (each for each in contents.manifest.sources if recipe_of_source(each).vector):
        can_draw = changes.renders and names_a_functional_env(
            settings_of(stored["recipe"], trust).env
        )
        if changes.wrappers or changes.sim_state or changes.renders != can_draw:
            raise UsageError(
                f"A batched simulator recorded {contents.place}. A replay can add no wrapper or "
                "--sim-state to one, and frames only to a JAX simulator. Drop them, and record "
                "again with the simulator's own settings, such as ManiSkill's obs_mode=rgb, or "
                "with single environments."
            )
    options = CollectOptions(
        output, compression, overwrite, episodes=len(contents.view), env=recipes[0].env,
        filters=as_tuple(filters), meta=Dataset(contents).meta, workers=workers, num_envs=1,
        resume=resume,
    )  # fmt: skip
    given = {name: getattr(changes, name) for name in REPLAY_CHANGES} | {"filters": options.filters}
    given |= {name: list(map(name_of, each)) for name, each in given.items() if type(each) is tuple}
    given["drop_transforms"] = drop_transforms
    history = history_after(
        "replay", [contents], {name: each or None for name, each in given.items()}
    )
    history[-1]["fingerprint"] = _fingerprint(contents, [*changes.wrappers, *options.filters])
    if resume and place_of(output).exists() and (found := load(output)).complete:
        if _is_made_by(found, history[-1]):
            return Dataset(found)
        if not overwrite:
            raise RlrecError(
                f"{output} is finished, and is no replay of this input as it is now, with these "
                "options and scripts. Choose another output, or replace it with --overwrite."
            )
    earlier = {spec for each in recipes for spec in each.filters}
    built_in = (spec for spec in given["filters"] if not runs_user_code([spec]))
    if dropped := earlier - {*given["filters"], *(parse_filter(spec).spec for spec in built_in)}:
        warn(f"The replay lacks the filters {listed(sorted(dropped))}. --filter adds them.")
    with Dataset(contents):
        contents.view.check(progress)
        plan = functools.partial(ReplayPlan, Replayed(contents, changes, trust, history))
        run_collect(options, progress, plan)
    return Dataset(load(output))


def _check_replayable(contents: Contents, drop_transforms: bool) -> None:
    """Raises if an episode cannot be run again, or if a replay would silently undo a transform."""
    reasons = list(filter(None, map(why_not_rebuilt, contents.manifest.sources)))
    if unseeded := int(np.count_nonzero(~presence(contents.view.column(SEEDS)))):
        reasons.append(f"no seed is stored for {counted(unseeded, 'episode')}")
    if reasons:
        raise RlrecError(f"{contents.place} cannot be replayed: {reasons[0]}. Record it again.")
    changed = {
        path for each in contents.manifest.sources for path in transformed(each, *_ENV_COLUMNS)
    }
    if changed and not drop_transforms:
        raise RlrecError(
            f"A transform changed {listed(sorted(changed))} in {contents.place}, and a replay "
            "would store the environment's own. Add --drop-transforms, and transform the result."
        )


def _fingerprint(contents: Contents, scripts: Sequence[Spec]) -> str:
    """Hashes the input of a replay and the code that it adds, so that a resume notices a change."""
    view, manifest = contents.view, contents.manifest
    stored = [each.manifest.columns for each in view.tables if isinstance(each, StoredTable)]
    checksums = [
        {path: [entry["checksum"], entry.get("mask_checksum")] for path, entry in columns.items()}
        for columns in stored
    ]
    parts = [contents.digest, checksums, manifest.meta, manifest.sources, code_hashes(scripts)]
    return hashlib.sha256(canonical(parts).encode()).hexdigest()


def _is_made_by(found: Contents, entry: HistoryEntry) -> bool:
    """Returns whether the replay in `entry` made a dataset, even if the input has moved."""
    if not found.manifest.history:
        return False
    last, wanted = found.manifest.history[-1], as_stored(entry)
    return all(last.get(key) == wanted[key] for key in ("command", "options", "fingerprint"))
