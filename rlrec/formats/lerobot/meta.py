"""A LeRobot dataset's `meta` folder, and the rows of its Parquet files that each episode has."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError, warn
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.base.types import Json, JsonObject
from rlrec.base.wording import counted, listed
from rlrec.datasets.manifest import FPS
from rlrec.datasets.units import ELEMENT_NAMES
from rlrec.formats.containers.arrow_tables import parquet_batches
from rlrec.formats.importing.file import Array
from rlrec.formats.importing.source import Provenance, Request, filled_template
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.tables import PURPOSE
from rlrec.formats.lerobot.video import Clip

_OLD_EPISODES = "meta/episodes.jsonl"
_DEFAULT_TEMPLATES = {"data_path": layout.DATA, "video_path": layout.VIDEO}
_BOOKKEEPING = re.compile(
    r"episode_index|tasks|length|dataset_\w+_index|(data|meta|videos|stats)/.*"
)
_LFS_POINTER = b"version https://git-lfs"
_RANGE = re.compile(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*")

if TYPE_CHECKING:
    import pyarrow as pa


_Spans = dict[int, list[range]]
"""Maps an episode's number to its ranges of rows, counted through the data files in order."""


class Meta:
    """What the `meta` folder of a LeRobot dataset says, in version 2 or 3, or as GR00T has it."""

    def __init__(self, request: Request) -> None:
        self.root, self.name = Path(request.path), request.name
        self._allows_incomplete = request.allow_incomplete
        self.info = _parsed(self._text(layout.INFO) or "")
        is_old = (self.root / _OLD_EPISODES).is_file()
        self.version = str(self.info.get("codebase_version", 2 if is_old else 3)).removeprefix("v")
        self.modality = self._text(layout.MODALITY)
        major = self.version.partition(".")[0]
        # GR00T reads its own files whatever version they state.
        is_groots = bool(is_old and self.modality and major != "3")
        if major not in ("2", "3") and not is_groots:
            raise RlrecError(
                f"{self.name} is in version {self.version} of LeRobot's format, and rlrec reads "
                "2 and 3. Convert it with LeRobot, or upgrade rlrec."
            )
        if (storage := self.info.get("storage_format")) not in (None, "lerobot", "parquet"):
            raise RlrecError(
                f"{self.name} is stored as {storage}, and rlrec reads LeRobot's Parquet and video "
                "files. Import the dataset that it was converted from."
            )
        self.has_shared_files = major == "3"
        self.features: dict[str, JsonObject] = self.info.get("features", {})
        self.fps: float | None = self.info.get("fps")
        listed_rows = sorted(self._episode_rows(), key=lambda row: row[layout.EPISODE_INDEX])
        self._check_count(listed_rows, is_groots)
        self.episodes = [row for row in listed_rows if row.get("length", True)]
        """The row of each episode that has steps, from the table of episodes."""

    def _check_count(self, listed_rows: list[JsonObject], is_groots: bool) -> None:
        if len({row[layout.EPISODE_INDEX] for row in listed_rows}) < len(listed_rows):
            raise DamagedError(f"{self.name} lists an episode twice. Correct its meta folder.")
        if len(listed_rows) < (stated := self.info.get("total_episodes", 0)):
            lack = f"{self.name} has {len(listed_rows):,} of its {stated:,} episodes."
            if not is_groots:
                raise DamagedError(f"{lack} Copy it again.")
            warn(f"{lack} Like GR00T, rlrec takes those that {_OLD_EPISODES} lists.")

    def leave_out(self, problem: str) -> None:
        """Raises for a `problem` that would lose data, or only warns with --allow-incomplete."""
        if not self._allows_incomplete:
            raise RlrecError(
                f"{problem} Correct its meta folder, or add --allow-incomplete to import the rest."
            )
        warn(f"{problem} The rest is imported.")

    def texts(self, table: str) -> dict[int, str]:
        """Returns the tasks or the subtasks by their numbers. A dataset may have none."""
        word, path = table.removesuffix("s"), self.root / layout.TEXTS.format(table)
        lines = self._json_lines(f"meta/{table}.jsonl")
        if not path.is_file() or (lines and not self.has_shared_files):
            return {row[f"{word}_index"]: row[word] for row in lines if word in row}
        found = require("pyarrow.parquet", PURPOSE).read_table(self.check(path)).to_pydict()
        numbers = found.pop(f"{word}_index", None)
        # The texts are pandas' index, which may have any name.
        name = next((each for each in (word, "__index_level_0__", *found) if each in found), word)
        texts = found.get(name, [])
        return dict(zip(numbers or range(len(texts)), texts))

    def annotations(self) -> list[str]:
        """Returns the names of GR00T's columns that hold the numbers of tasks."""
        described = _parsed(self.modality or "{}").get("annotation") or {}
        return [
            (entry or {}).get("original_key") or f"annotation.{name}"
            for name, entry in described.items()
        ]

    def splits(self) -> dict[str, np.ndarray]:
        """Returns for each split a flag for every episode, or {} if all are only in `train`."""
        numbers = np.array([row[layout.EPISODE_INDEX] for row in self.episodes])
        stated, found = self.info.get("splits"), {}
        for name, given in stated.items() if isinstance(stated, dict) else ():
            spans = [_RANGE.fullmatch(each) for each in str(given).split(",")]
            if isinstance(given, list) and all(type(each) is int for each in given):
                found[name] = np.isin(numbers, given)
            elif all(spans):
                bounds = [(int(s[1] or 0), int(s[2] or numbers[-1] + 1)) for s in spans if s]
                found[name] = np.any([(a <= numbers) & (numbers < b) for a, b in bounds], axis=0)
            else:
                self.leave_out(
                    f"The split {name} of {self.name} is {given!r:.60}, which is no range."
                )
        return {} if list(found) == ["train"] and found["train"].all() else found

    def keep_split(self, name: str) -> None:
        """Takes the episodes that are not in this split out of `episodes`."""
        splits = self.splits() or {"train": np.ones(len(self.episodes), bool)}
        if name not in splits:
            raise UsageError(
                f"{self.name} has no split {name!r}. It has {', '.join(splits)}. Check --split."
            )
        self.episodes = list(itertools.compress(self.episodes, splits[name]))

    def episode_facts(self) -> list[str]:
        """Returns the names of those columns of the table of episodes that LeRobot does not use."""
        names = dict.fromkeys(name for row in self.episodes for name in row)
        return [name for name in names if not _BOOKKEEPING.fullmatch(name)]

    def unused_cameras(self) -> set[str]:
        """Returns the features that GR00T's `modality.json` does not list as cameras.

        The set is empty if that file is missing or lists no cameras.
        """
        described = _parsed(self.modality or "{}").get("video")
        used = {layout.groots_camera(*each) for each in (described or {}).items()}
        return self.features.keys() - used if described else set()

    def check(self, path: Path, whose: str | None = None) -> Path:
        """Returns the path of a file of the dataset, or raises if it was not downloaded."""
        name, whose = path.relative_to(self.root).as_posix(), whose or self.name
        if not path.is_file():
            raise DamagedError(f"{whose} lacks {name}. Download the whole dataset.")
        with open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise RlrecError(
                    f"{whose} has only a Git LFS pointer for {name}. Fetch it with git lfs pull."
                )
        return path

    def data_file(self, row: JsonObject) -> Path:
        return self._file("data_path", row, "data/")

    def clips(self, camera: str) -> list[Clip]:
        """Returns where the camera's frames of each episode lie."""
        prefix = f"videos/{camera}/"
        return [
            Clip(
                row[layout.EPISODE_INDEX],
                self._file("video_path", row, prefix, camera),
                row.get(f"{prefix}from_timestamp") or 0,
                row.get(f"{prefix}to_timestamp"),
            )
            for row in self.episodes
        ]

    def notes(self) -> JsonObject:
        """Returns the frame rate, robot type and element names for the new dataset's `meta`."""
        names = {}
        for name, feature in self.features.items():
            given = feature.get("names")
            if isinstance(given, dict) and len(given) == 1:  # as {"motors": [...]}
                (given,) = given.values()
            if given and len(feature.get("shape", ())) == 1:
                names[name] = given
        notes = {FPS: self.fps, "robot_type": self.info.get("robot_type"), ELEMENT_NAMES: names}
        kept = Provenance.parse(self._text(layout.NOTES))
        return {**kept.meta, **to_plain({key: value for key, value in notes.items() if value})}

    def _episode_rows(self) -> Iterator[JsonObject]:
        if not self.has_shared_files:
            self.check(self.root / _OLD_EPISODES)
            yield from self._json_lines(_OLD_EPISODES)
            return
        parquet = require("pyarrow.parquet", PURPOSE)
        for path in self.root.glob("meta/episodes/*/*.parquet"):
            names = parquet.read_schema(self.check(path)).names
            wanted = [name for name in names if not name.startswith("stats/")]
            yield from parquet.read_table(path, columns=wanted).to_pylist()

    def _text(self, name: str) -> str | None:
        path = self.root / name
        return self.check(path).read_text("utf-8-sig") if path.is_file() else None

    def _json_lines(self, name: str) -> list[JsonObject]:
        return [_parsed(line) for line in (self._text(name) or "").split("\n") if line.strip()]

    def _file(self, key: str, row: JsonObject, prefix: str, camera: str = "") -> Path:
        """Returns the path that a template gives for an episode. The file need not be there."""
        number = row[layout.EPISODE_INDEX]
        chunk = number // (self.info.get("chunks_size") or layout.FILES_IN_CHUNK)
        fields = {"episode_chunk": chunk, "episode_index": number, "video_key": camera}
        fields |= {name: int(row.get(prefix + name) or 0) for name in layout.file_indices(0)}
        template = self.info.get(key) or _DEFAULT_TEMPLATES[key]
        name = os.path.normpath(filled_template(template, f"{self.name}/{layout.INFO}", **fields))
        if os.path.isabs(name) or name.startswith(os.pardir):
            raise RlrecError(f"{self.name} names {name}, which is outside it. Mend {layout.INFO}.")
        return self.root / name


