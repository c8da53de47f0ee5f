"""The function `view`."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from typing import Any, Self

from rlrec.base.errors import UsageError
from rlrec.base.types import PathLike
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Input, contents_of
from rlrec.datasets.privacy import trust_for
from rlrec.envs.rebuild import Trust
from rlrec.options.run import Address
from rlrec.stores.place import LocalPlace
from rlrec.web.images import require_packages

_MARKS_ENDING = ".marks.json"


class Viewer:
    """A dataset's page, which is served in the background until this is closed.

    `url` is the address to open, and `marks` the path of the file that gets the marks.
    """

    def __init__(self, contents: Contents, marks: str, trust: Trust, address: Address) -> None:
        from rlrec.commands.view.answers import Answers
        from rlrec.web.server import Server

        with contextlib.ExitStack() as stack:
            answers = stack.enter_context(contextlib.closing(Answers(contents, marks, trust)))
            server = Server(answers.routes(), address.host, address.port)
            stack.callback(server.close)
            self._stack = stack.pop_all()
        self.url, self.marks, self.advice = server.url, marks, server.advice

    def wait(self) -> None:
        """Serves the page until Ctrl-C, and then closes it."""
        with self, contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(3600)

    def close(self) -> None:
        """Stops serving the page. All marks are saved already."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}>"


def view(
    dataset: Input,
    *,
    marks: PathLike | None = None,
    host: str | None = None,
    port: int | None = None,
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
) -> Viewer:
    """Serves a page in which to browse, play and mark a dataset's episodes, and returns at once.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those. It can be a
            stopped run.
        marks: The file that keeps the marks. By default the dataset's name with .marks.json added.
        host: The address to listen on. By default only this machine can connect.
        port: The port to listen on, where 0 is any free one. By default 7532, if that is free.
        trust_code: Whether rlrec may run the Python code that the dataset names, to draw episodes
            that have no frames.
        env_args: The values, by name, of credentials that the environment needs and the dataset
            omits.

    Returns:
        The running viewer, whose `url` is the address to open.
    """
    address = Address(host, port)
    require_packages("rlrec view")
    contents = contents_of(dataset)
    path = _default_marks(contents) if marks is None else os.path.expanduser(marks)
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise UsageError(f"There is no folder {folder} for the marks. Check --marks.")
    return Viewer(contents, path, trust_for(contents, trust_code, env_args), address)


def _default_marks(contents: Contents) -> str:
    """Returns a path beside a dataset or folder on a disk, or else one in the working folder."""
    place = contents.place
    if isinstance(place, LocalPlace) and (place.exists() or not contents.members):
        is_relative_name = os.path.basename(place.path) in ("", ".", "..")
        return (os.path.abspath(place.path) if is_relative_name else place.path) + _MARKS_ENDING
    return re.sub(r"[^\w.-]+", "_", str(place)).strip("._") + _MARKS_ENDING
