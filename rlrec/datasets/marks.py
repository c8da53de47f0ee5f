"""Marks: what a person decided about episodes, kept in a file of its own."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.types import Json, JsonObject, PathLike
from rlrec.base.wording import counted, is_printable
from rlrec.datasets.checksums import content_of
from rlrec.datasets.contents import Contents, with_edited_view
from rlrec.datasets.cuts import Cuts
from rlrec.datasets.labels import step_tasks, with_step_tasks
from rlrec.datasets.table import WIDE_ROW_BYTES
from rlrec.datasets.trims import trimmed
from rlrec.datasets.view import View
from rlrec.stores.place import LocalPlace
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, paths_under

KEEP, DROP = "keep", "drop"
MAX_FILE_BYTES, MAX_TASK_CHARACTERS = 1 << 27, 10_000
_VERSION_KEY, _VERSION = "rlrec_marks", 1
_MARK_KEYS = ("episode", "verdict", "trim", "tasks", "hash")


class TaskStretch(NamedTuple):
    """A task for the steps from `start` up to `stop`."""

    start: int
    stop: int
    task: str


@dataclass(frozen=True)
class Mark:
    """What was decided about one episode. Its steps are counted before any trimming."""

    verdict: str | None = None
    trim: tuple[int, int] | None = None
    tasks: tuple[TaskStretch, ...] = ()
    """Where two of these overlap, the later one counts."""

    @classmethod
    def from_json(cls, entry: JsonObject, length: int) -> "Mark":
        """Parses the mark of an episode of this length, or raises a `ValueError` that says why."""
        if unknown := [key for key in entry if key not in _MARK_KEYS]:
            raise ValueError(
                f"it has the unknown key {unknown[0]!r}.{suggest(unknown[0], _MARK_KEYS)}"
            )
        verdict, trim, tasks = map(entry.get, ("verdict", "trim", "tasks"))
        if verdict not in (None, KEEP, DROP):
            raise ValueError(f'its verdict is "keep" or "drop", not {verdict!r:.60}.')
        stretches = []
        for each in tasks if isinstance(tasks, list) else [tasks] if tasks else []:
            if not (isinstance(each, dict) and each.keys() == set(TaskStretch._fields)):
                raise ValueError('each of its tasks is like {"start": 0, "stop": 9, "task": "…"}.')
            if not is_printable(each["task"]) or len(each["task"]) > MAX_TASK_CHARACTERS:
                raise ValueError(
                    f"a task is printable text of at most {MAX_TASK_CHARACTERS:,} characters."
                )
            stretches.append(
                TaskStretch(*_span([each["start"], each["stop"]], length), each["task"])
            )
        return cls(verdict, None if trim is None else _span(trim, length), tuple(stretches))

    def to_json(self) -> JsonObject:
        tasks = [each._asdict() for each in self.tasks]
        entry = {"verdict": self.verdict, "trim": self.trim and list(self.trim), "tasks": tasks}
        return {key: value for key, value in entry.items() if value}


def _span(ends: Json, length: int) -> tuple[int, int]:
    match ends:
        case [int(start), int(stop)] if 0 <= start < stop <= length and bool not in map(type, ends):
            return start, stop
    raise ValueError(
        f"{json.dumps(ends):.60} is not a start and a later stop from 0 to its {length:,} steps."
    )


def episode_hash(view: View, episode: int) -> str:
    """Returns a short hash of an episode's transitions, with only the first of its frames.

    It does not depend on the types that other episodes gave the columns.
    """
    one, hashed = view.select(slice(episode, episode + 1)), hashlib.sha256()
    for path in sorted(paths_under(view.schema, OBSERVATIONS, ACTIONS, REWARDS)):
        kind = view.schema[path]
        is_wide = not kind.is_text and np.prod(kind.shape) >= WIDE_ROW_BYTES
        for _, block in one.step_blocks([path], 0, 1 if is_wide else None):
            values = block[path].values
            hashed.update(
                content_of(values.astype(float) if values.dtype.kind in "biuf" else values)
            )
    return hashed.hexdigest()[:16]


class MarksFile:
    """The marks of one dataset's episodes, by their indices, and the file that holds them.

    Each mark is stored with a hash of its episode. So marks still fit a dataset that was converted
    or has grown since, and no other.
    """

    def __init__(self, path: PathLike, contents: Contents) -> None:
        """Reads the file if there is one. Raises if it is malformed, or was made for other data."""
        self.path, self._contents = Path(path).expanduser(), contents
        self.marks: dict[int, Mark] = {}
        self._hashes: dict[int, str] = {}
        self._read_version: object = None
        self.refresh()

    @property
    def is_written(self) -> bool:
        """Whether the file is there and not empty, as one from `mktemp` would be."""
        return self.path.exists() and self.path.stat().st_size > 0

    def _version(self) -> object:
        with contextlib.suppress(FileNotFoundError):
            status = self.path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None

    def refresh(self) -> None:
        """Reads the file again if someone else has changed it."""
        if (version := self._version()) == self._read_version:
            return
        found = self._parsed() if self.is_written else {"episodes": []}
        marks, hashes, lengths = {}, {}, self._contents.view.lengths
        is_same_data = found.get("digest") and found["digest"] == self._contents.manifest.digest
        for entry in found["episodes"]:
            if (
                type(entry) is not dict
                or type(index := entry.get("episode")) is not int
                or index < 0
            ):
                raise UsageError(
                    f'In {self.path}, each mark needs an index from 0, as in "episode": 3.'
                )
            if index in marks:
                raise UsageError(f"{self.path} has two marks for episode {index}. Keep one.")
            if index >= len(lengths):
                raise self._other_data(found, f"has only {counted(len(lengths), 'episode')}")
            if not is_same_data:
                self._check_episode(found, index, entry.get("hash"))
            try:
                marks[index] = Mark.from_json(entry, lengths.item(index))
            except ValueError as error:
                raise UsageError(f"In {self.path}, episode {index} is wrong: {error}") from None
            hashes[index] = entry.get("hash") or episode_hash(self._contents.view, index)
        self.marks, self._hashes, self._read_version = marks, hashes, version

    def _parsed(self) -> JsonObject:
        if not self.path.is_file() or self.path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{self.path} is a folder or has over 128 MiB, so it holds no marks.")
        try:
            found = json.loads(self.path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{self.path} is not valid JSON: {error}. Mend it, or name another file."
            ) from None
        if (
            type(found) is not dict
            or type(found.get(_VERSION_KEY)) is not int
            or type(found.get("episodes")) is not list
        ):
            raise UsageError(f"{self.path} is not a file of marks from `rlrec view`. Name another.")
        if found[_VERSION_KEY] != _VERSION:
            raise UsageError(f"{self.path} is from a newer rlrec. Upgrade rlrec.")
        return found

    def _check_episode(self, found: JsonObject, index: int, given_hash: Json) -> None:
        if given_hash is None:
            if found.get("digest") != self._contents.digest:
                raise self._other_data(found, f"has the digest {self._contents.digest}")
        elif given_hash != episode_hash(self._contents.view, index):
            raise self._other_data(found, f"has another episode {index}")

    def _other_data(self, found: JsonObject, difference: str) -> RlrecError:
        return RlrecError(
            f"The marks in {self.path} were made for other data ({found.get('dataset')!s:.200}): "
            f"{self._contents.place} {difference}. Give that dataset, or other --marks."
        )

    def save(self, episode: int, mark: Mark) -> None:
        """Sets an episode's mark, and returns once the file has it. An empty mark removes it."""
        self.refresh()
        marks = {
            index: each for index, each in (self.marks | {episode: mark}).items() if each != Mark()
        }
        if episode not in self._hashes:
            self._hashes[episode] = episode_hash(self._contents.view, episode)
        name = os.path.basename(str(self._contents.place))
        head = {_VERSION_KEY: _VERSION, "dataset": name, "digest": self._contents.manifest.digest}
        entries = (
            {"episode": i, **marks[i].to_json(), "hash": self._hashes[i]} for i in sorted(marks)
        )
        lines = ",\n".join(f"  {json.dumps(each, ensure_ascii=False)}" for each in entries)
        text = f'{json.dumps(head)[:-1]}, "episodes": [\n{lines}\n]}}\n'
        target = self.path.resolve()
        LocalPlace(str(target)).write(text.encode(), str(target.parent))
        self.marks, self._read_version = marks, self._version()

    def flags_of(self, verdict: str) -> np.ndarray:
        """Flags the episodes that have this verdict."""
        flags = np.zeros(len(self._contents.view), bool)
        flags[[index for index, mark in self.marks.items() if mark.verdict == verdict]] = True
        return flags

    def edited(self) -> Contents:
        """Returns all the episodes, with their new tasks and trimmed as they are marked."""
        contents = self._contents
        if any(mark.tasks for mark in self.marks.values()):
            contents = with_edited_view(contents, with_step_tasks(contents.view, self._step_tasks))
        if not (trims := {index: mark.trim for index, mark in self.marks.items() if mark.trim}):
            return contents
        spans = np.stack([np.zeros_like(contents.view.lengths), contents.view.lengths], axis=1)
        spans[list(trims)] = list(trims.values())
        return trimmed(contents, Cuts.of(np.arange(len(spans)), *spans.T))

    def _step_tasks(self, start: int, stop: int) -> np.ndarray:
        """Returns the task of each of these rows, with the marked ones in place of the stored."""
        view = self._contents.view
        tasks, (first, last) = (
            step_tasks(view, start, stop),
            view.episodes_at(np.array([start, stop - 1])),
        )
        for episode in range(first, last + 1):
            origin = view.offsets.item(episode) - start
            for each in self.marks.get(episode, Mark()).tasks:
                tasks[max(0, origin + each.start) : max(0, origin + each.stop)] = each.task
        return tasks
