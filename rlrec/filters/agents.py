"""Which of several agents a filter applies to, and where their observations lie."""

import fnmatch
from typing import Any
from urllib.parse import unquote

from rlrec.base.errors import UsageError, suggest
from rlrec.base.tree import KeyPath, part_at, split_key
from rlrec.base.wording import listed
from rlrec.filters.batch_filter import LeafFilter, outline
from rlrec.filters.images import ImageFilter
from rlrec.filters.shapes import Flatten
from rlrec.filters.specs import ParsedFilter
from rlrec.values.spaces import members
from rlrec.values.types import Space

_BESIDE_FRAMES = "state"
"""The key under which `--pixels` puts the environment's own observation."""


def path_of_agents(observation_space: Space, action_space: Space) -> KeyPath:
    """Returns the keys that lead, in an observation, to the dict with a member for each agent."""
    agents, inside = set(members(action_space) or ()), members(observation_space) or {}
    if inside.keys() == agents:
        return ()
    if _BESIDE_FRAMES in inside and set(members(inside[_BESIDE_FRAMES][1]) or ()) == agents:
        return (_BESIDE_FRAMES,)
    raise UsageError(
        f"The observation has no part for each agent: it is {outline(observation_space)}. "
        "Record without the wrapper that joins or renames them."
    )


def spaces_by_agent(
    observation_space: Space, action_space: Space
) -> dict[Any, tuple[Space, Space]]:
    observed = part_at(observation_space, path_of_agents(observation_space, action_space))
    return {
        agent: (observed[agent], own) for agent, (_, own) in (members(action_space) or {}).items()
    }


def frame_spaces(observation_space: Space, action_space: Space) -> dict[Any, Space]:
    """Returns by key the spaces of the frames that `--pixels` adds to a multi-agent observation."""
    if not path_of_agents(observation_space, action_space):
        return {}
    inside = members(observation_space) or {}
    return {key: space for key, (_, space) in inside.items() if key != _BESIDE_FRAMES}


def is_for_frames(link: ParsedFilter, frames: dict[Any, Space]) -> bool:
    """Returns whether a filter applies to the rendered frames, and so to none of the agents."""
    if not frames or link.agent is not None or not isinstance(link.filter, LeafFilter | Flatten):
        return False
    if link.filter.key is None:
        return isinstance(link.filter, ImageFilter)
    return split_key(link.filter.key)[0] in frames


def agents_filtered_by(
    link: ParsedFilter, observation_space: Space, action_space: Space
) -> list[Any]:
    """Returns the agents whose observations, actions or rewards a filter maps."""
    agents = list(members(action_space) or ())
    if link.agent is None:
        is_shared = is_for_frames(link, frame_spaces(observation_space, action_space))
        return [] if is_shared or link.filter.changes == {"infos"} else agents
    if link.filter.changes == {"infos"}:
        raise UsageError("It takes no agent=. To name one agent's info, write AGENT/KEY.")
    name, names = unquote(link.agent), list(map(str, agents))
    chosen = [a for a in agents if str(a) == name or fnmatch.fnmatchcase(str(a), link.agent)]
    if not chosen:
        raise UsageError(
            f"There is no agent {name!r}.{suggest(name, names)} The agents are {listed(names)}."
        )
    return chosen
