"""D4RL's flat HDF5 file."""

from dataclasses import replace

import h5py
import numpy as np

from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents
from rlrec.datasets.costs import COSTS, episode_costs, with_costs
from rlrec.datasets.manifest import mask_name
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.view import View
from rlrec.formats import exchange
from rlrec.formats.exporting import aligned, fit
from rlrec.formats.exporting.endings import settle_if_any_final
from rlrec.formats.exporting.features import reward_dtype
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import transition_schema, transitions
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.hdf5 import Hdf5Writer
from rlrec.stores.store import ArraySpec
from rlrec.values import columns
from rlrec.values.columns import REWARDS, Column, ColumnType, Schema, paths_under
from rlrec.values.schema import presence, step_paths

_FLAGS = {columns.TERMINATEDS: "terminals", columns.TRUNCATEDS: "timeouts"}


def write(job: Job) -> None:
    """Exports the dataset as D4RL's HDF5 file, with a row for each transition."""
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
    paths = [path for path in step_paths(view.schema) if path != columns.STEP_TASKS]
    if has_finals:
        paths.append(exchange.NEXT_OBSERVATIONS)
    schema, names = transition_schema(view), {path: _FLAGS.get(path, path) for path in paths}
    contents = replace(contents, view=view)
    states = _add_states(job, contents, schema, names)
    job.report_left_out([*paths, *map(aligned.reset_path, states.values())])
    if job.origin:
        _name_as_imported(job, schema, names)
    costs = _add_costs(job, schema, names)
    # In a file of D4RL's, no flag marks where the recording stopped.
    ends_unfinished = job.origin and view.column(columns.UNFINISHED).values[-1]
    at_limit = 0
    with ChunkWriter(Hdf5Writer(job.output.building, "gzip", job.output.scratch)) as writer:
        for path in names:
            shape, dtype = (view.steps, *schema[path].shape), schema[path].numpy_dtype
            writer.create(names[path], ArraySpec(shape, dtype, *text_sizes.get(path, ())))
            if schema[path].masked:
                writer.create(mask_name(names[path]), ArraySpec((view.steps,), np.dtype(bool)))
        for done, block in transitions(view, paths):
            # D4RL's readers lose a terminal that is also a timeout, and d3rlpy refuses it.
            terminated = block[columns.TERMINATEDS].values
            truncated = block[columns.TRUNCATEDS].values
            if not job.origin:
                block[columns.TRUNCATEDS] = Column(truncated & ~terminated)
                at_limit += int(np.count_nonzero(truncated & terminated))
            elif ends_unfinished and done == view.steps:
                block[columns.TRUNCATEDS] = Column(np.append(truncated[:-1], False))
            start = done - len(terminated)
            for key, path in states.items():
                block[key] = aligned.states_before(contents, path, start, done)
            if costs is not None:
                block |= costs.read_steps(start, done, [COSTS])
            for path, name in names.items():
                writer.append(name, block[path].values.astype(schema[path].numpy_dtype, copy=False))
                if schema[path].masked:
                    writer.append(mask_name(name), presence(block[path]))
            job.report(done)
        as_json = [name for path, name in names.items() if schema[path].dtype == columns.JSON]
        writer.finish({exchange.PROVENANCE: exchange.provenance(contents, as_json)})
    if job.origin:
        _write_single_values(job)
    if at_limit:
        job.notes.append(
            f"Terminated at the time limit, and so not timeouts: {counted(at_limit, 'episode')}."
        )


def _name_as_imported(job: Job, schema: Schema, names: dict[str, str]) -> None:
    """Restores the array names and the rewards' dtype of a dataset imported from D4RL's format.

    `names` maps each column to its array's name. It and `schema` are changed in place.
    """
    for path in paths_under(list(names), columns.EXTRAS, columns.INFOS):
        name = job.imported_names.get(path, path)
        if names[path].startswith(exchange.D4RL_NEXT_INFOS):
            if schema[path].masked:  # the file never had the state after an episode's last step
                del names[path]
        elif name == _FLAGS[columns.TERMINATEDS] and not schema[path].masked:  # goal flags
            names[path] = names.pop(columns.TERMINATEDS)
        elif name not in names.values():
            names[path] = name
    schema[REWARDS] = schema[REWARDS]._replace(dtype=reward_dtype(job).name)


def _add_costs(job: Job, schema: Schema, names: dict[str, str]) -> View | None:
    """Plans DSRL's array `costs` if every step has a cost, and returns the view that has it."""
    contents = job.contents.with_cost_key(job.options.cost_key)
    imported = next((path for path, name in names.items() if name == COSTS), None)
    if (imported and not contents.cost_key) or (sums := episode_costs(contents)) is None:
        return None
    if np.isnan(sums).any():
        job.notes.append("Some steps have no cost, so costs is left out.")
        return None
    if imported:
        names[imported] = imported
    schema[COSTS], names[COSTS] = ColumnType("float64"), COSTS
    return with_costs(contents)


def _write_single_values(job: Job) -> None:
    """Writes back the single values, such as metadata/algorithm, that the import put in `meta`."""
    with h5py.File(job.path, "a", locking=False) as file:
        for name in job.imported_details.get(exchange.SINGLE_VALUES, ()):
            value = job.contents.manifest.meta.get(name.removeprefix("metadata/"))
            if isinstance(value, str | int | float) and name not in file:
                file[name] = value


def _add_states(
    job: Job, contents: Contents, schema: Schema, names: dict[str, str]
) -> dict[str, str]:
    """Plans an array for each part of the simulator's state as it was before the step.

    Each gets a new key in `schema` (its type) and `names` (its name in the file), and the state
    after the step moves to `next_infos`. Returns `{new key: the info that it is made from}`.
    """
    states = {}
    is_imported = aligned.imported_sources(contents).all()
    for path in aligned.state_paths(contents):
        if aligned.reset_path(path) in schema or not is_imported:
            key = f"before/{path}"
            states[key] = path
            names[key] = path
            names[path] = exchange.D4RL_NEXT_INFOS + path.removeprefix(columns.INFOS)
            schema[key] = schema[path]._replace(masked=aligned.lacks_some(contents, path))
    if states:
        job.notes.append(
            f"{' and '.join(states.values())} go with the observation of their own row. "
            f"{exchange.D4RL_NEXT_INFOS} has them after the step."
        )
    return states
