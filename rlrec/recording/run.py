"""One run of `collect`, from what is already there to a published dataset."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from rlrec.base.errors import DamagedError, RlrecError, UnresumableError, WarnOnce, warn
from rlrec.base.generators import globals_restored
from rlrec.base.private_paths import as_stored
from rlrec.base.types import Progress
from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents
from rlrec.datasets.fingerprints import Traces, latest_sources
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import Settled, series_of
from rlrec.datasets.manifest import Manifest, Run, Source
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.repeats import all_the_same, repeated_episodes
from rlrec.options.run import CollectOptions
from rlrec.options.stored import recipe_to_json
from rlrec.recording.changes import Reference, as_shard, check_instances, sibling_of
from rlrec.recording.driver import Driver
from rlrec.recording.plan import MakePlan, RunPlan
from rlrec.recording.resume import find_earlier_run, is_finished
from rlrec.recording.schedule import Failure, Schedule
from rlrec.recording.search import Search
from rlrec.recording.trials import take_traces
from rlrec.stores.kinds import choose_compression
from rlrec.values.columns import LEAD_INS, SOURCES
from rlrec.writing.head import Head
from rlrec.writing.output import Output
from rlrec.writing.sink import Sink
from rlrec.writing.writer import write_dataset


def run_collect(
    options: CollectOptions,
    progress: Progress,
    make_plan: MakePlan = RunPlan,
    sources: list[Source] | None = None,
    reference: Reference | None = None,
    recording_progress: Progress | None = None,
) -> None:
    """Records the episodes that the output still lacks, and publishes the dataset.

    The last three arguments are for --shards. `sources` replace the manifest's source entries,
    whose paths on a cluster would be those of copies. `reference` gives the fingerprint that all
    shards must match; without it, a shard looks for other shards in its folder.
    `recording_progress` replaces `progress` for the recording, but not for checking or writing.
    """
    output = Output(options.output, options.overwrite, resume=options.resume)
    default_compression = choose_compression(output.name, options.compression)
    # Holding the output writes beside it, and a finished dataset may lie in a read-only folder.
    may_be_finished = options.resume and not output.work.folder.exists() and output.place.exists()

    with globals_restored(), contextlib.ExitStack() as stack:
        if not may_be_finished:
            stack.enter_context(output)
        plan = stack.enter_context(make_plan(options, WarnOnce()))
        check_instances(plan, is_sharded=bool(options.shard and not reference))
        manifest = plan.manifest()
        manifest = replace(manifest, sources=sources or manifest.sources)
        if options.resume and is_finished(output, manifest, plan):
            return
        if may_be_finished:
            stack.enter_context(output)
        resumed = options.resume and find_earlier_run(
            output, manifest, options.overwrite, progress, plan
        )
        manifest, index, head = resumed or (manifest, None, None)
        plan.first_source = len(manifest.sources) - len(latest_sources(manifest.sources))
        if options.shard:
            # Shards that are being replaced one by one are no measure of each other.
            sibling = functools.partial(sibling_of, output.place, manifest)
            reference = reference or ((lambda own: own) if options.overwrite else sibling)
            manifest = as_shard(plan, manifest, reference)
        run = plan.run()
        if (count := len(manifest.sources) - plan.first_source) > (options.episodes or count):
            warn(f"{options.episodes:,} episodes leave some of the {count:,} sources without one.")
        compression = manifest.compression or default_compression
        sink = Sink(output.work, output.scratch, replace(manifest, compression=compression), index)
        with _ready_for_resume(output, sink, manifest):
            with sink:
                index = index or CommitIndex(run)
                schedule = _schedule(index, run, plan, sink, recording_progress or progress)
                traces = _traces_for_workers(plan, manifest, bool(resumed and not schedule.done))
                del resumed, index  # the index grows with the episodes, and is read again later
                if not schedule.done:
                    record(schedule, plan, make_plan, sink, output.scratch, traces)
            plan.close()
            if isinstance(schedule, Search):
                schedule.check_found()
            finish(plan, sink, schedule.outcome(), output, compression, progress, head)


def _traces_for_workers(plan: RunPlan, manifest: Manifest, is_resumed: bool) -> Traces:
    """Returns the summaries of trial episodes that each worker must reproduce.

    They are empty if there are no workers, or if the first worker is to set them.
    """
    if not plan.options.in_workers:
        return {}
    if manifest.run and "traces" in manifest.run:
        return manifest.run["traces"]
    return take_traces(plan) if is_resumed and not plan.options.episode_timeout else {}


def _schedule(
    index: CommitIndex, run: Run, plan: RunPlan, sink: Sink, progress: Progress
) -> Schedule | Search:
    """Returns the object that hands out the episodes that `index` does not yet hold.

    It is a `Search` if the run has conditions or a count for each source, and else a `Schedule`.
    """
    options, on_skip = plan.options, functools.partial(_skip, plan, sink)
    series, failures = series_of(run), options.max_failures
    later = plan.later_in_unit
    if "replays" in run:
        return Schedule(index, series[0], None, None, on_skip, progress, later)
    if "searches" in run or "quotas" in run:
        attempts, note = options.max_attempts, sink.note_search
        return Search(index, series, attempts, failures, on_skip, note, progress, later)
    return Schedule(index, series[0], run["steps"], failures, on_skip, progress, later)


@contextlib.contextmanager
def _ready_for_resume(output: Output, sink: Sink, manifest: Manifest) -> Iterator[None]:
    """Notes on an error that --resume can go on, and marks a failed extension of a dataset."""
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


def _skip(plan: RunPlan, sink: Sink, failure: Failure) -> None:
    """Notes in the journal that an episode failed and is left out, and warns of it."""
    # An error can quote a credential in a way that only its value gives away.
    recipes = [recipe_to_json(setup.recipe) for setup in plan.setups]
    failure = failure._replace(**as_stored({"error": failure.error}, known=recipes))
    sink.skip(failure.to_json())
    if failure.batch is None:
        warn(f"Skipped episode {failure.episode} (seed {failure.seed}): {failure.error}.")
    else:
        skipped = f"Skipped the episodes under way beside episode {failure.batch}"
        plan.notify(skipped, f"{skipped}: {failure.error}.")


def record(
    schedule: Schedule | Search,
    plan: RunPlan,
    make_plan: MakePlan,
    sink: Sink,
    scratch: str,
    traces: Traces,
) -> None:
    """Records the schedule's remaining episodes into `sink`, in workers or in this process."""
    plan.report_steps, plan.tally, plan.commit = schedule.report_steps, schedule.tally, sink.commit
    with contextlib.ExitStack() as stack:
        if isinstance(schedule, Search):
            stack.callback(schedule.note)
        if plan.options.in_workers:
            from rlrec.recording.workers.episodes import record_in_workers

            record_in_workers(schedule, plan, make_plan, sink, scratch, traces)
        else:
            with Driver(plan, scratch, sink.add) as driver:
                driver.record(schedule)
            driver.loop.warn_if_reset_differs()
            driver.loop.warn_if_rebuilding_differs()


