"""`--shards`: each worker runs `collect` for a shard at a time, so no row reaches the parent."""

import contextlib
import functools
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from rlrec.base.errors import BusyError, Notify, RlrecError, UsageError, WarnOnce, warn
from rlrec.base.generators import globals_restored
from rlrec.base.types import Progress, silent
from rlrec.base.wording import listed
from rlrec.datasets.contents import load
from rlrec.datasets.fingerprints import Fingerprint, edits
from rlrec.datasets.manifest import Source
from rlrec.datasets.members import SHARD_NAME
from rlrec.datasets.provenance import shard_of
from rlrec.options.run import CollectOptions, ShardNumber
from rlrec.recording.changes import Reference, check_instances
from rlrec.recording.plan import RunPlan
from rlrec.recording.resume import is_finished, needs_new_source, read_earlier
from rlrec.recording.run import run_collect
from rlrec.recording.workers.pool import Event, WorkerPool, WorkerState
from rlrec.recording.workers.starting import run_job
from rlrec.recording.workers.worker import Job
from rlrec.stores.kinds import STORES, choose_compression, place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.writing.output import Output
from rlrec.writing.shard_folder import ShardFolder, shards_in

_REPORTS = 20
"""The most progress reports that a worker sends for one shard."""
_REPORT_SECONDS = 1.0
_LOCK_SECONDS = 120
"""How long the lock of a lost node may outlive it, as on NFS."""


class ShardOrder(NamedTuple):
    """A message that tells a worker which shard to record."""

    number: int
    is_retry: bool = False


class _Remaining(NamedTuple):
    """The shards that are still to be recorded."""

    folder: Place
    """The folder to record into: the output, or a hidden one while its shards are replaced."""
    numbers: list[int]
    reference: Fingerprint | None = None
    is_afresh: bool = False


def run_shards(options: CollectOptions, progress: Progress) -> None:
    """Records the shards that the folder still lacks, in this process or in workers."""
    folder = place_of(options.output)
    if folder.suffix in STORES or (folder.exists() and not folder.is_folder()):
        raise UsageError(
            f"--shards writes a folder of datasets, which {folder} is not. Name one, as in "
            "-o data, and pick the store with --store."
        )
    choose_compression(_place_of_shard(options, 0), options.compression)
    notify, output = WarnOnce(), ShardFolder(folder)
    # Holding the folder writes to it, and a finished one may be read-only.
    may_be_finished = options.resume and folder.exists() and not output.work.folder.exists()
    with globals_restored(), contextlib.ExitStack() as stack:
        if not may_be_finished:
            stack.enter_context(output)
        with RunPlan(options, notify) as plan:
            check_instances(plan, is_sharded=True)
            remaining = _remaining(output, plan)
            if may_be_finished:
                if not remaining.numbers:
                    return
                stack.enter_context(output)
            own = replace(plan.options, output=remaining.folder.path, resume=True, overwrite=False)
            job = Job.of(plan, own, RunPlan, "")
        if remaining.is_afresh:
            output.work.new.remove()
        if options.has_conditions and options.shards != 1:
            warn("Each shard makes attempts of its own, so the digest depends on --shards.")
        try:
            _record(job, remaining, _Totals(options, remaining.numbers, progress), notify)
        except BaseException as error:
            if shards_in(remaining.folder):
                error.__notes__ = [f"The shards so far are kept: {folder} can go on with --resume."]
            raise
        if remaining.folder != folder:
            output.publish([_name_of_shard(options, each) for each in range(options.shards or 0)])


def _remaining(output: ShardFolder, plan: RunPlan) -> _Remaining:
    """Returns the shards left to record, given what the folder holds. It writes nothing."""
    options, folder, new = plan.options, output.place, output.work.new
    found, numbers = shards_in(folder), list(range(options.shards or 0))
    if others := [p for p in found if not SHARD_NAME.fullmatch(p.path.rpartition("/")[2])]:
        raise RlrecError(
            f"{folder} will be read as one dataset, but it holds others: {listed(others)}. Move "
            "them, or choose another folder."
        )
    latest = new if shards_in(new) else folder
    if latest == folder and not found:
        return _Remaining(folder, numbers)
    if not (options.resume or options.overwrite):
        raise RlrecError(
            f"{folder} holds shards. Add --resume to go on with them, or --overwrite to replace "
            "them."
        )
    if options.resume:
        try:
            return _resumed(latest, plan)
        except RlrecError:
            if not options.overwrite:
                raise
    output.check_replaceable()
    return _Remaining(new, numbers, is_afresh=True)


