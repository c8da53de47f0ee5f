"""What the page may ask about a dataset, and the answers."""

import asyncio
import functools
import os
import shlex
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
from aiohttp import web

from rlrec.base.errors import RlrecError, UsageError, describe_error
from rlrec.base.types import Json, JsonObject
from rlrec.commands.inspect.command import brief, describe_step, task_changes
from rlrec.commands.inspect.frames import cameras
from rlrec.commands.view.plots import plottable, points
from rlrec.commands.view.strips import (
    DRAWN_FRAMES_IN_A_STRIP,
    DrawnStrips,
    frames_in_a_strip,
    stored_strip,
)
from rlrec.commands.view.table import EpisodeTable
from rlrec.datasets.contents import Contents
from rlrec.datasets.episode import episode_at
from rlrec.datasets.identity import without_folder
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.marks import Mark, MarksFile
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.provenance import stored_frame_rate
from rlrec.datasets.quality import quality_of
from rlrec.envs.rebuild import Trust
from rlrec.envs.traits import DEFAULT_FPS
from rlrec.values.columns import TASKS

ROWS_IN_A_PAGE = 100
_ROWS_AROUND = 24
_Answer = Callable[[web.Request, Json], JsonObject | web.Response]


class _Closed(Exception):
    """Stops the scoring of a dataset whose viewer was closed."""


