"""Filters applied to a stored dataset, whose own statistics `normalize` can therefore use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlrec.base.errors import UsageError
from rlrec.base.progress import Progress
from rlrec.datasets.contents import Contents, unwritten
from rlrec.datasets.dimensions import measure
from rlrec.datasets.manifest import Source, stored_spaces
from rlrec.datasets.provenance import transformed
from rlrec.filters import parts
from rlrec.filters.chain import FilterChain, naming_the_filter
from rlrec.filters.normalize import Normalize, spec_with
from rlrec.filters.specs import is_users, parse_filter
from rlrec.values.columns import INFOS, OBSERVATIONS, REWARDS
from rlrec.values.spaces import map_space
from rlrec.writing.derive import pieces_of, through_sink
from rlrec.writing.one_agent import agent_advice


def filtered(
    contents: Contents, filters: Sequence[Any], scratch: str, progress: Progress
) -> Contents:
    """`contents` with `filters` applied, and added to the recipe of each source."""
    if filters and contents.agents:
        raise UsageError(f"Filters cannot take several agents. {agent_advice(contents)}")
    waiting: list[Any] = []
    for spec in filters:
        with naming_the_filter(spec):
            found = None if is_users(spec) else parse_filter(spec).filter
        if isinstance(found, Normalize) and found.lacks_statistics:
            contents = _applied(contents, waiting, scratch, progress)
            with naming_the_filter(spec):
                chosen = found.choose(contents.observation_space)
            waiting = _normalizing(contents, list(chosen), progress)
        else:
            waiting.append(spec)
    return _applied(contents, waiting, scratch, progress)


def _normalizing(contents: Contents, leaves: list[parts.Path], progress: Progress) -> list[str]:
    """A filter for each of those leaves, with its statistics."""
    view, tree = contents.view, map_space(lambda p, _: p, contents.observation_space, OBSERVATIONS)
    paths = [parts.part_at(tree, leaf) for leaf in leaves]
    measured = measure(view.with_schema({p: view.schema[p] for p in [*paths, REWARDS]}), progress)
    return [
        spec_with(leaf, *(each.reshape(measured[path].shape) for each in measured[path].moments()))
        for leaf, path in zip(leaves, paths)
        if path in measured
    ]


def _applied(contents: Contents, filters: list[Any], scratch: str, progress: Progress) -> Contents:
    if not filters:
        return contents
    view = contents.view
    chain = FilterChain(filters, contents.observation_space, contents.action_space)
    manifest = replace(
        unwritten(contents.manifest, view),
        spaces=stored_spaces(chain.observation_space, chain.action_space),
        sources=[_with_filters(source, chain) for source in contents.manifest.sources],
        run=None,
    )
    made = through_sink(
        pieces_of(view),
        chain,
        manifest,
        scratch,
        lambda done: progress("steps filtered", done, view.steps),
    )
    return replace(contents, view=made.view, manifest=made.manifest)


def _with_filters(source: Source, chain: FilterChain) -> Source:
    source = source | {"filter_hashes": [*source.get("filter_hashes", []), *chain.hashes]}
    for link in chain.links:
        recipe, changes = source["recipe"], link.filter.changes
        # In the recipe, it would be given the environment's values and not those that it was.
        if transformed(source, *changes - {INFOS}):
            source["transformed"] = sorted({*source["transformed"], *changes})
            source["later_filters"] = [*source.get("later_filters", []), link.spec]
        else:
            source["recipe"] = recipe | {"filters": [*recipe.get("filters", []), link.spec]}
    return source
