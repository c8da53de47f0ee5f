"""Turning a dataset of several agents into a dataset of one of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.tree import KeyPath, is_under, part_at
from rlrec.base.types import Progress
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents, manifest_for_view
from rlrec.datasets.manifest import Source, stored_spaces
from rlrec.datasets.view import View
from rlrec.filters.agents import path_of_agents
from rlrec.filters.chain import FilterChain
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    AGENTS,
    EXTRAS,
    FINAL_OBSERVATIONS,
    INFOS,
    LENGTHS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
    Block,
    Column,
    paths_under,
    rows_of,
)
from rlrec.values.schema import interleaved, presence
from rlrec.values.spaces import members, replace_space
from rlrec.writing.derive import EpisodeBlocks, pieces_of, through_sink

_RESULTS = (REWARDS, TERMINATEDS, TRUNCATEDS)
_BY_AGENT = (ACTIONS, EXTRAS, INFOS, RESET_INFOS)
_OF_THE_TEAM = (
    *_RESULTS, AGENTS, columns.LOG_PROBS, columns.VALUES, columns.RETURNS, columns.FINAL_VALUES,
)  # fmt: skip
_OUTPUTS = {f"{EXTRAS}/{name}": name for name in (columns.LOG_PROBS, columns.VALUES)}


def agent_advice(contents: Contents) -> str:
    """Returns the sentence that tells the user to choose an agent with --agent."""
    return f"Choose one with --agent NAME: {listed(map(str, contents.agents))}."


def as_one_agent(
    contents: Contents, agent: str | int | None, scratch: str, progress: Progress
) -> Contents:
    """Returns the steps in which `agent` acted as a dataset. With None, returns `contents`."""
    if agent is None:
        return contents
    if not contents.agents:
        raise UsageError(f"{contents.place} has only one agent. Drop --agent.")
    known = {str(each): each for each in contents.agents}
    if str(agent) not in known:
        raise UsageError(
            f"There is no agent {agent!r}.{suggest(str(agent), known)} {agent_advice(contents)}"
        )
    key = known[str(agent)]
    names = {each: name for each, (name, _) in (members(contents.action_space) or {}).items()}
    parents = path_of_agents(contents.observation_space, contents.action_space)
    lives = _Lives(contents.view, names[key], list(names.values()), parents)
    if not len(lives.view):
        raise RlrecError(f"{agent} never acts in {contents.place}. {agent_advice(contents)}")
    observed = part_at(contents.observation_space, (*parents, key))
    spaces = (
        replace_space(contents.observation_space, parents, observed),
        part_at(contents.action_space, (key,)),
    )
    manifest = replace(
        manifest_for_view(contents.manifest, lives.view),
        spaces=stored_spaces(*spaces),
        sources=[_of_agent(source, str(agent)) for source in contents.manifest.sources],
        run=None,
    )
    made = through_sink(
        lives.pieces(),
        FilterChain((), *spaces),
        manifest,
        scratch,
        lambda done: progress("steps of the agent read", done, lives.view.steps),
    )
    return replace(contents, view=made.view, manifest=made.manifest)


def _of_agent(source: Source, agent: str) -> Source:
    """Returns a manifest's source entry, marked as holding only one agent's part of each step."""
    changed = {*source.get("transformed", []), OBSERVATIONS, ACTIONS, INFOS, *_RESULTS}
    return source | {"agent": agent, "transformed": sorted(changed)}


class _Lives:
    """One agent's part of a multi-agent dataset, as episodes of its own.

    Each unbroken run of steps in which the agent acted (a life) becomes an episode.
    """

    def __init__(self, whole: View, name: str, names: list[str], parents: KeyPath) -> None:
        self._paths = _own_paths(list(whole.schema), name, names, parents)
        starts, stops, self._terminated, self._truncated = _stretches(whole, name)
        episodes = whole.episodes_at(starts)
        self._is_first = starts == whole.offsets[episodes]
        self._is_last = stops == whole.offsets[episodes + 1]
        view = whole.select(episodes).with_schema({p: whole.schema[p] for p in self._paths})
        starts, stops = starts - whole.offsets[episodes], stops - whole.offsets[episodes]
        self.view = view.stretches(starts, stops)
        self._rows_before = view.stretches(starts - 1, starts)
        self._rows_after = view.stretches(stops, stops + 1)

    def pieces(self) -> Iterator[EpisodeBlocks]:
        """Yields the agent's episodes in blocks, with the columns of a single-agent dataset."""
        step = episode = 0
        for steps, episodes in pieces_of(self.view):
            if steps:
                steps = self._steps(self._renamed(steps), step)
                step += len(steps[REWARDS].values)
            if episodes:
                episodes = self._episodes(self._renamed(episodes), episode)
                episode += len(episodes[LENGTHS].values)
            yield EpisodeBlocks(steps, episodes)

    def _renamed(self, block: Block) -> Block:
        return {self._paths[path]: column for path, column in block.items()}

    def _steps(self, block: Block, first: int) -> Block:
        """Sets the end flags of each life, and the types, in the steps from row `first` on."""
        block[REWARDS] = Column(block[REWARDS].values)  # a reward that was not given is zero
        count, stops = len(block[REWARDS].values), self.view.offsets[1:]
        ending = slice(*stops.searchsorted((first, first + count), "right"))
        for path, flags in (TERMINATEDS, self._terminated), (TRUNCATEDS, self._truncated):
            block[path] = Column(np.zeros(count, bool))
            block[path].values[stops[ending] - 1 - first] = flags[ending]
        for path in block.keys() & _OUTPUTS.values():
            block[path] = block[path]._replace(values=block[path].values.astype(np.float32))
        return _tidied(block)

    def _episodes(self, block: Block, first: int) -> Block:
        """Adapts the episode columns in `block` to the agent's lives, from life `first` on."""
        lives = slice(first, first + len(block[LENGTHS].values))
        block[LENGTHS] = Column(self.view.lengths[lives])
        unfinished = (
            block[columns.UNFINISHED].values & self._is_last[lives] & ~self._terminated[lives]
        )
        block[columns.UNFINISHED] = Column(unfinished)
        # For an agent that came late or left early, the reset info and the final observation lie
        # among the steps of the whole episode.
        for root, of_steps, rows, is_stored in (
            (RESET_INFOS, INFOS, self._rows_before, self._is_first),
            (FINAL_OBSERVATIONS, OBSERVATIONS, self._rows_after, self._is_last),
        ):
            if len(others := np.flatnonzero(~is_stored[lives])):
                paths = [path for path, new in self._paths.items() if is_under(new, of_steps)]
                found = self._renamed(rows.select(first + others).read_steps(0, len(others), paths))
                moved = {p: c.rows(others) for p, c in block.items() if not is_under(p, root)}
                moved |= {root + p.removeprefix(of_steps): column for p, column in found.items()}
                block = interleaved(rows_of(block, is_stored[lives]), moved, ~is_stored[lives])
        return _tidied(block)