class Answers:
    """The routes of the viewer, and the threads that answer them.

    A view is not safe to share. So the table and the marks belong to one thread, and the threads
    that read frames, draw and score each have a copy of the dataset.
    """

    def __init__(self, contents: Contents, marks_path: str, trust: Trust) -> None:
        self._pickled, self._copies = cloudpickle.dumps(contents), dict[int, Contents]()
        self._contents, self._trust = cloudpickle.loads(self._pickled), trust
        self._marks = MarksFile(marks_path, self._contents)
        self._table = EpisodeTable(self._contents, self._marks)
        self._cameras = {each.path: each for each in cameras(contents)}
        self._plottable = plottable(self._contents)
        self._main, self._reading, self._scoring = (ThreadPoolExecutor(1) for _ in range(3))
        self._drawn = DrawnStrips(self._own_copy, trust)
        self._scored: JsonObject = {}
        """The share of the episodes that is `done`, once scoring has begun, and any `error`."""
        self._is_closed = False

    def _own_copy(self) -> Contents:
        if (thread := threading.get_ident()) not in self._copies:
            self._copies[thread] = cloudpickle.loads(self._pickled)
        return self._copies[thread]

    def routes(self) -> list[web.RouteDef]:
        def route(method: str, path: str, answer: _Answer) -> web.RouteDef:
            return web.route(method, f"/api/{path}", functools.partial(self._in_main, answer))

        episode = r"episodes/{episode:\d+}"
        return [
            route("GET", "session", self._session),
            route("GET", "episodes", self._episodes),
            route("GET", episode, self._episode),
            route("GET", f"{episode}/points", self._points),
            route("GET", rf"{episode}/steps/{{step:\d+}}", self._step),
            route("PUT", f"{episode}/mark", self._mark),
            web.get(rf"/api/{episode}/strips/{{strip:\d+}}", self._strip),
        ]

    async def _in_main(self, answer: _Answer, request: web.Request) -> web.Response:
        body = await request.json() if request.can_read_body else None
        # A mark that has arrived is saved even if the page is closed meanwhile.
        found = await asyncio.shield(asyncio.wrap_future(self._main.submit(answer, request, body)))
        return found if isinstance(found, web.Response) else web.json_response(found)

    def _index(self, request: web.Request) -> int:
        index, count = int(request.match_info["episode"]), len(self._contents.view)
        if index >= count:
            raise UsageError(f"There is no episode {index}: there are {count:,}, counted from 0.")
        return index

    def _session(self, request: web.Request, body: Json) -> JsonObject:
        contents, view = self._contents, self._contents.view
        strips = {path: frames_in_a_strip(camera) for path, camera in self._cameras.items()}
        words = ["rlrec", "select", str(contents.place), "--marks", str(self._marks.path)]
        words += [] if contents.complete else ["--allow-incomplete"]
        return {
            "mode": "view",
            "name": str(contents.place),
            "episodes": len(view),
            "steps": view.steps,
            "note": None if contents.complete else f"This dataset is incomplete. {contents.note}",
            "sources": list(map(_source_name, contents.manifest.sources)),
            "hasTasks": TASKS in view.schema,
            "hasSuccess": bool(Outcomes(view.select(slice(0))).success_path),
            "cameras": [
                {"path": path, "strip": size}
                for path, size in (strips or {"": DRAWN_FRAMES_IN_A_STRIP}).items()
            ],
            "plottable": self._plottable,
            "marksPath": str(self._marks.path),
            "command": shlex.join([*words, "-o", "clean.h5"]),
            "verdicts": self._verdicts(),
        }

    def _verdicts(self) -> JsonObject:
        self._marks.refresh()
        counts = Counter(mark.verdict for mark in self._marks.marks.values())
        return {"keep": counts["keep"], "drop": counts["drop"]}

    def _episodes(self, request: web.Request, body: Json) -> JsonObject:
        """Returns the histograms, and a page of the table: the one `around` an episode, if any."""
        verdicts, table, query = self._verdicts(), self._table, request.query
        scored, flags = dict(self._scored), table.matches(query.get("q", ""))
        listed = table.listed(flags, query.get("sort", ""))
        places = np.flatnonzero(listed == int(query.get("around", -1)))
        page = places.item(0) // ROWS_IN_A_PAGE if len(places) else int(query.get("page", 0))
        page = max(0, min(page, (len(listed) - 1) // ROWS_IN_A_PAGE))
        first = page * ROWS_IN_A_PAGE
        found = {
            "total": len(listed),
            "page": page,
            "pageSize": ROWS_IN_A_PAGE,
            "rows": table.rows(listed[first : first + ROWS_IN_A_PAGE]),
            "histograms": table.histograms(flags),
            "scored": {"done": 0} | scored,
            "verdicts": verdicts,
        }
        self._begin_scoring()
        return found

    def _episode(self, request: web.Request, body: Json) -> JsonObject:
        """Returns an episode's facts, and its neighbours in the table."""
        index, table, query = self._index(request), self._table, request.query
        verdicts, flags = self._verdicts(), table.matches(query.get("q", ""))
        flags[index] = True  # it keeps its place even if a mark has taken it out of the list
        listed = table.listed(flags, query.get("sort", ""))
        place = int(np.argmax(listed == index))
        nearby = table.rows(listed[max(0, place - _ROWS_AROUND) : place + _ROWS_AROUND + 1])
        episode, manifest = episode_at(self._contents, index), self._contents.manifest
        rate = manifest.noted_frame_rate or stored_frame_rate(
            manifest.sources[episode.source], self._trust
        )
        self._begin_scoring()
        return {
            "row": nearby[min(place, _ROWS_AROUND)],
            "nearby": nearby,
            "place": place,
            "total": len(listed),
            "fps": rate or DEFAULT_FPS,
            "laterTasks": task_changes(episode),
            "scored": {"done": 0} | self._scored,
            "verdicts": verdicts,
        }

    def _points(self, request: web.Request, body: Json) -> web.Response:
        path = request.query.get("path")
        if path is None or path not in (each["path"] for each in self._plottable):
            raise UsageError(f"There is no column {path!r} of a few numbers.")
        return web.Response(body=points(self._contents.view, self._index(request), path).tobytes())

    def _step(self, request: web.Request, body: Json) -> JsonObject:
        episode = episode_at(self._contents, self._index(request))
        if (step := int(request.match_info["step"])) >= len(episode):
            return {"final observation": brief(episode.final_observation)}
        return dict(describe_step(episode, step))

    def _mark(self, request: web.Request, body: Json) -> JsonObject:
        """Saves a mark, unless another tab or an editor has changed what it `was`."""
        index = self._index(request)
        if not isinstance(body, dict):
            raise UsageError("A mark is a JSON object.")
        was, length = body.pop("was", None), self._contents.view.lengths.item(index)
        self._marks.refresh()
        mark, current = Mark.from_json(body, length), self._marks.marks.get(index, Mark())
        if was is not None and Mark.from_json(was, length) != current:
            return {"mark": current.to_json(), "isSaved": False, "verdicts": self._verdicts()}
        try:
            self._marks.save(index, mark)
        except OSError as error:
            raise RlrecError(
                f"Cannot write {self._marks.path}: {error.strerror}. Start rlrec view again with "
                "--marks FILE, in a folder that you can write to."
            ) from error
        return {"mark": mark.to_json(), "isSaved": True, "verdicts": self._verdicts()}

    async def _strip(self, request: web.Request) -> web.Response:
        episode, index = self._index(request), int(request.match_info["strip"])
        if camera := self._cameras.get(request.query.get("camera", "")):
            future = self._reading.submit(
                lambda: stored_strip(self._own_copy(), camera, episode, index)
            )
        elif index * DRAWN_FRAMES_IN_A_STRIP <= self._contents.view.lengths.item(episode):
            beside = request.query.get("beside")
            future = self._drawn.strip(episode, index, int(beside) if beside else None)
        else:
            raise UsageError(f"Episode {episode} has no such frames.")
        image, frames = await asyncio.wrap_future(future)
        return web.Response(body=image, headers={"X-Frames": str(frames)})

    def _begin_scoring(self) -> None:
        if not self._scored:
            self._scored = {"done": 0}
            self._scoring.submit(self._score)

    def _score(self) -> None:
        def progress(what: str, done: int, total: int) -> None:
            if self._is_closed:
                raise _Closed
            self._scored = {"done": min(0.99, done / total)}

        try:
            self._table.quality, self._scored = quality_of(self._own_copy(), progress), {"done": 1}
        except Exception as error:
            self._scored = {"done": 1, "error": describe_error(error)}

    def close(self) -> None:
        self._is_closed = True
        self._drawn.close()
        for pool in (self._main, self._reading, self._scoring):
            pool.shutdown()
        for contents in (self._contents, *self._copies.values()):
            contents.view.release()


def _source_name(source: Source) -> str:
    policy = os.path.basename(str(source["policy"]["name"]).rstrip("/"))
    return " · ".join(filter(None, (without_folder(recipe_of_source(source).env), policy)))