def _resumed(folder: Place, plan: RunPlan) -> _Remaining:
    """Returns the shards that an earlier run left to do. Raises if this run cannot continue it."""
    options, stored = replace(plan.options, output=folder.path), shards_in(folder)
    count, wanted = options.shards or 0, plan.manifest()
    places = {_place_of_shard(options, number): number for number in range(count)}
    stale, shard = (
        [p for p in stored if p not in places],
        shard_of(load(stored[0].path).manifest),
    )
    # A search has numbers to spare in each shard, so it alone can be extended.
    is_resized = shard and shard["episodes"] != options.total_episodes
    if stale or (is_resized and not options.has_conditions):
        raise RlrecError(
            f"Cannot resume {folder} with other --episodes, --shards or --store than at first. "
            f"`rlrec inspect {(stale or stored)[0]} --recipe` shows them. To add episodes, record "
            "another folder with another --seed."
        )
    reference = None
    for place in stored:
        output = Output(place.path, resume=True)
        shard_manifest = replace(wanted, run=plan.run(ShardNumber(places[place], count)))
        is_whole = is_finished(output, shard_manifest, plan, reruns=False)
        # The shards were all checked against each other, so running one again tells for them all.
        if not (is_whole and reference):
            earlier = read_earlier(output, shard_manifest, options.allow_changes)
            if earlier and not reference and "variant" not in earlier.manifest.sources[0]:
                is_changed = needs_new_source(output, earlier, shard_manifest, plan)
                reference = Fingerprint.of(earlier.manifest)._replace(is_outdated=is_changed)
        if is_whole:
            del places[place]
    return _Remaining(folder, list(places.values()), reference=reference)


def _record(job: Job, remaining: _Remaining, totals: "_Totals", notify: Notify) -> None:
    """Records the remaining shards, one after another in this process, or else in workers."""
    reference = _FirstShard(job.sources, remaining.reference)
    if not job.options.in_workers:
        for number in remaining.numbers:
            run_collect(
                _options_of_shard(job.options, number),
                silent,
                lambda own, _: RunPlan(own, notify),
                reference=reference,
                recording_progress=functools.partial(totals.report, number),
            )
            totals.update(number, 1)
    elif remaining.numbers:
        if isinstance(folder := remaining.folder.resolved(), LocalPlace):
            os.makedirs(folder.path, exist_ok=True)
        options = replace(job.options, output=folder.path)
        with tempfile.TemporaryDirectory(prefix="rlrec-") as scratch:
            pool = _ShardPool(remaining.numbers, reference, totals, notify)
            run_job(pool, job._replace(options=options, scratch=scratch, serve=_serve))


class _FirstShard:
    """Gives the fingerprint that all shards must match, to show that they record the same thing.

    It is that of the earlier run's shards if there are any, and else that of the first new shard.
    """

    def __init__(self, sources: list[Source], earlier: Fingerprint | None) -> None:
        self._reference = earlier or Fingerprint(sources, {})

    def __call__(self, own: Fingerprint) -> Fingerprint:
        """Returns the fingerprint to match. The first shard that fits it supplies its traces."""
        if not (self._reference.traces or self._reference.difference(own)):
            self._reference = self._reference._replace(traces=own.traces)
        return self._reference


def _name_of_shard(options: CollectOptions, number: int) -> str:
    is_local = isinstance(place_of(options.output), LocalPlace)
    store = options.store or ("hdf5" if is_local else "zarr")
    return f"shard-{number:05}-of-{options.shards:05}.{'h5' if store == 'hdf5' else store}"


def _place_of_shard(options: CollectOptions, number: int) -> Place:
    return place_of(options.output) / _name_of_shard(options, number)