def _parsed(text: str | bytes) -> Json:
    """Reads JSON, with None for NaN and the infinities, which a manifest cannot hold."""
    return json.loads(text, parse_constant=lambda _: None)


class Steps:
    """The rows of a LeRobot dataset's Parquet files that are the steps of each episode.

    It takes the episodes that have no row, or are not in `split`, out of `meta`.
    """

    def __init__(self, meta: Meta, split: str | None) -> None:
        self._meta, self._parquet = meta, require("pyarrow.parquet", PURPOSE)
        self._files = stated = list(dict.fromkeys(map(meta.data_file, meta.episodes)))
        if meta.has_shared_files or len(stated) < len(meta.episodes):
            spans = self._spans_in_shared_files()
        else:
            spans = self._spans_in_own_files()
        meta.episodes = [row for row in meta.episodes if len(spans[row[layout.EPISODE_INDEX]][0])]
        if meta.episodes and split is not None:
            meta.keep_split(split)
        if not meta.episodes:
            raise RlrecError(f"{meta.name} holds no steps.")
        episode_rows = [spans[row[layout.EPISODE_INDEX]][0] for row in meta.episodes]
        self.cuts = np.cumsum([len(each) for each in episode_rows])
        """One past each episode's last step."""
        self._shifts = np.array([each.stop for each in episode_rows]) - self.cuts
        self.fields: dict[str, pa.Field] = {}
        """The Arrow field of each column that all the files have."""
        self.partial: set[str] = set()
        """The columns that only some of the files have."""
        self._find_columns()

    def batches(self, names: list[str]) -> Iterator["pa.RecordBatch"]:
        return (batch for path in self._files for batch in parquet_batches(path, names))

    def in_order(self, array: Array) -> Array:
        """Returns the rows of the steps, from an array that has every row of the files."""
        cuts, shifts = self.cuts, self._shifts
        if array.length == cuts[-1] and not shifts.any():
            return array
        return array.taken(int(cuts[-1]), lambda at: at + shifts[cuts.searchsorted(at, "right")])

    def _find_columns(self) -> None:
        for number, path in enumerate(self._files):
            fields = {each.name: each for each in self._parquet.read_schema(path)}
            self.fields = self.fields if number else fields
            self.partial |= self.fields.keys() ^ fields.keys()
        self.fields = {name: f for name, f in self.fields.items() if name not in self.partial}

    def _spans_in_own_files(self) -> _Spans:
        """Returns each episode's rows in version 2, where a file is always one episode."""
        spans, total, differing = {}, 0, []
        for row, path in zip(self._meta.episodes, self._files):
            self._meta.check(path)
            count, number = self._parquet.read_metadata(path).num_rows, row[layout.EPISODE_INDEX]
            spans[number] = [range(total, total + count)]
            total += count
            if count != row.get("length", count):
                differing.append(str(number))
        if differing:
            warn(
                f"The meta folder of {self._meta.name} states another length for these episodes "
                f"than their files have: {listed(differing)}. The rows of the files are imported."
            )
        return spans

    def _spans_in_shared_files(self) -> _Spans:
        """Returns each episode's rows, from the files that `meta` names or else from all.

        LeRobot reads every file, so it does not notice if an episode names the wrong one.
        """
        meta, stated = self._meta, self._files
        if not stated:
            return {}
        every = sorted(meta.root.glob("data/*/*.parquet"))
        spans, misfit = _Spans(), None
        for files in filter(None, (stated if all(map(Path.is_file, stated)) else [], every)):
            self._files = files
            spans = self._spans()
            if not (misfit := self._misfit(spans)):
                break
        else:
            for row in meta.episodes:
                if row[layout.EPISODE_INDEX] not in spans:
                    self._meta.check(meta.data_file(row))
            raise DamagedError(f"{misfit} Copy it again.")
        if unlisted := spans.keys() - {row[layout.EPISODE_INDEX] for row in meta.episodes}:
            meta.leave_out(
                f"{meta.name} has the rows of {counted(len(unlisted), 'episode')} that its meta "
                f"folder does not list, such as {min(unlisted)}."
            )
        return spans

    def _spans(self) -> _Spans:
        """Returns each episode's ranges of rows, by the files' column `episode_index`."""
        for path in self._files:
            self._meta.check(path)
        spans, total = _Spans(), 0
        for batch in self.batches([layout.EPISODE_INDEX]):
            numbers = np.array(batch.column(layout.EPISODE_INDEX).to_pylist()).reshape(len(batch))
            bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(batch)]
            for start, stop in itertools.pairwise(bounds if len(batch) else ()):
                own = spans.setdefault(int(numbers[start]), [])
                first = own.pop().start if own and own[-1].stop == total + start else total + start
                own.append(range(first, total + stop))
            total += len(batch)
        return spans

    def _misfit(self, spans: _Spans) -> str | None:
        """Returns a sentence on the first episode whose rows contradict `meta`, or None."""
        for row in self._meta.episodes:
            own = spans.get(number := row[layout.EPISODE_INDEX], [])
            count, where = sum(map(len, own)), f"Episode {number} of {self._meta.name}"
            if not own or count != row.get("length", count):
                return f"{where} has {count:,} rows, but its meta folder says {row.get('length')}."
            if len(own) > 1:
                return f"{where} has rows of other episodes among its own."
        return None
