"""Filters applied to a stored dataset, whose own statistics `normalize` can therefore use."""

from collections.abc import Sequence
from dataclasses import replace

from rlrec.base.tree import KeyPath, part_at
from rlrec.base.types import Progress, Spec
from rlrec.datasets.contents import Contents, manifest_for_view
from rlrec.datasets.dimensions import measure
from rlrec.datasets.manifest import Source, recipe_of_source, stored_spaces
from rlrec.datasets.provenance import transformed
from rlrec.datasets.trims import trimmed_steps
from rlrec.filters.agents import agents_filtered_by, path_of_agents
from rlrec.filters.chain import FilterChain, naming_the_filter
from rlrec.filters.numeric import Normalize, normalize_spec
from rlrec.filters.specs import ParsedFilter, is_user_filter, parse_filter
from rlrec.values.columns import ACTIONS, INFOS, OBSERVATIONS, REWARDS, SOURCES
from rlrec.values.spaces import map_space
from rlrec.writing.derive import pieces_of, through_sink


def filtered(
    contents: Contents, filters: Sequence[Spec], scratch: str, progress: Progress
) -> Contents:
    """Returns `contents` with `filters` applied, and added to the recipe of each source.

    A `normalize` without statistics gets those of the data, as the filters before it leave it.
    """
    waiting: list[Spec] = []
    for spec in filters:
        with naming_the_filter(spec):
            link = None if is_user_filter(spec) else parse_filter(spec)
        if link and isinstance(link.filter, Normalize) and link.filter.lacks_statistics:
            contents = _applied(contents, waiting, scratch, progress)
            waiting = _normalizing(contents, link, link.filter, progress)
        else:
            waiting.append(spec)
    return _applied(contents, waiting, scratch, progress)


def _normalizing(
    contents: Contents, link: ParsedFilter, normalize: Normalize, progress: Progress
) -> list[str]:
    """Measures the observation arrays that `normalize` selects, and returns a filter for each.

    Each is the text of a `normalize` filter with that array's mean and standard deviation.
    """
    view, space = contents.view, contents.observation_space
    tree = map_space(lambda path, _: path, space, OBSERVATIONS)
    roots: dict[str | None, KeyPath] = {link.agent: ()}
    if contents.agents:
        with naming_the_filter(link.spec):
            agents = agents_filtered_by(link, space, contents.action_space)
        parents = path_of_agents(space, contents.action_space)
        roots = {str(agent): (*parents, agent) for agent in agents} or roots
    chosen: dict[str, tuple[KeyPath, str | None]] = {}
    for agent, root in roots.items():
        with naming_the_filter(link.spec, agent if root else None):
            leaves = normalize.choose(part_at(space, root))
        chosen |= {part_at(tree, root + leaf): (leaf, agent) for leaf in leaves}
    measured = measure(view.with_schema({p: view.schema[p] for p in [*chosen, REWARDS]}), progress)
    specs = []
    for path, (leaf, agent) in chosen.items():
        if path in measured:
            mean, std = (each.reshape(measured[path].shape) for each in measured[path].moments())
            specs.append(normalize_spec(leaf, mean, std, agent))
    return specs


def _applied(contents: Contents, filters: list[Spec], scratch: str, progress: Progress) -> Contents:
    """Returns the dataset with `filters` applied to all its episodes, stored in `scratch`."""
    if not filters:
        return contents
    view = contents.view
    chain = FilterChain(filters, contents.observation_space, contents.action_space)
    at_start, _, _, merged_at_end = trimmed_steps(view)
    trimmed_sources = set(view.column(SOURCES).values[at_start + merged_at_end > 0].tolist())
    manifest = replace(
        manifest_for_view(contents.manifest, view),
        spaces=stored_spaces(chain.observation_space, chain.action_space),
        sources=[
            _with_filters(source, chain, index in trimmed_sources)
            for index, source in enumerate(contents.manifest.sources)
        ],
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


def _with_filters(source: Source, chain: FilterChain, is_trimmed: bool) -> Source:
    """Returns a manifest's source entry with these filters noted, so that a replay applies them."""
    source = source | {"filter_hashes": [*source.get("filter_hashes", []), *chain.user_file_hashes]}
    for link in chain.links:
        changes = link.filter.changes
        # The recipe's filters get the environment's own values, and this one got transformed ones.
        # They also get the steps that were cut off, which this one never saw.
        misses_steps = is_trimmed and (link.filter.stateful or changes & {ACTIONS, REWARDS})
        if misses_steps or transformed(source, *changes - {INFOS}):
            source["transformed"] = sorted({*source.get("transformed", []), *changes})
            source["later_filters"] = [*source.get("later_filters", []), link.spec]
        else:
            filters = [*recipe_of_source(source).filters, link.spec]
            source["recipe"] = source["recipe"] | {"filters": filters}
    return source