def _options_of_shard(options: CollectOptions, number: int) -> CollectOptions:
    """Returns the options with which one process records only shard `number`."""
    return replace(
        options, output=_place_of_shard(options, number).path, shard=(number, options.shards),  # type: ignore[arg-type]
        shards=None, store=None, workers=None, ray=None,
    )  # fmt: skip


class _Totals:
    """Reports the run's progress, from the fraction (share) of each shard that is done."""

    def __init__(self, options: CollectOptions, remaining: list[int], progress: Progress) -> None:
        self._progress, self._shares = progress, dict[int, float]()
        self._sum = float((options.shards or 0) - len(remaining))
        self._episodes, self._count = options.total_episodes or 0, options.shards

    def report(self, number: int, what: str, done: int, total: int) -> None:
        self.update(number, done / max(total, 1))

    def update(self, number: int, share: float) -> None:
        self._sum += share - self._shares.get(number, 0)
        self._shares[number] = share
        done = round(self._sum * self._episodes / (self._count or 1))
        self._progress("episodes", done, self._episodes)


class _ShardPool(WorkerPool):
    """A pool that gives each worker one shard at a time. A worker's `work` holds that shard."""

    noun = "shard"

    def __init__(
        self, numbers: list[int], reference: Reference, totals: _Totals, notify: Notify
    ) -> None:
        super().__init__(notify)
        self._waiting, self._unfinished = deque(numbers), len(numbers)
        self._reference, self._totals = reference, totals

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def unassigned(self) -> int:
        return len(self._waiting)

    def _next_work(self, state: WorkerState) -> tuple[dict[int, Any], Any]:
        """Returns a worker's next shard by number, and its order. A dead worker's goes first."""
        if self._to_redo:
            order = self._to_redo.popitem()[1]._replace(is_retry=True)
        elif self.unassigned:
            order = ShardOrder(self._waiting.popleft())
        else:
            return {}, None
        return {order.number: order}, order

    def _handle_work_event(self, state: WorkerState, event: Event) -> None:
        """Answers a worker's request for the run's fingerprint, or notes its progress."""
        (number,) = state.work
        if event[0] == "fingerprint":
            state.worker.assign(self._reference(event[1]))
            return
        if event[0] == "idle":
            state.work, state.busy_since, self._unfinished = {}, None, self._unfinished - 1
        self._totals.update(number, event[1] if event[0] == "progress" else 1)

    def _give_up(self, number: int, assignment: ShardOrder, reason: str) -> None:
        raise RlrecError(
            f"Shard {number} failed: {reason}. If memory ran out, lower --workers. To skip an "
            "episode that kills its process, add --episode-timeout and --max-failures."
        )


def _serve(job: Job, receive: Callable[[], Any], send: Callable[..., None]) -> NoReturn:
    """Runs a worker, which records each shard that the parent sends it."""
    folder = place_of(job.options.output)
    if isinstance(folder, LocalPlace) and not folder.is_folder():
        raise RlrecError(f"A node does not see {folder}. Write to a shared disk, or to S3.")
    known: list[Fingerprint] = []

    def reference(own: Fingerprint) -> Fingerprint:
        """Returns the run's fingerprint, for which it asks the parent once."""
        if edited := edits(job.sources, own.sources):
            raise RlrecError(f"Since the run began, {listed(edited)}.")
        if not known:
            send("fingerprint", own)
            known.append(receive())
        return known[0]

    send("ready", 1)
    while True:
        _record_shard(job, receive(), reference, send)
        send("idle")


def _record_shard(
    job: Job, order: ShardOrder, reference: Reference, send: Callable[..., None]
) -> None:
    """Records one shard. A retry waits for the lock that the lost worker may still hold."""
    options = _options_of_shard(job.options, order.number)
    started = reported_at = time.monotonic()
    reported = 0.0

    def report(what: str, done: int, total: int) -> None:
        nonlocal reported, reported_at
        share = done / max(total, 1)
        if share >= reported + 1 / _REPORTS and time.monotonic() > reported_at + _REPORT_SECONDS:
            reported, reported_at = share, time.monotonic()
            send("progress", share)

    while True:
        try:
            return run_collect(options, silent, job.plan, job.sources, reference, report)
        except BusyError:
            if not order.is_retry or time.monotonic() > started + _LOCK_SECONDS:
                raise
            time.sleep(1)