def finish(
    plan: RunPlan,
    sink: Sink,
    settled: list[Settled],
    output: Output,
    compression: str,
    progress: Progress,
    head: Head | None,
) -> None:
    """Writes the recorded episodes as the dataset, and warns of signs of a mistake.

    `settled` says which episodes count, and `head` is the dataset that the run extends, if any.
    """
    if not any(each.steps for each in settled):
        output.work.forget_run()
        failures = [failure for each in settled for failure in each.failures]
        if not failures:
            raise RlrecError("This shard has no episode to record. Use fewer shards.")
        raise RlrecError(f"Every episode failed, the last with: {failures[-1]['error']}.")
    contents = _without_unused_sources(plan.finished(sink.settled_contents(settled)))
    if all_the_same(contents.view):
        warn(
            f"All {len(contents.view):,} episodes are the same: neither the environment nor the "
            "policy is random. Add --epsilon, --action-noise or --stochastic."
        )
    elif LEAD_INS in contents.view.schema and (repeats := repeated_episodes(contents.view)):
        warn(
            f"{counted(len(repeats), 'episode')} came out as an earlier one did, since the starts "
            "came round again. Add --epsilon, --action-noise or --stochastic, or record fewer."
        )
    is_cut = any(setup.recipe.end_on_success is not None for setup in plan.setups)
    if is_cut and plan.options.infos and not Outcomes(contents.view).success_path:
        warn("--end-on-success cut nothing: no info, nor any agent's, has is_success or success.")
    write_dataset(contents, output, compression, progress, head)


def _without_unused_sources(contents: Contents) -> Contents:
    """Drops the manifest's last sources if --allow-changes added them and they got no episode.

    The next resume would otherwise take them for the run's own, and find nothing to check.
    """
    sources = contents.manifest.sources
    if "variant" not in sources[-1]:
        return contents
    last_used = contents.view.column(SOURCES).values.max()
    while last_used < len(earlier := sources[: -len(latest_sources(sources))]):
        sources = earlier
    return replace(contents, manifest=replace(contents.manifest, sources=sources))
