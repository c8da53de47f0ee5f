"""What the folder `meta` of a LeRobot dataset says, in version 2 or 3."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.formats.exchange import FPS
from rlrec.formats.importing.source import Provenance, Request
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.frames import Clip
from rlrec.formats.lerobot.tables import PURPOSE


class Meta:
    def __init__(self, request: Request) -> None:
        self._root, self._name = Path(request.path), request.name
        self._info = json.loads((self._root / layout.INFO).read_bytes())
        self.version = str(self._info["codebase_version"]).removeprefix("v")
        if self.version.partition(".")[0] not in ("2", "3"):
            raise RlrecError(
                f"{request.name} is in version {self.version} of LeRobot's format, and rlrec reads "
                "2 and 3. Convert it with LeRobot, or upgrade rlrec."
            )
        self._has_shared_files = self.version.startswith("3")
        self.features: dict[str, Any] = self._info["features"]
        self.fps: float = self._info["fps"]
        episodes = sorted(self._episode_rows(), key=lambda row: row[layout.EPISODE_INDEX])
        if len(episodes) < (stated := self._info["total_episodes"]):
            raise DamagedError(
                f"{request.name} has {len(episodes):,} of its {stated:,} episodes. Copy it again."
            )
        self._episodes = [row for row in episodes if row["length"]]
        if not self._episodes:
            raise RlrecError(f"{request.name} holds no steps.")
        self.numbers, self.lengths = (
            np.array([row[name] for row in self._episodes])
            for name in (layout.EPISODE_INDEX, "length")
        )

    def tasks(self) -> dict[int, str]:
        if not self._has_shared_files:
            return {row[layout.TASK_INDEX]: row["task"] for row in self._lines("tasks")}
        table = (
            require("pyarrow.parquet", PURPOSE).read_table(self._root / layout.TASKS).to_pydict()
        )
        texts = table.get("task") or table["__index_level_0__"]  # as pandas names a bare index
        return dict(zip(table[layout.TASK_INDEX], texts))

    def data_files(self) -> list[Path]:
        files = (self._file("data_path", row, "data/") for row in self._episodes)
        return list(dict.fromkeys(files))

    def clips(self, camera: str) -> list[Clip]:
        prefix = f"videos/{camera}/"
        return [
            Clip(
                self._file("video_path", row, prefix, camera), row.get(f"{prefix}from_timestamp", 0)
            )
            for row in self._episodes
        ]

    def notes(self) -> dict[str, Any]:
        """For the dataset's `meta`."""
        names = {}
        for name, feature in self.features.items():
            given = feature.get("names")
            if isinstance(given, dict) and len(given) == 1:  # as {"motors": [...]}
                (given,) = given.values()
            if given and len(feature["shape"]) == 1:
                names[name] = given
        notes = {FPS: self.fps, "robot_type": self._info.get("robot_type"), layout.NAMES: names}
        own = self._root / layout.NOTES
        kept = Provenance.parse(own.read_text("utf-8") if own.is_file() else None)
        return kept.meta | to_plain({key: value for key, value in notes.items() if value})

    def _episode_rows(self) -> Iterator[dict[str, Any]]:
        if not self._has_shared_files:
            yield from self._lines("episodes")
        parquet = require("pyarrow.parquet", PURPOSE)
        for path in self._root.glob("meta/episodes/*/*.parquet") if self._has_shared_files else ():
            names = [
                name for name in parquet.read_schema(path).names if not name.startswith("stats/")
            ]
            yield from parquet.read_table(path, columns=names).to_pylist()

    def _lines(self, name: str) -> list[dict[str, Any]]:
        lines = (self._root / f"meta/{name}.jsonl").read_bytes().splitlines()
        return [json.loads(line) for line in lines if line.strip()]

    def _file(self, template: str, row: dict[str, Any], prefix: str, camera: str = "") -> Path:
        if self._has_shared_files:
            fields = {name: row[prefix + name] for name in layout.file_indices(0)}
        else:
            number = row[layout.EPISODE_INDEX]
            fields = {"episode_chunk": number // self._info["chunks_size"], "episode_index": number}
        name = os.path.normpath(self._info[template].format(video_key=camera, **fields))
        if os.path.isabs(name) or name.startswith(os.pardir):
            raise RlrecError(f"{self._name} names {name}, which is outside it. Mend {layout.INFO}.")
        if not (self._root / name).is_file():
            raise DamagedError(f"{self._name} lacks {name}. Download the whole dataset.")
        return self._root / name
