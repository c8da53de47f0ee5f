"""Diffusion Policy's replay buffer: flat arrays under `data`, in Zarr format 2."""

import numpy as np

from rlrec.formats.exchange import PROVENANCE, provenance_of_meta
from rlrec.formats.exporting import demonstrations
from rlrec.formats.exporting.features import ARRAY, Convention, Feature, features_of, paths_of
from rlrec.formats.exporting.job import Job
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.store import ArraySpec
from rlrec.stores.zarr2 import Zarr2Writer
from rlrec.values import columns

ENDS, TASKS = "meta/episode_ends", "meta/task"
_SIGNALS = {
    columns.REWARDS: "reward",
    columns.TERMINATEDS: "terminated",
    columns.TRUNCATEDS: "truncated",
}
_CONVENTION = Convention(
    "state", "action", "img", "{}_img", "{}_depth",
    names_a_sole_camera=False, joins_state=True, reserved=tuple(_SIGNALS.values()),
    has_text=True, group="data/",
)  # fmt: skip


def write(job: Job) -> None:
    features = [_of_one_width(job, each) for each in features_of(job, _CONVENTION)]
    view = job.view
    for path in (*demonstrations.reward_paths(job), columns.TERMINATEDS, columns.TRUNCATEDS):
        features.append(Feature(_SIGNALS[path], [path], ARRAY, (), view.schema[path].numpy_dtype))
    job.keep([columns.TASKS])
    job.leave_out(job.paths(columns.FINAL_OBSERVATIONS))
    of_episodes = {ENDS: view.offsets[1:]}
    if any(tasks := demonstrations.tasks_of(job, are_needed=False)):
        of_episodes[TASKS] = np.array(tasks)
    store = Zarr2Writer(job.output.building, "zstd", job.output.scratch)
    with ChunkWriter(store) as writer:
        for name, values in of_episodes.items():
            writer.create(name, ArraySpec(values.shape, values.dtype))
            writer.append(name, values)
        for each in features:
            writer.create(f"data/{each.name}", ArraySpec((view.steps, *each.shape), each.dtype))
        for first, block in view.step_blocks(paths_of(features)):
            for each in features:
                writer.append(f"data/{each.name}", each.rows(block))
            job.report(first + len(block[columns.TERMINATEDS].values))
        writer.finish({PROVENANCE: provenance_of_meta(demonstrations.kept_meta(job))})


def _of_one_width(job: Job, feature: Feature) -> Feature:
    """Returns text as NumPy's own strings, which Zarr 2 reads without an object codec."""
    if feature.kind != columns.TEXT:
        return feature
    blocks = (feature.rows(block) for _, block in job.view.step_blocks(feature.paths))
    return feature._replace(dtype=np.dtype(f"U{max(1, *(max(map(len, b)) for b in blocks))}"))
