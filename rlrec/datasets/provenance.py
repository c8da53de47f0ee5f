"""What a dataset that is made of others remembers of them."""

import json
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rlrec.base.plain import to_plain
from rlrec.base.types import Json, Keywords
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import (
    HistoryEntry,
    HistoryInput,
    Manifest,
    Shard,
    SkippedEpisode,
    Source,
    recipe_of_source,
)
from rlrec.datasets.old_versions import has_doubtful_frame_rate
from rlrec.envs.rebuild import Trust, frame_rate_from_env
from rlrec.filters.chain import runs_user_code
from rlrec.filters.specs import parse_filter
from rlrec.values.columns import ACTIONS, paths_under

Item = TypeVar("Item")


def history_after(
    command: str, inputs: Sequence[Contents], options: Keywords
) -> list[HistoryEntry]:
    """Returns the inputs' histories, followed by an entry for this command and its options."""
    if not all(each.complete for each in inputs):
        options = options | {"allow_incomplete": True}
    entry = HistoryEntry(
        command=command,
        options=to_plain({name: value for name, value in options.items() if value is not None}),
        inputs=[_describe(part) for each in inputs for part in each.parts or [each]],
    )
    return [*distinct(each for contents in inputs for each in contents.manifest.history), entry]


def _describe(contents: Contents) -> HistoryInput:
    """Returns an input dataset's entry in a history: its path, digest, size and notes."""
    manifest, count = contents.manifest, len(contents.view)
    described = HistoryInput(path=str(contents.place), digest=manifest.digest, episodes=count)
    if shard := shard_of(manifest):
        described["shard"] = shard
    if manifest.failures:
        described["failures"] = manifest.failures
    if manifest.meta:
        described["meta"] = manifest.meta
    return described


def shard_of(manifest: Manifest) -> Shard | None:
    """Returns which shard of a run a dataset is, even after `concat` has copied it, or None."""
    if manifest.run is not None:
        return manifest.run.get("shard")
    last = manifest.history[-1] if manifest.history else None
    if not last or last["command"] != "concat" or len(last["inputs"]) != 1:
        return None
    (only,) = last["inputs"]
    return only.get("shard") if only["episodes"] == manifest.episodes else None


def skipped_episodes(manifest: Manifest) -> list[SkippedEpisode]:
    """Returns the episodes that failed in any run behind a dataset, numbered as in that run."""
    inputs = [each for entry in manifest.history for each in entry["inputs"]]
    earlier = [failure for each in inputs for failure in each.get("failures", [])]
    return distinct([*earlier, *manifest.failures])


def filters_changing(source: Source, what: str) -> list[str]:
    """Returns the specs of a source's filters that change `what`, such as "rewards"."""
    return specs_changing(recipe_of_source(source).filters, what)


def specs_changing(specs: Iterable[str], what: str) -> list[str]:
    """Returns the filter specs that change `what`, such as "rewards".

    The user's own filters are not loaded to find out, so they all count.
    """
    return [s for s in specs if runs_user_code([s]) or what in parse_filter(s).filter.changes]


def transformed(source: Source, *roots: str) -> list[str]:
    """Returns the columns under `roots` that were changed after a source was recorded."""
    return paths_under(source.get("transformed", []), *roots)


def why_not_rebuilt(source: Source) -> str | None:
    """Returns why the episodes of a manifest's source cannot be run again, or None if they can."""
    if not recipe_of_source(source).env:
        return "the dataset does not say how to make the environment"
    if not source.get("repeatable", True):
        return "the simulator does not repeat its episodes"
    if "agent" in source:
        return "it holds the actions of only one of the agents"
    if "every" in source:
        return f"--every kept only one step in {source['every']}"
    if transformed(source, ACTIONS):
        return "a transform changed the actions"
    if source.get("relabelled"):
        return "it holds an expert's actions in place of those that were taken"
    return None


def transformer_of(source: Source) -> str:
    """Returns, for a message, what changed a source's columns after they were recorded."""
    return "the choice of one agent" if "agent" in source else "a transform"


def what_was_transformed(sources: Iterable[Source], *roots: str) -> str:
    """Returns text such as "A transform changed rewards" for the columns under `roots`, or ""."""
    changed = [(each, path) for each in sources for path in transformed(each, *roots)]
    causes = " and ".join(sorted({transformer_of(source) for source, _ in changed}))
    paths = listed(sorted({path for _, path in changed}))
    return f"{causes.capitalize()} changed {paths}" if changed else ""


def changes_to(sources: Iterable[Source], what: str) -> list[str]:
    """Returns the names of the filters and transforms that have changed `what` in any source."""
    found = set()
    for source in sources:
        found.update(filters_changing(source, what))
        if transformed(source, what):
            found.add(transformer_of(source))
    return sorted(found)


def canonical(value: Json) -> str:
    """Returns JSON text that is equal for equal values, whatever the order of their keys."""
    return json.dumps(value, sort_keys=True)


def distinct(values: Iterable[Item]) -> list[Item]:
    """Returns JSON values without repeats, in their order."""
    return list({canonical(value): value for value in values}.values())


def rate_from_env(source: Source, trust: Trust) -> float | None:
    """Builds a source's environment, and returns the frame rate of the steps that are stored."""
    rate = frame_rate_from_env(source["recipe"], trust)
    return rate and rate / source.get("every", 1)


def stored_frame_rate(source: Source, trust: Trust) -> float | None:
    """Returns a source's frame rate, in steps per second, or None if it cannot be known.

    If an earlier release may have stored a wrong rate, the environment is built and asked.
    """
    if "fps" not in source or not has_doubtful_frame_rate(source):
        return source.get("fps")
    try:
        return rate_from_env(source, trust)
    except Exception:  # the environment's own code may raise anything
        return None
