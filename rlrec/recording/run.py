"""One run of `collect`, from what is already there to a published dataset."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from rlrec.base.errors import RlrecError, warn
from rlrec.base.progress import Progress
from rlrec.datasets.contents import Contents, read_ledger
from rlrec.datasets.journal import Journal
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.output import Output
from rlrec.datasets.repeats import all_the_same
from rlrec.datasets.writer import write_dataset
from rlrec.envs.lookup import find_env
from rlrec.recording.guards import Notices
from rlrec.recording.plan import Failure, Plan
from rlrec.recording.recipe import Recipe, identity
from rlrec.recording.rig import Rig
from rlrec.recording.rollout import Rollout
from rlrec.recording.scale import Scale


def build_rig(recipe: Recipe) -> Rig:
    if recipe.vector:
        from rlrec.recording.vector import VectorRig

        return VectorRig(recipe, Notices())
    return Rig(recipe, Notices())


def record(
    plan: Plan, rig: Any, journal: Journal, scale: Scale, output: Output, manifest: Manifest
) -> None:
    """Commit the episodes that `plan` lacks. The rarer ways are imported late, to start fast."""
    if rig.recipe.vector:
        from rlrec.recording.vector import record_vector

        record_vector(plan, rig, journal, output, manifest, scale.strict)
    elif scale.in_workers:
        _record_in_workers(plan, rig, journal, scale, output.scratch)
    else:
        with rig.packer(output.scratch, journal.append, scale.strict) as packer:
            rollout = Rollout(rig, packer, scale.num_envs)
            rollout.run(plan)
            packer.flush()
            rollout.probe()


def _record_in_workers(plan: Plan, rig: Rig, journal: Journal, scale: Scale, scratch: str) -> None:
    from rlrec.recording.cluster import ray_workers
    from rlrec.recording.pool import Pool
    from rlrec.recording.process import WorkerProcess
    from rlrec.recording.worker import Job

    found = find_env(rig.recipe.environment.env)
    registered = [] if callable(found) or ":" in rig.recipe.environment.env else [found]
    job = Job(rig.recipe, scale, identity(rig.sources()), registered, scratch)
    rig.close()
    local = contextlib.nullcontext((functools.partial(WorkerProcess, job), scale.processes))
    with ray_workers(job) if scale.ray else local as (start, cores):
        count = scale.workers if isinstance(scale.workers, int) else cores
        pool = Pool(plan, journal, start, rig.recipe.seed, rig.notify)
        pool.run(max(1, min(count, plan.unassigned)))


def skip(journal: Journal, failure: Failure) -> None:
    journal.skip(failure.to_json())
    warn(f"Skipped episode {failure.episode} (seed {failure.seed}): {failure.error}.")


def assemble(
    output: Output, manifest: Manifest, plan: Plan, threads: int, progress: Progress
) -> None:
    """Write the journal's episodes, and those of a dataset that it extends, as the output."""
    run: dict[str, Any] = dict(manifest.run or {})
    view = read_ledger(output.place, output.work, manifest).view(plan.settled - run["first"])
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
