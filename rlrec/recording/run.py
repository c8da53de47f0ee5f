"""One run of `collect`, from what is already there to a published dataset."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from rlrec.base.errors import RlrecError, warn
from rlrec.base.progress import Progress
from rlrec.datasets.contents import Contents, read_index
from rlrec.datasets.journal.parts import Journal
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.repeats import all_the_same
from rlrec.envs.lookup import find_env
from rlrec.options.run import CollectOptions
from rlrec.recording.guards import Notices
from rlrec.recording.recipe import identity
from rlrec.recording.scalar.loop import ScalarLoop
from rlrec.recording.schedule import Failure, Schedule
from rlrec.recording.setup import RunSetup
from rlrec.writing.output import Output
from rlrec.writing.writer import write_dataset


def build_setup(options: CollectOptions) -> RunSetup:
    if options.vector:
        from rlrec.recording.vector.loop import VectorSetup

        return VectorSetup(options, options.num_envs, Notices())
    return RunSetup(options, Notices())


def record(
    plan: Schedule,
    setup: Any,
    journal: Journal,
    scale: CollectOptions,
    output: Output,
    manifest: Manifest,
) -> None:
    """Commit the episodes that `plan` lacks. The rarer ways are imported late, to start fast."""
    if setup.recipe.vector:
        from rlrec.recording.vector.loop import record_vector

        record_vector(plan, setup, journal, output, manifest, scale.strict)
    elif scale.in_workers:
        _record_in_workers(plan, setup, journal, scale, output.scratch)
    else:
        with setup.packer(output.scratch, journal.append, scale.strict) as packer:
            rollout = ScalarLoop(setup, packer, scale.num_envs)
            rollout.run(plan)
            packer.flush()
            rollout.probe()


def _record_in_workers(
    plan: Schedule, setup: RunSetup, journal: Journal, scale: CollectOptions, scratch: str
) -> None:
    from rlrec.recording.workers.cluster import ray_workers
    from rlrec.recording.workers.pool import Pool
    from rlrec.recording.workers.process import WorkerProcess
    from rlrec.recording.workers.worker import Job

    found = find_env(setup.recipe.env)
    registered = [] if callable(found) or ":" in setup.recipe.env else [found]
    job = Job(replace(scale, output=None, meta={}), identity(setup.sources()), registered, scratch)
    setup.close()
    local = contextlib.nullcontext((functools.partial(WorkerProcess, job), scale.processes))
    with ray_workers(job) if scale.ray else local as (start, cores):
        count = scale.workers if isinstance(scale.workers, int) else cores
        pool = Pool(plan, journal, start, setup.recipe.seed, setup.notify)
        pool.run(max(1, min(count, plan.unassigned)))


def skip(journal: Journal, failure: Failure) -> None:
    journal.skip(failure.to_json())
    warn(f"Skipped episode {failure.episode} (seed {failure.seed}): {failure.error}.")


def assemble(
    output: Output, manifest: Manifest, plan: Schedule, threads: int, progress: Progress
) -> None:
    """Write the journal's episodes, and those of a dataset that it extends, as the output."""
    run: dict[str, Any] = dict(manifest.run or {})
    view = read_index(output.place, output.work, manifest).view(plan.settled - run["first"])
    if not len(view):
        output.work.forget_run()
        raise RlrecError(f"Every episode failed, the last with: {plan.failures[-1]['error']}.")
    if all_the_same(view):
        warn(
            f"All {len(view):,} episodes are the same: neither the environment nor the policy is "
            "random. Add --epsilon, --action-noise or --stochastic."
        )
    run.pop("extends", None)
    contents = Contents(view, replace(manifest, run=run | {"failures": plan.failures}))
    write_dataset(contents, output, manifest.compression or "", threads, progress)
