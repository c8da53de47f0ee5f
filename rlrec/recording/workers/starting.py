"""Starting the workers of a run, on this machine or on Ray."""

import functools

from rlrec.recording.workers.pool import WorkerPool
from rlrec.recording.workers.worker import Job, WorkerProcess


def run_job(pool: WorkerPool, job: Job) -> None:
    """Does the pool's work in the workers that the job's options ask for, here or on Ray."""
    options = job.options
    if not options.ray:
        pool.run(functools.partial(WorkerProcess, job), options.processes)
        return
    from rlrec.recording.workers.cluster import ray_workers  # fails on Windows

    with ray_workers(job) as (start, cores):
        is_set = isinstance(options.workers, int)
        grows = options.ray != "local" and not is_set
        pool.run(start, int(options.workers or 0) if is_set else cores, grows)
