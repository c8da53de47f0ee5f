"""D4RL's flat HDF5 file."""

from dataclasses import replace

import numpy as np

from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.formats.exchange import D4RL_NEXT_INFOS, NEXT_OBSERVATIONS, PROVENANCE, provenance
from rlrec.formats.exporting import fit, sim_states
from rlrec.formats.exporting.endings import settle_if_any_final
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.transitions import transition_schema, transitions
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.hdf5 import Hdf5Writer
from rlrec.stores.store import ArraySpec
from rlrec.values.columns import INFOS, JSON, STEP_TASKS, TERMINATEDS, TRUNCATEDS, Column, Schema
from rlrec.values.schema import presence, step_paths

_FLAGS = {TERMINATEDS: "terminals", TRUNCATEDS: "timeouts"}


def write(job: Job) -> None:
    fit.need_one_observation(job)
    fit.need_one_action(job)
    fit.need_scalar_rewards(job)
    has_finals = settle_if_any_final(job)
    if not has_finals:  # as in D4RL's older files, which its readers know
        job.notes.append("No episode has its final observation, so next_observations is left out.")
    contents = job.contents
    view, text_sizes = narrowest_dtypes(
        contents.view, contents.observation_space, contents.action_space
    )
    paths = [path for path in step_paths(view.schema) if path != STEP_TASKS]
    paths += [NEXT_OBSERVATIONS] * has_finals
    schema, names = transition_schema(view), {path: _FLAGS.get(path, path) for path in paths}
    contents = replace(contents, view=view)
    states = _add_states(job, contents, schema, names)
    job.keep([*paths, *map(sim_states.reset_path, states.values())])
    both = 0
    with ChunkWriter(Hdf5Writer(job.output.building, "gzip", job.output.scratch)) as writer:
        for path in names:
            shape, dtype = (view.steps, *schema[path].shape), schema[path].numpy_dtype
            writer.create(names[path], ArraySpec(shape, dtype, *text_sizes.get(path, ())))
            if schema[path].masked:
                writer.create(mask_name(names[path]), ArraySpec((view.steps,), np.dtype(bool)))
        for done, block in transitions(view, paths):
            # D4RL's readers lose a terminal that is also a timeout, and d3rlpy refuses it.
            terminated, truncated = block[TERMINATEDS].values, block[TRUNCATEDS].values
            block[TRUNCATEDS] = Column(truncated & ~terminated)
            both += int(np.count_nonzero(truncated & terminated))
            start = done - len(terminated)
            for key, path in states.items():
                block[key] = sim_states.states_before(contents, path, start, done)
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


def _add_states(
    job: Job, contents: Contents, schema: Schema, names: dict[str, str]
) -> dict[str, str]:
    """Give `qpos` and `qvel` their own observation's row. Returns each new array's info."""
    states = {}
    is_imported = sim_states.imported_sources(contents).all()
    for path in sim_states.state_paths(contents):
        if sim_states.reset_path(path) in schema or not is_imported:
            key = f"before/{path}"
            states[key] = path
            names[key], names[path] = path, D4RL_NEXT_INFOS + path.removeprefix(INFOS)
            schema[key] = schema[path]._replace(masked=sim_states.lacks_some(contents, path))
    if states:
        job.notes.append(
            f"{' and '.join(states.values())} go with the observation of their own row. "
            f"{D4RL_NEXT_INFOS} has them after the step."
        )
    return states
