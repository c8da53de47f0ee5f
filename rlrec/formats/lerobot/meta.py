"""What the folder `meta` of a LeRobot dataset says, in version 2 or 3, or as GR00T has it."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError, warn
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.datasets.units import ELEMENT_NAMES
from rlrec.formats.exchange import FPS
from rlrec.formats.importing.source import Provenance, Request, filled_template
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.frames import Clip
from rlrec.formats.lerobot.tables import PURPOSE

_OLD_EPISODES = "meta/episodes.jsonl"
_DEFAULT_TEMPLATES = {"data_path": layout.DATA, "video_path": layout.VIDEO}
_BOOKKEEPING = re.compile(
    r"episode_index|tasks|length|dataset_\w+_index|(data|meta|videos|stats)/.*"
)
_LFS_POINTER = b"version https://git-lfs"
_RANGE = re.compile(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*")


class Meta:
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
        self.features: dict[str, dict[str, Any]] = self.info.get("features", {})
        self.fps: float | None = self.info.get("fps")
        listed = sorted(self._episode_rows(), key=lambda row: row[layout.EPISODE_INDEX])
        self._check_count(listed, is_groots)
        self.episodes = [row for row in listed if row.get("length", True)]
        """The row of each episode that has steps, from the table of episodes."""

    def _check_count(self, listed: list[dict[str, Any]], is_groots: bool) -> None:
        if len({row[layout.EPISODE_INDEX] for row in listed}) < len(listed):
            raise DamagedError(f"{self.name} lists an episode twice. Correct its meta folder.")
        if len(listed) < (stated := self.info.get("total_episodes", 0)):
            lack = f"{self.name} has {len(listed):,} of its {stated:,} episodes."
            if not is_groots:
                raise DamagedError(f"{lack} Copy it again.")
            warn(f"{lack} Like GR00T, rlrec takes those that {_OLD_EPISODES} lists.")

    def leave_out(self, problem: str) -> None:
        """Refuse a dataset whose meta folder hides a part of it, unless the user allows that."""
        if not self._allows_incomplete:
            raise RlrecError(
                f"{problem} Correct its meta folder, or add --allow-incomplete to import the rest."
            )
        warn(f"{problem} The rest is imported.")

    def texts(self, table: str) -> dict[int, str]:
        """Returns the tasks or the subtasks by their numbers. A dataset may have none."""
        word, path = table.removesuffix("s"), self.root / layout.TEXTS.format(table)
        lines = self._lines(f"meta/{table}.jsonl")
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
        """Returns a flag for each episode by each split's name, unless all is only `train`."""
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
        """Take the episodes that are not in this split out of `episodes`."""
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
        """Returns the features that GR00T's description, if there is one, names as no camera."""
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

    def data_file(self, row: dict[str, Any]) -> Path:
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

    def notes(self) -> dict[str, Any]:
        """Returns what goes in the imported dataset's `meta`."""
        names = {}
        for name, feature in self.features.items():
            given = feature.get("names")
            if isinstance(given, dict) and len(given) == 1:  # as {"motors": [...]}
                (given,) = given.values()
            if given and len(feature.get("shape", ())) == 1:
                names[name] = given
        notes = {FPS: self.fps, "robot_type": self.info.get("robot_type"), ELEMENT_NAMES: names}
        kept = Provenance.parse(self._text(layout.NOTES))
        return kept.meta | to_plain({key: value for key, value in notes.items() if value})

    def _episode_rows(self) -> Iterator[dict[str, Any]]:
        if not self.has_shared_files:
            self.check(self.root / _OLD_EPISODES)
            yield from self._lines(_OLD_EPISODES)
            return
        parquet = require("pyarrow.parquet", PURPOSE)
        for path in self.root.glob("meta/episodes/*/*.parquet"):
            names = parquet.read_schema(self.check(path)).names
            wanted = [name for name in names if not name.startswith("stats/")]
            yield from parquet.read_table(path, columns=wanted).to_pylist()

    def _text(self, name: str) -> str | None:
        path = self.root / name
        return self.check(path).read_text("utf-8-sig") if path.is_file() else None

    def _lines(self, name: str) -> list[dict[str, Any]]:
        return [_parsed(line) for line in (self._text(name) or "").split("\n") if line.strip()]

    def _file(self, key: str, row: dict[str, Any], prefix: str, camera: str = "") -> Path:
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


def _parsed(text: str | bytes) -> Any:
    """Reads JSON, with None for NaN and the infinities, which a manifest cannot hold."""
    return json.loads(text, parse_constant=lambda _: None)
