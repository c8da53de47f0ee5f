"""Telling whether two recordings came from the same environment and the same policy.

An episode depends on its number alone. So if it comes out differently when it is run again,
something has changed, whether that is a file of weights, a module or a map drawn at random.
"""

import base64
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlrec.base.wording import listed
from rlrec.datasets.manifest import Manifest, Source
from rlrec.datasets.provenance import canonical, distinct
from rlrec.datasets.view import View
from rlrec.stores.codecs import crc32
from rlrec.values import columns
from rlrec.values.columns import paths_under

Traces = dict[str, str]
"""A short numeric summary of each trial episode, by the episode's number as text.

A trace has, for each of the episode's first steps, one float for each of `PARTS`. The float sums up
some columns, and moves only a little if they do. It is kept as Base64, since the traces of a
thousand shards are slow to read as JSON numbers.
"""
PARTS = {
    "the environment gives another observation": (columns.OBSERVATIONS,),
    "the policy acts differently": (
        columns.ACTIONS, columns.LOG_PROBS, columns.VALUES, columns.EXPERT_ACTIONS,
    ),
    "the environment gives another reward or end": (columns.REWARDS, columns.TERMINATEDS),
}  # fmt: skip
_NO_GAP, _ROUNDING, _GROWN_ROUNDING = 1e-12, 1e-4, 1e-2
_STEPS_OF_GROWTH = 4
"""For how many steps two episodes must stay close after a rounding difference between them."""
_LEAST_IMAGE_SIDE, _IMAGE_VALUES, _IMAGE_WEIGHT = 32, 4096, 0.01


class Divergence(NamedTuple):
    """Where an episode first differs from an earlier run of it by more than rounding."""

    number: str
    step: int
    what: str


def trace_of(view: View, episode: int, steps: int, ignored: Sequence[str]) -> str:
    """Returns an episode's trace: a few numbers for each of its first `steps`, as Base64.

    The numbers sum up the observation, the action, and the reward and end, so that two runs of the
    episode can be compared. The columns under `ignored` are left out.
    """
    start, length = int(view.offsets[episode]), int(view.lengths[episode])
    trace = np.zeros((min(steps, length), len(PARTS)))
    for part, roots in enumerate(PARTS.values()):
        paths = [p for p in paths_under(view.schema, *roots) if not paths_under([p], *ignored)]
        for first, block in view.step_blocks(paths, start, start + len(trace)):
            for path in sorted(block):
                summed = _summed(path, block[path].values)
                trace[first - start :][: len(summed), part] += summed
    if len(trace) == length:  # a cut by a budget of steps is not the environment's doing
        ending = view.read_steps(start + length - 1, start + length, [columns.TRUNCATEDS])
        ending |= view.read_episodes(episode, episode + 1, [columns.UNFINISHED])
        is_truncated, is_cut = (bool(column.values[0]) for column in ending.values())
        trace[-1, -1] += is_truncated and not is_cut
    return base64.b64encode(trace.astype("<f8").tobytes()).decode()


