"""`--shards`: each worker runs `collect` for a shard at a time, so no row reaches the parent."""

import functools
import os
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from rlrec.base.errors import BusyError, Notify, RlrecError, UsageError, WarnOnce, warn
from rlrec.base.generators import globals_restored
from rlrec.base.progress import Progress
from rlrec.base.wording import listed
from rlrec.datasets.contents import load
from rlrec.datasets.members import datasets_in, has_begun
from rlrec.datasets.provenance import shard_of
from rlrec.options.run import CollectOptions
from rlrec.recording.plan import RunPlan
from rlrec.recording.run import run_collect
from rlrec.recording.workers.pool import WorkerPool, WorkerState
from rlrec.recording.workers.process import Event
from rlrec.recording.workers.worker import Job
from rlrec.stores.kinds import STORES, choose_compression, place_of
from rlrec.stores.place import LocalPlace, Place
from rlrec.writing.output import Output

_NAME = re.compile(r"shard-\d+-of-\d+\.(h5|zarr)")
_REPORTS = 20
"""The most that a worker sends of one shard, however large."""
_REPORT_SECONDS = 1.0
_LOCK_SECONDS = 120
"""How long the lock of a lost node may outlive it, as on NFS."""


class ShardOrder(NamedTuple):
    number: int
    is_retry: bool = False


def run_shards(options: CollectOptions, progress: Progress) -> None:
    folder = place_of(options.output)
    if folder.suffix in STORES or (folder.exists() and not folder.is_folder()):
        raise UsageError(
            f"--shards writes a folder of datasets, which {folder} is not. Name one, as in "
            "-o data, and pick the store with --store."
        )
    count = options.shards or 0
    shards = [_place_of_shard(options, number) for number in range(count)]
    choose_compression(shards[0], options.compression)
    stale = _check_folder(folder, shards, options)
    if options.has_conditions and count > 1:
        warn("Each shard makes attempts of its own, so the digest depends on --shards.")
    notify, reporter = WarnOnce(), _Totals(options, progress)
    try:
        if options.in_workers:
            with globals_restored(), RunPlan(options, notify) as plan:
                own = replace(options, output=folder.resolved().path)
                job = Job.of(plan, own, RunPlan, "")
            if isinstance(folder, LocalPlace):
                os.makedirs(folder.path, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="rlrec-") as scratch:
                _ShardPool(count, reporter, notify).run(job._replace(scratch=scratch, serve=_serve))
        else:
            for number in range(count):
                report = _as_share(functools.partial(reporter.update, number))
                run_collect(
                    _options_of_shard(options, number), report, lambda own, _: RunPlan(own, notify)
                )
                reporter.update(number, 1)
    except BaseException as error:
        if any(map(has_begun, datasets_in(folder))):
            error.__notes__ = [f"The shards so far are kept: {folder} can go on with --resume."]
        raise
    for place in stale:
        with Output(place.path, overwrite=True) as output:  # which refuses what is not rlrec's
            output.work.forget_run()
            output.place.remove()


def _place_of_shard(options: CollectOptions, number: int) -> Place:
    folder = place_of(options.output)
    store = options.store or ("hdf5" if isinstance(folder, LocalPlace) else "zarr")
    return folder / f"shard-{number:05}-of-{options.shards:05}.{'h5' if store == 'hdf5' else store}"


def _options_of_shard(options: CollectOptions, number: int) -> CollectOptions:
    return replace(
        options, output=_place_of_shard(options, number).path, shard=(number, options.shards),  # type: ignore[arg-type]
        shards=None, store=None, workers=None, ray=None,
    )  # fmt: skip


