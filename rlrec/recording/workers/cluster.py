"""Workers on Ray. Each actor starts the same process as a local run does, and relays for it."""

import contextlib
import io
import logging
import os
import queue
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from rlrec.base.cpus import usable_cpus
from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.version import __version__
from rlrec.datasets.journal.segment import Segment
from rlrec.recording.schedule import Assignment
from rlrec.recording.workers.process import Event, Worker, WorkerProcess
from rlrec.recording.workers.shipping import ShippedFiles, pack
from rlrec.recording.workers.worker import Job

_POLL_SECONDS = 0.2
KEEP_TO_THIS_MACHINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With its reports off Ray still sends one, to say so. This is no address, so it cannot.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
}


class Relay:
    """Lives on a node of the cluster."""

    def __init__(
        self, version: str, shipped: ShippedFiles, pickled_job: bytes, variables: dict[str, str]
    ) -> None:
        os.environ.update(variables)
        if version != __version__:
            raise RlrecError(f"A node has rlrec {__version__}. Install {version} on all of them.")
        self._root = root = tempfile.mkdtemp(prefix="rlrec-")
        job: Job = cloudpickle.loads(pickled_job)
        job = job._replace(options=shipped.unpack(root, job.options), scratch=root)
        path = [root + folder for folder in shipped.import_folders] + sys.path
        self._worker = WorkerProcess(job, root + shipped.working_folder, path)
        self._events: queue.Queue[Event] = queue.Queue(maxsize=16)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for event in self._worker.events():
            if event[0] == "segment":
                with event[1].payload as payload:
                    payload.seek(0)
                    event = ("segment", event[1].header, payload.read())
            elif event[0] == "died":
                shutil.rmtree(self._root, ignore_errors=True)
            self._events.put(event)

    def exchange(self, order: list[Assignment] | str | None) -> Event | None:
        """Pass on a unit or "stop", and wait a moment for the worker's next event."""
        if isinstance(order, list):
            self._worker.assign(order)
        elif order:
            self._worker.stop()
        with contextlib.suppress(queue.Empty):
            return self._events.get(timeout=_POLL_SECONDS)
        return None


class RayWorker:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        self._orders: queue.SimpleQueue[list[Assignment] | str] = queue.SimpleQueue()
        self._placed = False

    def events(self) -> Iterator[Event]:
        idle = False
        try:
            while True:
                order = self._orders.get() if idle or not self._orders.empty() else None
                event = self._ray.get(self._actor.exchange.remote(order))
                self._placed, idle = True, bool(event) and event[0] in ("ready", "idle")
                if event and event[0] == "segment":
                    yield "segment", Segment(event[1], io.BytesIO(event[2]))
                elif event:
                    yield event
                    if event[0] == "died":
                        return
        except self._ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                reason = str(error).strip().splitlines()[-1]
                raise RlrecError(f"A Ray node could not start a worker: {reason}") from error
            yield "died", None
        finally:
            self.kill()

    def assign(self, unit: list[Assignment]) -> None:
        self._orders.put(unit)

    def stop(self) -> None:
        self._orders.put("stop")
        if not self._placed:  # it is still waiting for a free core
            self.kill()

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._actor)


@contextlib.contextmanager
def ray_workers(job: Job) -> Iterator[tuple[Callable[[], Worker], int]]:
    """A function that starts a worker on the cluster, and how many cores the cluster has."""
    address = job.options.ray or ""
    if address == "local":
        os.environ.update(KEEP_TO_THIS_MACHINE | os.environ)
    ray = require("ray", "--ray")
    shipped, recipe = pack(job.options)
    variables = {"HOME": os.path.expanduser("~")} if address == "local" else {}
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            with _home_without_a_cloud(job.scratch) if variables else contextlib.nullcontext():
                _connect(ray, address)
            stack.callback(ray.shutdown)
        # Spread out, so that losing one node does not stop every worker.
        relay = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Relay)
        pickled_job = cloudpickle.dumps(job._replace(options=recipe))
        arguments = __version__, ray.put(shipped), pickled_job, variables
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
        yield lambda: RayWorker(ray, relay.remote(*arguments)), cores


@contextlib.contextmanager
def _home_without_a_cloud(folder: str) -> Iterator[None]:
    """A Ray head asks cloud metadata services where it runs, even with its usage reports off,
    unless it finds this file in its home."""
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
            "Give the head's HOST:PORT, or use --ray local."
        ) from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray puts in its own, which exits at once
