"""Diffusion Policy's replay buffer: flat arrays under `data`, in Zarr format 2."""

import contextlib
from typing import cast

import numpy as np

from rlrec.base.keys import unescape
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.overlay import Added
from rlrec.datasets.provenance import changes_to
from rlrec.formats.diffusion_policy.layout import DATA, ENDS, EPISODE_META, META, TASKS, Details
from rlrec.formats.exchange import PROVENANCE, provenance_of_meta
from rlrec.formats.exporting import demonstrations
from rlrec.formats.exporting.features import (
    ARRAY,
    OTHER,
    Convention,
    Feature,
    features_of,
    in_original_type,
    paths_of,
)
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.tasks import episode_tasks
from rlrec.formats.importing.roles import DONES
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.store import ArraySpec
from rlrec.stores.zarr2 import Zarr2Writer
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, REWARDS, TERMINATEDS, TRUNCATEDS
from rlrec.values.jsontext import from_json
from rlrec.values.numbers import narrowed

_SIGNALS = {REWARDS: "reward", TERMINATEDS: "terminated", TRUNCATEDS: "truncated"}
_CONVENTION = Convention(
    "state", "action", "img", "{}_img", "{}_depth",
    names_a_sole_camera=False, joins_state=True, reserved=tuple(_SIGNALS.values()),
    keeps_origin=True, group=f"{DATA}/",
)  # fmt: skip


def write(job: Job) -> None:
    details = cast(Details, job.origin["details"] if job.origin else {})
    arrays = {_name_of(each): _of_one_width(job, each) for each in features_of(job, _CONVENTION)}
    if details.get("lacks_actions") and not changes_to(job.sources, ACTIONS):
        arrays = {name: each for name, each in arrays.items() if each.paths != [ACTIONS]}
        job.notes.append(
            "The import made the actions of the robots' poses, so they are not stored."
        )
    arrays = _signals(job, details) | arrays
    of_episodes = _episode_arrays(job, details)
    job.keep([columns.TASKS])
    job.leave_out(job.paths(columns.FINAL_OBSERVATIONS))
    view, store = job.view, Zarr2Writer(job.output.building, "zstd", job.output.scratch)
    with ChunkWriter(store) as writer:
        for name, values in of_episodes.items():
            writer.create(name, ArraySpec(values.shape, values.dtype))
            writer.append(name, values)
        constants = job.unanimous(lambda each: each.get("constants", {}))
        for name, (dtype, shape, content) in constants.items():
            if name.startswith(f"{META}/") and ".." not in name and name not in of_episodes:
                values = np.frombuffer(bytes.fromhex(content), dtype).reshape(shape)
                store.write_whole(name, values)
        for name, each in arrays.items():
            writer.create(name, ArraySpec((view.steps, *each.shape), each.dtype))
        paths = list(dict.fromkeys([*paths_of(list(arrays.values())), TERMINATEDS]))
        for first, block in view.step_blocks(paths):
            for name, each in arrays.items():
                writer.append(name, each.rows(block))
            job.report(first + len(block[TERMINATEDS].values))
        writer.finish({PROVENANCE: provenance_of_meta(demonstrations.kept_meta(job))})


def _name_of(feature: Feature) -> str:
    is_meta = feature.is_original and feature.name.startswith(f"{META}/")
    return feature.name if is_meta else f"{DATA}/{feature.name}"


def _of_one_width(job: Job, feature: Feature) -> Feature:
    """Returns text as NumPy's own strings, which Zarr 2 reads without an object codec."""
    if feature.kind != columns.TEXT:
        return feature
    blocks = (feature.rows(block) for _, block in job.view.step_blocks(feature.paths))
    return feature._replace(dtype=np.dtype(f"U{max(1, *(max(map(len, b)) for b in blocks))}"))


def _signals(job: Job, details: Details) -> dict[str, Feature]:
    """Returns the rewards and the end flags. A buffer that came without flags gets none."""
    names = {path: f"{DATA}/{name}" for path, name in _SIGNALS.items()}
    rewards = names.pop(REWARDS)
    flags = details.get("flags", {})
    if job.origin and (flags or not Outcomes.of(job.view).terminated.any()):
        names = {role: name for role, name in flags.items() if ".." not in name}
    if demonstrations.reward_paths(job):
        names[REWARDS] = job.origin["names"].get(REWARDS, rewards) if job.origin else rewards
    signals = {}
    for role, name in names.items():
        path = _add_dones(job, TRUNCATEDS in names) if role == DONES else role
        feature = Feature(name, [path], ARRAY, (), job.view.schema[path].numpy_dtype, OTHER)
        signals[name] = in_original_type(job, feature, name)
    return signals


def _add_dones(job: Job, has_truncations: bool) -> str:
    """Returns the path of a flag for the ends. Alone, such a flag reads as a termination."""
    if not has_truncations:
        return TERMINATEDS
    path, stops = "exported/dones", job.view.offsets[1:]
    job.added[path] = lambda contents: Added(
        contents.view.schema[TERMINATEDS],
        lambda start, stop: columns.Column(np.isin(np.arange(start, stop) + 1, stops)),
    )
    return path


def _episode_arrays(job: Job, details: Details) -> dict[str, np.ndarray]:
    """Returns the arrays under `meta` that have a row for each episode."""
    view = job.view
    arrays = {ENDS: view.offsets[1:]}
    for path in job.paths(EPISODE_META) if job.origin else ():
        values, mask, is_json = view.column(path)
        with contextlib.suppress(ValueError):  # rows of several shapes
            values = np.array(list(map(from_json, values))) if is_json and mask is None else values
        name = "/".join([META, *(str(unescape(part)) for part in path.split("/")[3:])])
        if mask is None and values.dtype != object and ".." not in name:
            arrays[name] = values
            job.used.add(path)
    if any(tasks := episode_tasks(job)):
        arrays[TASKS] = np.array(tasks)
    for name, (dtype, _) in details.get("types", {}).items():
        if name in arrays and (kinds := arrays[name].dtype.kind + np.dtype(dtype).kind) == "US":
            arrays[name] = np.char.encode(arrays[name], "utf-8", "surrogateescape")
        elif name in arrays and not set(kinds) & set("US"):
            cast_back = narrowed(arrays[name], np.dtype(dtype))
            arrays[name] = arrays[name] if cast_back is None else cast_back
    return arrays
