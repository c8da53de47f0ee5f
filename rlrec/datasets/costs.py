"""The costs of a dataset's steps and episodes, which safe RL keeps beside the rewards."""

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.old_versions import has_unsummed_costs
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.view import View
from rlrec.envs.costs import COST
from rlrec.values.columns import EXTRAS, INFOS, SOURCES, Column, ColumnType, paths_under
from rlrec.values.schema import presence

COSTS = "costs"
_IMPORTED_COSTS = f"{EXTRAS}/{COSTS}"
"""Where an import puts the array `costs`, which DSRL's files have."""


def with_costs(contents: Contents) -> View | None:
    """Returns the episodes with a column `costs`, or None if the dataset has no costs.

    A step whose cost is not known has NaN, so that nobody takes it for a safe one.
    """
    view = contents.view
    paths = [_path_of(contents, source) for source in contents.manifest.sources]
    if not (stored := cost_paths(contents)):
        if contents.cost_key is not None:
            keys = [path.partition("/")[2] for path in paths_under(view.schema, INFOS)]
            raise UsageError(
                f"{contents.place} has no info {contents.cost_key!r} with a number for each step. "
                f"Check --cost-key.{suggest(contents.cost_key, keys)}"
            )
        return None
    is_for = {path: np.array([each == path for each in paths]) for path in stored}
    sources = view.column(SOURCES).values

    def read(start: int, stop: int) -> Column:
        costs, own = (
            np.full(stop - start, np.nan),
            sources[view.episodes_at(np.arange(start, stop))],
        )
        for path, column in view.read_steps(start, stop, stored).items():
            np.copyto(costs, column.values.reshape(-1), where=is_for[path][own] & presence(column))
        return Column(costs)

    return with_columns(view, {COSTS: Added(ColumnType("float64"), read)})


def cost_paths(contents: Contents) -> list[str]:
    """Returns the columns that have the costs of some source."""
    paths = (_path_of(contents, source) for source in contents.manifest.sources)
    return list(dict.fromkeys(filter(None, paths)))


def _path_of(contents: Contents, source: Source) -> str | None:
    """Returns the column that has a source's costs, or None if none has."""
    recipe, asked, schema = recipe_of_source(source), contents.cost_key, contents.view.schema
    recorded = recipe.cost_key or COST
    if recipe.action_repeat > 1 and (has_unsummed_costs(source) or asked not in (None, recorded)):
        if asked is None:
            return None
        raise UsageError(
            f"With --action-repeat, {contents.place} has only the last step's {asked!r} of each "
            f"repeat, and not their sum. Record it again with --cost-key {asked}."
        )
    paths = [f"{INFOS}/{asked or recorded}"]
    if source["policy"]["kind"] == "imported":
        paths.insert(0, f"{EXTRAS}/{asked}" if asked else _IMPORTED_COSTS)
    numbers = (path for path in paths if path in schema and not schema[path].is_text)
    return next((path for path in numbers if schema[path].shape in ((), (1,))), None)


def check_cost_keys(contents: Contents) -> None:
    """Raises if a source that has episodes was recorded with a --cost-key that gave no costs."""
    for index, source in enumerate(contents.manifest.sources):
        key = source["recipe"].get("cost_key")
        if key and not _path_of(contents, source) and index in contents.view.column(SOURCES).values:
            raise RlrecError(
                f"{contents.place} is recorded, but has no costs, since no info {key!r} was a "
                "number. Check --cost-key, and record it again with --overwrite."
            )


def episode_costs(contents: Contents) -> np.ndarray | None:
    """Returns each episode's sum of costs, or None if the dataset has no costs."""
    if (view := with_costs(contents)) is None:
        return None
    sums = np.zeros(len(view))
    for first, block in view.step_blocks([COSTS]):
        costs = block[COSTS].values
        np.add.at(sums, view.episodes_at(first + np.arange(len(costs))), costs)  # in their order
    return sums


def known_costs(contents: Contents, flag: str) -> np.ndarray:
    """Returns each episode's sum of costs, or refuses `flag` if a step's cost is not known."""
    sums, name = episode_costs(contents), contents.place or "the run"
    if sums is None or np.isnan(sums).any():
        lack = "reports no costs" if sums is None else "lacks the cost of some steps"
        advice = "Name the info that has it with --cost-key. Every step must have that info."
        if any(map(has_unsummed_costs, contents.manifest.sources)):
            advice = "Before 0.3, rlrec did not sum them under --action-repeat. Record it again."
        raise UsageError(f"{flag} compares costs, and {name} {lack}. {advice}")
    return sums
