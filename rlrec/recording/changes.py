"""Checking that all the instances, workers and shards of a run record the same thing."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace

from rlrec.base.errors import RlrecError, UnresumableError
from rlrec.base.wording import listed
from rlrec.datasets.contents import load_store
from rlrec.datasets.fingerprints import Fingerprint, as_variant, edits, first_sources
from rlrec.datasets.identity import recipe_hash
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.members import datasets_in, parent_of
from rlrec.datasets.provenance import shard_of
from rlrec.recording.plan import RunPlan
from rlrec.recording.scalar.probe import FIX_DRAWS, varies_when_built
from rlrec.recording.trials import take_traces
from rlrec.stores.place import Place
from rlrec.writing.sink import Sink

ALLOW_CHANGES = "To go on as a new source, add --allow-changes."
_MOST_SIBLINGS = 8

Reference = Callable[[Fingerprint], Fingerprint]
"""A function from a shard's own fingerprint to the one that all shards of its run must have."""


def check_instances(plan: RunPlan, is_sharded: bool) -> None:
    """Refuses to split a run over workers, shards or a batch if their environments would differ.

    If only the default batch size would have split the run, this sets the plan's batch size to 1.
    """
    options = plan.options
    if not plan.can_be_tried:
        return
    is_split = is_sharded or bool(options.ray) or options.processes > 1
    if is_split and (wrapper := plan.carried_statistics):
        raise RlrecError(
            f"The wrapper {wrapper} would have other statistics in each worker or shard. Record "
            "in one process. Or store raw values, and then use `rlrec transform --filter` with "
            "normalize or scale-rewards."
        )
    if is_split and (problem := plan.why_not_splittable):
        raise RlrecError(f"{problem} Or record in one process.")
    if options.episode_timeout or options.vector or not (is_sharded or plan.batch_size > 1):
        return
    if (varying_setup := next(filter(varies_when_built, plan.setups), None)) is None:
        return
    problem = f"{varying_setup.task.name} is another environment each time that it is built."
    if (options.num_envs or 1) > 1:
        raise RlrecError(f"{problem} {FIX_DRAWS} Or drop --num-envs.")
    if is_split and not options.allow_changes:
        raise RlrecError(f"{problem} {FIX_DRAWS} To make each a source, add --allow-changes.")
    plan.options, plan.batch_size = replace(options, num_envs=1), 1


class Variants:
    """Decides which of the manifest's sources a worker's episodes are credited to.

    A source is an environment with a policy, and a fingerprint describes those that one process has
    built. A worker whose fingerprint differs from the run's gets new sources if `may_add` allows
    it, and otherwise stops the run.
    """

    def __init__(self, own: Fingerprint, first_source: int, sink: Sink, may_add: bool) -> None:
        """`own` is the parent's fingerprint. If it lacks traces, the first worker's are used."""
        self._known, self._sink, self._may_add = [(own, first_source)], sink, may_add

    def first_source_of(self, worker: Fingerprint) -> int:
        """Returns the index of a worker's first source, after adding new sources if it differs."""
        parent, first_source = self._known[0]
        if not parent.traces and not difference_in_one_run(parent, worker):
            self._known[0] = parent._replace(traces=worker.traces), first_source
            return first_source
        for known, first_source in self._known:
            if not difference_in_one_run(known, worker):
                return first_source
        if not self._may_add:
            raise UnresumableError(
                "A worker would not record what the rest of the run does: "
                f"{difference_in_one_run(parent, worker)}. To keep the episodes so far and go on "
                "as a new source, add --resume --allow-changes."
            )
        # The parent's recipe stands, since a worker on a node knows only the paths of copies.
        sources = [
            of_parent | {"versions": of_worker["versions"], "files": of_worker.get("files", {})}
            for of_parent, of_worker in zip(parent.sources, worker.sources)
        ]
        added = as_variant(worker._replace(sources=sources), after=self._sink.sources[-1])
        self._known.append((worker, self._sink.add_sources(added)))
        return self._known[-1][1]


def difference_in_one_run(first: Fingerprint, later: Fingerprint) -> str | None:
    """Describes how two processes differ in their episodes or their files, or returns None."""
    return first.difference(later) or listed(edits(first.sources, later.sources)) or None


def as_shard(plan: RunPlan, manifest: Manifest, reference: Reference) -> Manifest:
    """Adds traces, which are summaries of some trial episodes, to a shard's manifest.

    `reference` gives the fingerprint that all shards of the run must have. If this shard's differs,
    it raises or, with --allow-changes, marks the shard's sources as a separate variant.
    """
    assert manifest.run is not None
    # An episode that may hang runs only in a worker.
    traces = {} if plan.options.episode_timeout else take_traces(plan)
    own, run = Fingerprint(plan.sources(), traces), manifest.run | {"traces": traces}
    wanted = reference(own)
    if "variant" in manifest.sources[-1] or not (difference := wanted.difference(own)):
        return replace(manifest, run=run)
    if not plan.options.allow_changes:
        raise RlrecError(
            f"Shard {run['shard']['index']} would not record what the other shards do: "
            f"{difference}. {ALLOW_CHANGES}"
        )
    run["shard"] = run["shard"] | {"recipe": recipe_hash(wanted.sources)}
    return replace(manifest, run=run, sources=as_variant(own._replace(sources=manifest.sources)))


def sibling_of(output: Place, manifest: Manifest, own: Fingerprint) -> Fingerprint:
    """Returns the fingerprint of a finished shard of this run beside `output`, or else `own`."""
    with contextlib.suppress(OSError):  # a folder can be writable and not readable
        is_partial = datasets_in(parent_of(output))
        finished = (place for place in is_partial if place != output and not is_partial[place])
        for place in itertools.islice(finished, _MOST_SIBLINGS):
            with contextlib.suppress(RlrecError):  # the neighbour may not be an rlrec dataset
                if _are_siblings(other := load_store(place).manifest, manifest):
                    return Fingerprint.of(other)
    return own


def _are_siblings(other: Manifest, own: Manifest) -> bool:
    """Returns whether two manifests are of different shards of the same command."""
    theirs, ours = shard_of(other), shard_of(own)
    if not (theirs and ours) or "variant" in other.sources[0] or theirs["index"] == ours["index"]:
        return False
    recipes = [[s["recipe"] for s in first_sources(each.sources)] for each in (other, own)]
    is_same_size = (theirs["count"], theirs["episodes"]) == (ours["count"], ours["episodes"])
    return is_same_size and recipes[0] == recipes[1]
