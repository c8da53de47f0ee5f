"""Workers on Ray. Each actor starts the same process as a local run does, and relays for it."""

import contextlib
import functools
import io
import logging
import os
import queue
import signal
import site
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.threads import usable_cpus
from rlrec.base.version import __version__
from rlrec.datasets.journal.segment import Segment
from rlrec.recording.workers.pool import Event, Worker
from rlrec.recording.workers.shipping import NodeFiles, pack, remove_unused, rooted
from rlrec.recording.workers.worker import Job, WorkerProcess

_CLEAN_UP_SECONDS = 10
# The variables that say where S3 is. Credentials are each node's own.
_PASSED_ON = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_DEFAULT_REGION", "AWS_REGION")
KEEP_TO_THIS_MACHINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With its reports off Ray still sends one, to say so. This is no address, so it cannot.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
}


class Relay:
    """A Ray actor that runs a worker process on a node, and relays its events and its orders."""

    def __init__(
        self, version: str, files: NodeFiles, pickled_job: bytes, variables: dict[str, str]
    ) -> None:
        os.environ.update(variables)
        if version != __version__:
            raise RlrecError(f"A node has rlrec {__version__}. Install {version} on all of them.")
        root = files.hold()
        job: Job = cloudpickle.loads(pickled_job)
        job = job._replace(options=rooted(job.options, root), scratch=tempfile.mkdtemp(dir=root))
        path = [root + folder for folder in files.import_folders] + sys.path
        self._worker = WorkerProcess(job, root + files.working_folder, path)
        self._events: queue.Queue[Event] = queue.Queue(maxsize=16)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for event in self._worker.events():
            if event[0] == "segment":
                with event[1].payload as payload:
                    payload.seek(0)
                    event = ("segment", event[1].header, payload.read())
            self._events.put(event)

    def next_event(self) -> Event:
        return self._events.get()

    def assign(self, work: object) -> None:
        self._worker.assign(work)

    def stop(self) -> None:
        self._worker.stop()


class RayWorker:
    """The parent's handle on a worker that runs behind a `Relay` actor on a Ray node."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor, self._placed = ray, actor, False

    def events(self) -> Iterator[Event]:
        try:
            while (event := self._ray.get(self._actor.next_event.remote()))[0] != "died":
                self._placed = True
                is_segment = event[0] == "segment"
                yield ("segment", Segment(event[1], io.BytesIO(event[2]))) if is_segment else event
            yield event
        except self._ray.exceptions.RayError as error:
            yield "died", how_it_died(error, self._ray.exceptions)
        finally:
            self.kill()

    def assign(self, work: object) -> None:
        self._actor.assign.remote(work)

    def stop(self) -> None:
        if self._placed:
            self._actor.stop.remote()
        else:  # the actor is still waiting for a free core
            self.kill()

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)


def how_it_died(error: Exception, kinds: Any) -> str | None:
    """Returns why a Ray worker died, or None if it was lost with its node or process.

    It raises if another worker would do no better.
    """
    if isinstance(error, kinds.OutOfMemoryError | MemoryError):
        return "its node ran out of memory"
    reason = str(error).strip().splitlines()[-1]
    if getattr(error, "actor_init_failed", False):
        raise RlrecError(f"A Ray node could not start a worker: {reason}") from error
    if isinstance(error, kinds.RayActorError | kinds.ObjectLostError | kinds.NodeDiedError):
        return None
    raise RlrecError(f"Ray failed with {type(error).__name__}: {reason}") from error


@contextlib.contextmanager
def ray_workers(job: Job) -> Iterator[tuple[Callable[[], Worker], int]]:
    """Connects to Ray, and gives a function that starts a worker and the cluster's core count."""
    address = job.options.ray or ""
    if address == "local":
        os.environ.update(KEEP_TO_THIS_MACHINE | os.environ)
    ray = require("ray", "--ray")
    shipped, recipe = pack(job.options)
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    variables |= {"HOME": os.path.expanduser("~")} if address == "local" else {}
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            is_own = address == "local"
            with _home_without_a_cloud(job.scratch) if is_own else contextlib.nullcontext():
                _connect(ray, address)
            stack.callback(ray.shutdown)
        stack.callback(_remove_files_from_nodes, ray)
        # Spread out, so that losing one node does not stop every worker.
        relay = ray.remote(num_cpus=1, scheduling_strategy="SPREAD", max_concurrency=2)(Relay)
        fetch = functools.partial(_fetch, ray.put(shipped.files))
        files = NodeFiles(uuid.uuid4().hex, fetch, shipped.working_folder, shipped.import_folders)
        arguments = __version__, files, cloudpickle.dumps(job._replace(options=recipe)), variables
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
        yield lambda: RayWorker(ray, relay.remote(*arguments)), cores


def _fetch(reference: object) -> dict[str, bytes]:
    """Returns the job's files, by path, from Ray's object store."""
    return dict(require("ray", "--ray").get(reference))


def _remove_files_from_nodes(ray: Any) -> None:
    """Has each node delete the job's files. What this misses, the next job removes."""
    strategies = require("ray.util.scheduling_strategies", "--ray")
    remove = ray.remote(num_cpus=0, max_retries=0)(remove_unused)
    with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
        nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        on_each = (strategies.NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
        tasks = [
            remove.options(scheduling_strategy=each).remote(_CLEAN_UP_SECONDS / 5)
            for each in on_each
        ]
        if tasks:
            ray.wait(tasks, num_returns=len(tasks), timeout=_CLEAN_UP_SECONDS)


@contextlib.contextmanager
def _home_without_a_cloud(folder: str) -> Iterator[None]:
    """Points HOME at a folder whose config file stops a local Ray from querying cloud services.

    Without that file Ray asks metadata services where it runs, even with its usage reports off.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    home, os.environ["HOME"] = os.path.expanduser("~"), folder
    try:
        yield
    finally:
        os.environ["HOME"] = home


def _connect(ray: Any, address: str) -> None:
    own = {"include_dashboard": False, "num_cpus": usable_cpus()} if address == "local" else {}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, **own)
    except Exception as error:
        raise RlrecError(
            f"Cannot reach Ray at {address}: {describe_error(error)} "
            "On a node of the cluster give the head's HOST:PORT, and elsewhere ray://HOST:10001. "
            "--ray local starts one."
        ) from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray puts in its own, which exits at once
