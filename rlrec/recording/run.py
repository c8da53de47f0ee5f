"""One run of `collect`, from what is already there to a published dataset."""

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
from rlrec.recording.plan import Failure, Plan
from rlrec.recording.rig import Rig
from rlrec.recording.rollout import Rollout
from rlrec.recording.scale import Scale


def record(plan: Plan, rig: Rig, journal: Journal, scale: Scale, scratch: str) -> None:
    """Commit the episodes that `plan` lacks."""
    if rig.recipe.vector:
        from rlrec.recording.vector import record_vector

        record_vector(plan, rig, journal, scale.strict, scratch)
    elif scale.in_workers:
        from rlrec.recording.pool import record_in_workers

        rig.close()
        record_in_workers(plan, rig, journal, scale, scratch)
    else:
        with rig.packer(scratch, journal.append, scale.strict) as packer:
            rollout = Rollout(rig, packer, scale.num_envs)
            rollout.run(plan)
            packer.flush()
            rollout.probe()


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