def _check_folder(folder: Place, shards: list[Place], options: CollectOptions) -> list[Place]:
    """Returns the shards of another run, which `overwrite` removes once this one is whole."""
    found = [
        place
        for place, is_partial in datasets_in(folder).items()
        if not is_partial or has_begun(place)
    ]
    if others := [p for p in found if not _NAME.fullmatch(p.path.rpartition("/")[2])]:
        raise RlrecError(
            f"{folder} will be read as one dataset, but it holds others: {listed(others)}. Move "
            "them, or choose another folder."
        )
    stale = sorted(set(found) - set(shards), key=str)
    if not found or options.overwrite:
        return stale
    if not options.resume:
        raise RlrecError(
            f"{folder} holds shards. Add --resume to go on with them, or --overwrite to replace "
            "them."
        )
    earlier = shard_of(load(found[0].path).manifest)
    episodes = options.total_episodes
    # A search has numbers to spare in each shard, so it alone can be extended.
    if stale or (earlier and earlier["episodes"] != episodes and not options.has_conditions):
        raise RlrecError(
            f"Cannot resume {folder} with other --episodes, --shards or --store than at first. "
            f"`rlrec inspect {(stale or found)[0]} --recipe` shows them. To add episodes, record "
            "another folder with another --seed."
        )
    return []


class _Totals:
    """The run's progress, from the share of each shard that is done."""

    def __init__(self, options: CollectOptions, progress: Progress) -> None:
        self._progress, self._shares, self._sum = progress, dict[int, float](), 0.0
        self._episodes, self._count = options.total_episodes or 0, options.shards

    def update(self, number: int, share: float) -> None:
        self._sum += share - self._shares.get(number, 0)
        self._shares[number] = share
        done = round(self._sum * self._episodes / (self._count or 1))
        self._progress("episodes", done, self._episodes)


def _as_share(report: Callable[[float], None]) -> Progress:
    """Finishing a shard counts as the end of its recording."""
    share = 0.0

    def progress(what: str, done: int, total: int) -> None:
        nonlocal share
        share = done / max(total, 1) if what.startswith("episodes") else share
        report(share)

    return progress


class _ShardPool(WorkerPool):
    noun = "shard"

    def __init__(self, count: int, totals: _Totals, notify: Notify) -> None:
        super().__init__(notify)
        self._count, self._next, self._finished, self._totals = count, 0, 0, totals

    @property
    def done(self) -> bool:
        return self._finished == self._count

    @property
    def unassigned(self) -> int:
        return self._count - self._next

    def _next_unit(self, state: WorkerState) -> tuple[dict[int, Any], Any]:
        if self._again:
            order = self._again.pop()._replace(is_retry=True)
        elif self.unassigned:
            order, self._next = ShardOrder(self._next), self._next + 1
        else:
            return {}, None
        return {order.number: order}, order

    def _take(self, state: WorkerState, event: Event) -> None:
        (number,) = state.unit
        if event[0] == "idle":
            state.unit, state.busy_since, self._finished = {}, None, self._finished + 1
        self._totals.update(number, event[1] if event[0] == "progress" else 1)

    def _give_up(self, number: int, reason: str) -> None:
        raise RlrecError(
            f"Shard {number} failed: {reason}. If memory ran out, lower --workers. To skip an "
            "episode that kills its process, add --episode-timeout and --max-failures."
        )


def _serve(job: Job, receive: Callable[[], ShardOrder], send: Callable[..., None]) -> NoReturn:
    folder = place_of(job.options.output)
    if isinstance(folder, LocalPlace) and not folder.is_folder():
        raise RlrecError(f"A node does not see {folder}. Write to a shared disk, or to S3.")
    send("ready", 1)
    while True:
        _record_shard(job, receive(), send)
        send("idle")


def _record_shard(job: Job, order: ShardOrder, send: Callable[..., None]) -> None:
    options = _options_of_shard(job.options, order.number)
    if order.is_retry and not options.overwrite:  # or it might go on from what it should replace
        options = replace(options, resume=True)
    started = reported_at = time.monotonic()
    reported = 0.0

    def report(share: float) -> None:
        nonlocal reported, reported_at
        if share >= reported + 1 / _REPORTS and time.monotonic() > reported_at + _REPORT_SECONDS:
            reported, reported_at = share, time.monotonic()
            send("progress", share)

    while True:
        try:
            return run_collect(options, _as_share(report), job.plan, job.sources)
        except BusyError:
            if not order.is_retry or time.monotonic() > started + _LOCK_SECONDS:
                raise
            time.sleep(1)