def _summed(path: str, values: np.ndarray) -> np.ndarray:
    """Returns a weighted sum of each row, scaled so that differences above 1 count relatively."""
    if values.dtype == object:
        return np.array([crc32(text.encode()) % 1000 for text in values], float)
    rows = values.reshape(len(values), -1)
    weight = max(1, rows.shape[1]) ** -0.5
    if sum(side >= _LEAST_IMAGE_SIDE for side in values.shape[1:]) >= 2:
        # Rounding in a renderer changes some pixels entirely, so only a gross change counts.
        rows = rows[:, :: rows.shape[1] // _IMAGE_VALUES | 1]
        weight = _IMAGE_WEIGHT / rows.shape[1]
    elif values.dtype == np.float16:
        weight *= _ROUNDING / np.finfo(np.float16).eps.item() / 2
    spread = 0.5 + np.random.PCG64(crc32(path.encode())).random_raw(rows.shape[1]) / 2.0**64
    scaled = np.nan_to_num(np.arcsinh(rows.real.astype(np.float64)), nan=7, posinf=800, neginf=-800)
    return np.asarray((scaled * (weight * spread)).sum(axis=1))


def divergences(earlier: Traces, later: Traces, is_exact: bool = False) -> Iterator[Divergence]:
    """Yields where each episode first differs between two runs, by more than rounding.

    The runs are given as traces, which are numeric summaries of each step by episode number. With
    `is_exact`, rounding counts as a difference too.
    """
    for number in filter(later.__contains__, earlier):
        one, other = (
            np.frombuffer(base64.b64decode(each[number]), "<f8") for each in (earlier, later)
        )
        gaps = np.abs(one[: len(other)] - other[: len(one)])
        if not len(differing := np.flatnonzero(gaps > _NO_GAP)):
            continue
        limits = np.repeat([_ROUNDING] + [_GROWN_ROUNDING] * _STEPS_OF_GROWTH, len(PARTS))
        following = gaps[differing[0] :][: len(limits)]
        too_far = np.flatnonzero(following > (0 if is_exact else limits[: len(following)]))
        if len(too_far):
            step, part = divmod(int(differing[0] + too_far[0]), len(PARTS))
            yield Divergence(number, step, list(PARTS)[part])


class Fingerprint(NamedTuple):
    """What one process records with, for telling whether another would record the same.

    `sources` describe its environments and policies, and `traces` sum up some trial episodes.
    """

    sources: list[Source]
    traces: Traces
    is_outdated: bool = False
    """Whether it is already known that new episodes would not match these traces."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Fingerprint":
        """Returns the fingerprint of a shard. It has no traces if an earlier release wrote it."""
        traces = manifest.run.get("traces", {}) if manifest.run else {}
        return cls(first_sources(manifest.sources), traces)

    def difference(self, later: "Fingerprint") -> str | None:
        """Describes how `later` differs from this fingerprint, or returns None if it does not."""
        if found := next(policy_or_opengl_changes(self.sources, later.sources), None):
            return found
        if divergence := next(divergences(self.traces, later.traces), None):
            return divergence.what + causes(self.sources, later.sources)
        return "its episodes come out differently" if self.is_outdated else None


def policy_or_opengl_changes(before: Sequence[Source], now: Sequence[Source]) -> Iterator[str]:
    """Describes each policy file or OpenGL library that differs between two lists of sources."""
    for earlier, later in zip(before, now):
        policies = (
            [each["policy"], *each["policy"].get("experts", ())] for each in (earlier, later)
        )
        for old, new in zip(*policies):
            if old.get("hash") and new.get("hash") and old["hash"] != new["hash"]:
                yield f"the files of the policy {old['name']} differ"
        drawn = earlier["versions"].get("opengl"), later["versions"].get("opengl")
        if all(drawn) and drawn[0] != drawn[1]:
            yield f"frames are drawn with {drawn[1]} in place of {drawn[0]}, as MUJOCO_GL sets it"


def edits(before: Sequence[Source], now: Sequence[Source]) -> list[str]:
    """Describes each of the user's files whose hash differs between two lists of sources."""
    found = []
    for earlier, later in zip(before, now):
        names = _differing(earlier.get("files", {}), later.get("files", {}))
        found += [f"{name} was edited" for name in names]
        for key, owner in (("env_hashes", "environment"), ("filter_hashes", "filters")):
            if not names and earlier.get(key, later.get(key)) != later.get(key):
                found.append(f"a file of the {owner} was edited")
    return distinct(found)


def upgrades(before: Sequence[Source], now: Sequence[Source]) -> list[str]:
    """Describes each package whose version differs between two lists of sources."""
    return distinct(
        f"{name} went from {earlier['versions'][name]} to {later['versions'][name]}"
        for earlier, later in zip(before, now)
        for name in _differing(earlier["versions"], later["versions"])
    )


def causes(before: Sequence[Source], now: Sequence[Source]) -> str:
    """Returns, in brackets for a message, the known or likely causes of a change in episodes."""
    edited, upgraded = edits(before, now), upgrades(before, now)
    if edited:
        return f" ({listed([*edited, *upgraded])})"
    otherwise = listed(upgraded) or "it draws random numbers when it is built"
    return f" (a file that it loads may have changed, or {otherwise})"


def _differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return [name for name, value in first.items() if second.get(name, value) != value]


def as_variant(fingerprint: Fingerprint, after: Source | None = None) -> list[Source]:
    """Returns a fingerprint's sources with a `variant` hash, which sets them apart from others.

    The hash covers the fingerprint's traces, and the variant of the source that they come `after`.
    """
    mark = canonical([fingerprint.traces, after and after.get("variant")])
    variant = hashlib.sha256(mark.encode()).hexdigest()[:16]
    return [source | {"variant": variant} for source in fingerprint.sources]


def first_sources(sources: Sequence[Source]) -> list[Source]:
    """Returns the sources that a run began with, before --allow-changes added any."""
    variant = sources[0].get("variant")
    return list(itertools.takewhile(lambda source: source.get("variant") == variant, sources))


def latest_sources(sources: Sequence[Source]) -> list[Source]:
    """Returns the sources that --allow-changes added last, or all of them if it added none."""
    return first_sources(sources[::-1])[::-1]
