"""Matching the episodes of two datasets that begin alike, so that their luck cancels out."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents
from rlrec.datasets.identity import environment_identity
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.outcomes import episodes_in_statistics
from rlrec.datasets.provenance import canonical
from rlrec.datasets.trims import trimmed_steps
from rlrec.datasets.view import View
from rlrec.options.declare import options_of
from rlrec.options.quality import QualityLimits
from rlrec.options.recipe import Conditions
from rlrec.values.columns import (
    LEAD_INS,
    RESET_OPTIONS,
    SEEDS,
    SOURCES,
    UNFINISHED,
    Column,
    text_array,
)
from rlrec.values.schema import presence


class Matched(NamedTuple):
    """The indices of the episodes by which two datasets are compared."""

    first: np.ndarray
    second: np.ndarray
    why_unpaired: str | None = None
    """None if the episodes at one position share a start. Else both have all finished episodes."""
    left_out: tuple[int, int] = (0, 0)


def match_episodes(first: Contents, second: Contents) -> Matched:
    """Pairs the finished episodes that share a start, if those stand for the two datasets."""
    finished = [
        np.flatnonzero(episodes_in_statistics(each.view.column(UNFINISHED).values))
        for each in (first, second)
    ]
    starts = list(map(_starts, (first, second), finished))
    shared = [start for start in starts[0] if start in starts[1]]
    left_out = len(finished[0]) - len(shared), len(finished[1]) - len(shared)
    chosen = next((each for each in (first, second) if how_chosen(each)), None)
    if not (starts[0] and starts[1]):
        reason = f"{second.place if starts[0] else first.place} has no seeds"
    elif not {start.environment for start in starts[0]} & {s.environment for s in starts[1]}:
        reason = "they differ in their environment, its arguments or a simulator's --num-envs"
    elif not shared:
        reason = "no episodes share a start, as they do if both runs have the same --seed"
    elif 2 * len(shared) < min(map(len, finished)):
        reason = f"they share only {counted(len(shared), 'start')}"
    elif chosen and any(left_out):  # the shared starts would hide what the choice did
        reason = f"the episodes of {chosen.place} were chosen by how they went"
    else:
        paired = (np.array([own[start] for start in shared]) for own in starts)
        return Matched(next(paired), next(paired), None, left_out)
    return Matched(finished[0], finished[1], reason)


class _Start(NamedTuple):
    """All that decides how an episode begins. A batched simulator's seed tells round and lane."""

    environment: str
    seed: int
    details: tuple[object, ...]
    repeat: int = 0
    """How many earlier episodes of the dataset begin in the same way."""


def _resets(contents: Contents) -> tuple[np.ndarray, Column, Sequence[str] | np.ndarray]:
    """Returns each episode's environment, as text, and the seed and the options of its reset."""
    view, environments = contents.view, []
    for source in contents.manifest.sources:
        settings = environment_identity(source["recipe"])
        known = [settings.get(name) for name in ("env", "env_args", "reset_options")]
        environments.append(canonical([*known, recipe_of_source(source).lanes]))
    options = (
        view.column(RESET_OPTIONS).values if RESET_OPTIONS in view.schema else [""] * len(view)
    )
    return text_array(environments)[view.column(SOURCES).values], view.column(SEEDS), options


def reset_groups(contents: Contents) -> np.ndarray:
    """Returns for each episode the index of the first one that came from the same reset.

    Such episodes share their luck, as the branches of one stored episode do.
    """
    groups = np.arange(len(contents.view))
    seeds = contents.view.column(SEEDS) if len(groups) else Column(groups)
    seeded = groups[presence(seeds)]
    if len(np.unique(seeds.values[seeded])) < len(seeded):
        (environments, _, options), firsts = _resets(contents), dict[object, int]()
        for episode in seeded.tolist():
            reset = environments[episode], seeds.values.item(episode), options[episode]
            groups[episode] = firsts.setdefault(reset, episode)
    return groups


def _starts(contents: Contents, episodes: np.ndarray) -> dict[_Start, int]:
    """Returns the index of each of these episodes that has a seed, by its start."""
    view, (environments, seeds, options) = contents.view, _resets(contents)
    lead_ins = list(_lead_in_hashes(view)) or [b""] * len(view)
    found, seen, trimmed = {}, Counter[_Start](), trimmed_steps(view)[0]
    for episode in episodes[presence(seeds)[episodes]].tolist():
        own = options[episode], lead_ins[episode], trimmed.item(episode)
        start = _Start(environments[episode], seeds.values.item(episode), own)
        found[start._replace(repeat=seen[start])] = episode
        seen[start] += 1
    return found


def _lead_in_hashes(view: View) -> Iterator[bytes]:
    """Yields a hash of the actions that led to each episode's start, if the dataset has any."""
    for _, block in view.episode_blocks([LEAD_INS]) if LEAD_INS in view.schema else ():
        for text in block[LEAD_INS].values:
            actions = [action for leg in json.loads(text or "[]") for action in leg["actions"]]
            yield hashlib.sha256(canonical(actions).encode()).digest() if actions else b""


def how_chosen(contents: Contents) -> str | None:
    """Returns a clause on how conditions chose a dataset's episodes, or None if none did."""
    manifest = contents.manifest
    conditions = {each.name for each in (*options_of(Conditions), *options_of(QualityLimits))}
    if manifest.run and (attempts := manifest.run.get("attempts")):
        share = manifest.run["success_rate"]
        return f"the conditions kept {share:.1%} of {counted(attempts, 'attempt')}"
    selections = [each for each in manifest.history if each["command"] == "select"]
    for entry in reversed(selections):
        if entry["options"].keys() & {*conditions, "top", "marks"}:
            given = sum(each["episodes"] for each in entry["inputs"])
            is_last = entry is manifest.history[-1]
            part = f"{len(contents.view) / given:.1%}" if is_last else "some"
            return f"select kept {part} of {counted(given, 'episode')}"
    is_searched = any(recipe_of_source(source).has_conditions for source in manifest.sources)
    return "they were recorded under conditions" if is_searched else None