def _tidied(block: Block) -> Block:
    """Returns the block without masks that hide nothing, and without infos that no row has."""
    return {
        path: column._replace(mask=None) if presence(column).all() else column
        for path, column in block.items()
        if presence(column).any() or not paths_under([path], *columns.FREE_ROOTS)
    }


def _own_paths(paths: list[str], name: str, names: list[str], parents: KeyPath) -> dict[str, str]:
    """Maps each column that concerns the agent `name` to its path in a dataset of one agent.

    `parents` are the keys that lead to the agents in an observation.
    """
    own = {f"{AGENTS}/{name}/{REWARDS}": REWARDS}
    roots = [
        *_BY_AGENT,
        *("/".join([root, *parents]) for root in (OBSERVATIONS, FINAL_OBSERVATIONS)),
    ]
    for root in roots:
        for path in paths_under(paths, f"{root}/{name}"):
            new = root + path.removeprefix(f"{root}/{name}")
            # Values of no fixed form are one JSON column, which keeps the agent's name.
            own[path] = path if new in columns.FREE_ROOTS else _OUTPUTS.get(new, new)
    of_agents = [f"{root}/{each}" for root in roots for each in names]
    taken = {_info_key(path) for path in own.values()} - {None}
    shared = {}
    for path in paths:
        if not paths_under([path], *of_agents, *_OF_THE_TEAM):
            shared[path] = path
            if _info_key(path) in taken:
                root = INFOS if is_under(path, INFOS) else RESET_INFOS
                shared[path] = f"{root}/shared{path.removeprefix(root)}"
    return own | shared


def _info_key(path: str) -> str | None:
    """Returns the first key in the path of an info or a reset info, or None for other columns."""
    roots = [root for root in (INFOS, RESET_INFOS) if is_under(path, root)]
    return f"{path}/".removeprefix(f"{roots[0]}/").partition("/")[0] if roots else None


def _stretches(view: View, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Finds the unbroken runs of steps in which the agent `name` acted.

    It returns their first rows, their stop rows, and whether each terminated or was truncated.
    """
    action = paths_under(view.schema, f"{ACTIONS}/{name}")[0]
    flags = [f"{AGENTS}/{name}/{each}" for each in (TERMINATEDS, TRUNCATEDS)]
    acted = np.concatenate([presence(block[action]) for _, block in view.step_blocks([action])])
    terminated, truncated = (view.column(path).values for path in flags)
    ended = terminated | truncated
    is_first = np.zeros(view.steps, bool)
    is_first[view.offsets[:-1]] = True
    # A game may go on asking for the actions of an agent that has ended.
    lives = acted & ~(ended & np.roll(ended, 1) & ~is_first)
    goes_on = lives & ~ended & np.roll(lives & ~is_first, -1)
    starts, lasts = np.flatnonzero(lives & ~np.roll(goes_on, 1)), np.flatnonzero(lives & ~goes_on)
    return starts, lasts + 1, terminated[lasts], truncated[lasts] | ~terminated[lasts]
