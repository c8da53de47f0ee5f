"""An episode's frames for the page, as strips: images of a few frames, one below the other."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, describe_error, muted
from rlrec.base.generators import globals_restored
from rlrec.commands.inspect.drawing import Drawing
from rlrec.commands.inspect.frames import Camera
from rlrec.datasets.contents import Contents
from rlrec.envs.rebuild import Trust
from rlrec.web.images import encoded

DRAWN_FRAMES_IN_A_STRIP = 4
_STRIP_PIXELS, _MOST_FRAMES_IN_A_STRIP = 1 << 19, 32
_KEPT_BYTES = 1 << 28


class Strip(NamedTuple):
    image: bytes
    frames: int


def frames_in_a_strip(camera: Camera) -> int:
    height, width, _ = camera.picture(np.zeros(camera.space.shape, np.uint8)).shape
    return int(np.clip(_STRIP_PIXELS // (height * width), 1, _MOST_FRAMES_IN_A_STRIP))


def stored_strip(contents: Contents, camera: Camera, episode: int, index: int) -> Strip:
    """Reads and encodes one strip. It is empty if the episode has no such frames."""
    size = frames_in_a_strip(camera)
    pictures = list(camera.pictures(contents, episode, range(index * size, (index + 1) * size)))
    return Strip(encoded(pictures) if pictures else b"", len(pictures))


class _NoLongerShown(BaseException):
    """Stops the drawing of an episode. The step loop would take an `Exception` for a failure."""


class DrawnStrips:
    """Draws episodes by replay in its own thread, one at a time, and keeps the latest ones' strips.

    `_changed` guards all its state.
    """

    def __init__(self, open_dataset: Callable[[], Contents], trust: Trust) -> None:
        self._open_dataset, self._trust = open_dataset, trust
        self._changed, self._is_closed = threading.Condition(), False
        self._strips: dict[int, list[Strip]] = {}
        self._errors: dict[int, RlrecError] = {}
        self._waiting: list[tuple[int, int, Future[Strip]]] = []
        self._shown: set[int] = set()
        self._thread = threading.Thread(target=self._run, name="rlrec-drawing", daemon=True)
        self._thread.start()

    def strip(self, episode: int, index: int, beside: int | None) -> Future[Strip]:
        """Returns a strip once it is drawn. `beside` is the other episode that the page shows."""
        future: Future[Strip] = Future()
        with self._changed:
            self._shown = {episode} if beside is None else {episode, beside}
            self._waiting.append((episode, index, future))
            self._deliver()
            self._changed.notify()
        return future

    def _deliver(self) -> None:
        """Answers the requests that can be answered, and forgets those that were given up."""
        for episode, index, future in self._waiting:
            is_drawn = index < len(self._strips.get(episode, ()))
            if (is_drawn or episode in self._errors) and future.set_running_or_notify_cancel():
                if is_drawn:
                    future.set_result(self._strips[episode][index])
                else:
                    future.set_exception(self._errors[episode])
        self._waiting = [each for each in self._waiting if not each[2].done()]

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                self._deliver()
                if self._is_closed:
                    return
                episode = self._waiting[0][0] if self._waiting else None
            if episode is not None:
                self._draw(episode)

    def _draw(self, episode: int) -> None:
        contents, pictures = self._open_dataset(), list[np.ndarray]()
        last_step = contents.view.lengths.item(episode)

        def show(step: int, picture: np.ndarray) -> None:
            pictures[step % DRAWN_FRAMES_IN_A_STRIP :] = [picture]
            if len(pictures) == DRAWN_FRAMES_IN_A_STRIP or step == last_step:
                self._add(
                    episode,
                    step // DRAWN_FRAMES_IN_A_STRIP,
                    Strip(encoded(pictures), len(pictures)),
                )

        try:
            with (
                muted(),
                globals_restored(),
                Drawing.quick(contents, episode, self._trust) as drawing,
            ):
                drawing.draw(show)
        except _NoLongerShown:
            pass
        except BaseException as error:  # the environment's own code may raise anything
            with self._changed:
                self._errors[episode] = RlrecError(describe_error(error))

    def _add(self, episode: int, index: int, strip: Strip) -> None:
        """Keeps a strip, and stops the drawing if the page has moved on and waits for another."""
        with self._changed:
            self._strips[episode] = own = self._strips.pop(episode, [])
            own[index : index + 1] = [strip]
            self._deliver()
            if not index:
                self._forget_oldest()
            waited_for = {each for each, *_ in self._waiting}
            if self._is_closed or (waited_for and episode not in self._shown | waited_for):
                raise _NoLongerShown

    def _forget_oldest(self) -> None:
        sizes = Counter({e: sum(len(s.image) for s in own) for e, own in self._strips.items()})
        for episode in list(sizes)[:-2]:
            if sizes.total() > _KEPT_BYTES:
                del self._strips[episode], sizes[episode]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
