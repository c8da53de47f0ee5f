"""One run of `collect`, from what is already there to a published dataset."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from rlrec.base.errors import DamagedError, RlrecError, UnresumableError, WarnOnce, warn
from rlrec.base.generators import globals_restored
from rlrec.base.plain import to_plain
from rlrec.base.progress import Progress
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.manifest import Manifest, Run, Shard
from rlrec.datasets.repeats import all_the_same
from rlrec.options.run import CollectOptions, Extent
from rlrec.recording.resume import find_earlier_run, is_finished
from rlrec.recording.scalar.buffer import ScalarBuffer
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import Failure, Schedule
from rlrec.recording.setup import RunSetup
from rlrec.stores.kinds import choose_compression
from rlrec.writing.output import Output
from rlrec.writing.sink import Settled, Sink
from rlrec.writing.writer import write_dataset


def run_collect(options: CollectOptions, progress: Progress) -> None:
    output = Output(options.output, options.overwrite, resume=options.resume)
    run = _run_for(options)
    default_compression = choose_compression(output.name, options.compression)
    # Holding the output writes beside it, and a finished dataset may lie in a read-only folder.
    may_be_finished = options.resume and not output.work.folder.exists() and output.place.exists()

    with globals_restored(), contextlib.ExitStack() as stack:
        if not may_be_finished:
            stack.enter_context(output)
        setup = stack.enter_context(_set_up(options))
        meta, compression = to_plain(options.meta), options.compression
        manifest = Manifest(setup.spaces(), setup.sources(), meta, run, compression=compression)
        if options.resume and is_finished(output, manifest):
            return
        if may_be_finished:
            stack.enter_context(output)

        resumed = find_earlier_run(output, manifest, options.overwrite) if options.resume else None
        manifest, index = resumed or (manifest, None)
        compression = manifest.compression or default_compression
        sink = Sink(output.work, output.scratch, replace(manifest, compression=compression), index)
        with _ready_for_resume(output, sink, manifest):
            with sink:
                on_skip = functools.partial(_skip, sink)
                schedule = Schedule(
                    index or CommitIndex(run["first"]),
                    run["episodes"], run["steps"], options.max_failures, on_skip, progress,
                )  # fmt: skip
                del resumed, index  # it grows with the episodes, and finishing reads it again
                if not schedule.done:
                    record(schedule, setup, sink, options, output.scratch)
            setup.close()
            finish(sink, schedule.outcome(), output, compression, options.processes, progress)


def _run_for(extent: Extent) -> Run:
    if extent.shard is None or extent.episodes is None:
        return Run(first=0, episodes=extent.episodes, steps=extent.steps)
    (index, count), episodes = extent.shard, extent.episodes
    first, stop = episodes * index // count, episodes * (index + 1) // count
    shard = Shard(index=index, count=count, episodes=episodes)
    return Run(first=first, episodes=stop - first, steps=None, shard=shard)


def _set_up(options: CollectOptions) -> RunSetup:
    if options.vector:
        from rlrec.recording.vector.setup import VectorSetup

        return VectorSetup(options, options.num_envs, WarnOnce())
    return RunSetup(options, WarnOnce())


@contextlib.contextmanager
def _ready_for_resume(output: Output, sink: Sink, manifest: Manifest) -> Iterator[None]:
    """Advise --resume where it can help. A failed extension leaves the dataset as it was."""
    try:
        yield
    except BaseException as error:
        if sink.has_begun and output.work.has_episodes():
            if manifest.extends and isinstance(error, Exception):
                with contextlib.suppress(OSError, RlrecError):  # the first error stands
                    output.work.failed.write(b"", output.scratch)
            if not isinstance(error, DamagedError | UnresumableError):
                kept = f"The episodes so far are kept: {output.name} can go on with --resume."
                error.add_note(kept)
        raise


def _skip(sink: Sink, failure: Failure) -> None:
    sink.skip(failure.to_json())
    warn(f"Skipped episode {failure.episode} (seed {failure.seed}): {failure.error}.")


def record(
    schedule: Schedule, setup: RunSetup, sink: Sink, options: CollectOptions, scratch: str
) -> None:
    """Give the sink the episodes that the schedule lacks. The rarer ways are imported late."""
    if options.vector:
        from rlrec.recording.vector.loop import record_vector

        record_vector(schedule, setup, sink, options.strict, scratch)
    elif options.in_workers:
        from rlrec.recording.workers.pool import record_in_workers

        record_in_workers(schedule, setup, sink, options, scratch)
    else:
        encoder, segmenter = setup.encoder(options.strict), setup.segmenter(scratch, sink.add)
        with ScalarBuffer(encoder, segmenter) as buffer:
            loop = ScalarLoop(setup, buffer, options.num_envs)
            loop.run(schedule)
        loop.check_reset()
        loop.probe.check_constructor()


def finish(
    sink: Sink, settled: Settled, output: Output, compression: str, threads: int, progress: Progress
) -> None:
    """Publish the settled episodes, with those of a dataset that the run extends."""
    if not settled.steps:
        output.work.forget_run()
        raise RlrecError(f"Every episode failed, the last with: {settled.failures[-1]['error']}.")
    contents = sink.settled_contents(settled)
    if all_the_same(contents.view):
        warn(
            f"All {len(contents.view):,} episodes are the same: neither the environment nor the "
            "policy is random. Add --epsilon, --action-noise or --stochastic."
        )
    write_dataset(contents, output, compression, threads, progress)
