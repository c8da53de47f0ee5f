"""D4RL's flat HDF5 file."""

import numpy as np

from rlrec.base.wording import counted
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.formats.exchange import NEXT_OBSERVATIONS, PROVENANCE, provenance
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.endings import lacks_final, settle_endings
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.transitions import transition_schema, transitions
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.hdf5 import Hdf5Writer
from rlrec.stores.store import ArraySpec
from rlrec.values.columns import JSON, TERMINATEDS, TRUNCATEDS, Column
from rlrec.values.schema import presence, step_paths

_FLAGS = {TERMINATEDS: "terminals", TRUNCATEDS: "timeouts"}


def write(job: Job) -> None:
    fit.need_one_observation(job)
    fit.need_one_action(job)
    fit.need_scalar_rewards(job)
    has_finals = not lacks_final(job.view).all()
    if has_finals:
        settle_endings(job)
    else:  # as in D4RL's older files, which its readers know
        job.notes.append("No episode has its final observation, so next_observations is left out.")
    contents = job.contents
    view, text_sizes = narrowest_dtypes(
        contents.view, contents.observation_space, contents.action_space
    )
    paths = step_paths(view.schema) + [NEXT_OBSERVATIONS] * has_finals
    job.keep(paths)
    schema, names = transition_schema(view), {path: _FLAGS.get(path, path) for path in paths}
    both = 0
    with ChunkWriter(Hdf5Writer(job.output.building, "gzip", job.output.scratch)) as writer:
        for path in paths:
            shape, dtype = (view.steps, *schema[path].shape), schema[path].numpy_dtype
            writer.create(names[path], ArraySpec(shape, dtype, *text_sizes.get(path, ())))
            if schema[path].masked:
                writer.create(mask_name(names[path]), ArraySpec((view.steps,), np.dtype(bool)))
        for done, block in transitions(view, paths):
            # D4RL's readers lose a terminal that is also a timeout, and d3rlpy refuses it.
            terminated, truncated = block[TERMINATEDS].values, block[TRUNCATEDS].values
            block[TRUNCATEDS] = Column(truncated & ~terminated)
            both += int(np.count_nonzero(truncated & terminated))
            for path, column in block.items():
                writer.append(names[path], column.values)
                if schema[path].masked:
                    writer.append(mask_name(names[path]), presence(column))
            job.report(done)
        as_json = [names[path] for path in paths if schema[path].dtype == JSON]
        writer.finish({PROVENANCE: provenance(contents, as_json)})
    if both:
        job.notes.append(
            f"Terminated at the time limit, and so not timeouts: {counted(both, 'episode')}."
        )
