"""What an export gives back of a dataset that was imported from LeRobot's format."""

import functools
import json
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rlrec.base.keys import unescape
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.features import ARRAY, CAMERA, Feature
from rlrec.formats.exporting.job import Job
from rlrec.formats.lerobot import layout
from rlrec.formats.lerobot.tables import PURPOSE
from rlrec.values.columns import TEXT, Block, Column
from rlrec.values.jsontext import from_json
from rlrec.values.robot_names import DEPTH
from rlrec.values.schema import presence

if TYPE_CHECKING:
    import pyarrow as pa


class Original:
    """How a dataset imported from LeRobot was laid out. For any other, `details` is empty."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.details = cast(layout.Details, job.imported_details)
        self.features = dict(self.details.get("features", {}))
        for origin in job.origins:  # a camera that any import held as images stays lossless
            own = origin["details"].get("features", {})
            self.features |= {name: e for name, e in own.items() if e.get("dtype") == "image"}
        self.of_whole = job.unanimous(
            lambda each: {key: each[key] for key in ("modality", "tools") if key in each}
        )
        """The `modality` and `tools` of the imported LeRobot datasets, if they all agree."""
        self._texts: list[dict[str, dict[int, str]]] = [
            {table: dict(pairs) for table, pairs in each["details"].get("texts", {}).items()}
            for each in filter(None, (source.get("origin") for source in job.sources))
            if job.origin
        ]
        self.tables: dict[str, dict[str, int]] = {layout.TASKS: {}}
        """For the tasks and for any subtasks, the number that each text has in the export."""
        for tables in self._texts:
            for table, texts in tables.items():
                self.numbers_of(table, texts.values())
        facts = job.paths(layout.EPISODE_FACTS) if job.origin else []
        self._facts = {path: self._fact_type(path) for path in facts}
        job.used.update(facts)

    @functools.cached_property
    def _arrow(self) -> Any:
        return require("pyarrow", PURPOSE)

    def numbers_of(self, table: str, texts: Iterable[str]) -> np.ndarray:
        """Returns the number of each text in a table, and numbers those that are new to it."""
        known = self.tables.setdefault(table, {})
        return np.array([known.setdefault(text, len(known)) for text in texts], np.int64)

    def renumbered(self, name: str, rows: np.ndarray, source: int) -> np.ndarray:
        """Returns a feature's rows, renumbered for the export if they are indices of task texts.

        `source` is the index of the import that the rows came from, which had its own numbering.
        """
        table = self.details.get("numbered", {}).get(name)
        if table is None or not (texts := self._texts[source].get(table)):
            return rows
        is_known, found = np.isin(rows, list(texts)), rows.copy()
        found[is_known] = self.numbers_of(table, (texts[int(at)] for at in rows[is_known]))
        return found

    def with_its_kind(self, feature: Feature) -> Feature:
        """Returns a feature as a camera or as depth, if it was imported so and still fits.

        Any other imported feature, except text, becomes a plain array.
        """
        if not feature.is_original or feature.kind == TEXT:
            return feature
        was_camera = self.features.get(feature.name, {}).get("dtype") in ("image", "video")
        channels = feature.shape[2:]
        if was_camera and feature.dtype == np.uint8 and channels in ((1,), (3,), (4,)):
            return feature._replace(kind=CAMERA)
        if was_camera and feature.dtype in (np.float32, np.uint16, np.int32) and channels == (1,):
            return feature._replace(kind=DEPTH)
        if was_camera and feature.dtype == np.uint8 and len(feature.shape) in (2, 3):
            # A filter made it grey, or put its channels first.
            *sides, count = fit.channels_last(np.empty((0, *feature.shape))).shape[1:]
            if count in (1, 3):
                return feature._replace(kind=CAMERA, shape=(*sides, 3), is_original=False)
        return feature._replace(kind=ARRAY, shape=feature.shape or (1,))

    def has_whole_millimetres(self, feature: Feature) -> bool:
        """Returns whether depth was imported as uint16 millimetres, and still fits them."""
        stored, _ = self.details.get("types", {}).get(feature.name, ("", []))
        if not (feature.is_original and feature.kind == DEPTH and stored == "uint16"):
            return False
        blocks = (feature.rows(block) for _, block in self._job.view.step_blocks(feature.paths))
        scale = layout.MILLIMETRES_IN_METRE
        return all(((as_millimetres(m) / scale).astype(m.dtype) == m).all() for m in blocks)

    def entry(self, feature: Feature) -> JsonObject:
        """Returns a feature's imported entry in `meta/info.json`, or {} if its shape changed."""
        entry = self.features.get(feature.name, {})
        fits = sorted(entry.get("shape", [0])) == sorted(feature.shape)
        if feature.kind == ARRAY:
            fits = tuple(entry.get("shape", [0])) == feature.shape
        return entry if fits or (feature.kind == TEXT and feature.is_original) else {}

    def arrow_type(self, feature: Feature) -> "pa.DataType | None":
        """Returns the Arrow type of a column imported as JSON, or None if it no longer fits."""
        stored = self.details.get("arrow_types", {}).get(feature.name)
        if not (stored and feature.is_original and feature.kind == TEXT):
            return None
        arrow = self._arrow
        try:
            schema = arrow.ipc.read_schema(arrow.py_buffer(bytes.fromhex(stored)))
            kind = _without_extensions(arrow, schema.types[0])
            for _, block in self._job.view.step_blocks(feature.paths):
                arrow.array([from_json(text or "null") for text in feature.rows(block)], kind)
        except (arrow.ArrowException, ValueError, TypeError):
            return None
        return kind

    def episode_facts(self, row: Block) -> "dict[str, pa.Scalar]":
        """Returns an episode's further columns for the table of episodes, as Arrow's scalars."""
        facts = {}
        for path, kind in self._facts.items():
            (value,) = _values(row[path])
            if kind is None:
                value, kind = None if value is None else json.dumps(value), self._arrow.string()
            facts[str(unescape(path.rpartition("/")[2]))] = self._arrow.scalar(value, kind)
        return facts

    def _fact_type(self, path: str) -> "pa.DataType | None":
        """Returns the Arrow type that fits this episode column in all episodes, or None."""
        try:
            kind = self._arrow.array(_values(self._job.view.column(path))).type
        except (self._arrow.ArrowException, OverflowError):
            return None
        return None if "struct<>" in str(kind) else kind  # Parquet has no empty struct

    def modality(self, features: list[Feature]) -> str | None:
        """Returns the text of GR00T's `modality.json`, or None if none fits these features."""
        if not (text := self.of_whole.get("modality")):
            return None
        described, fitting = json.loads(text), {each.name for each in features if self.entry(each)}
        for group, usual in (("state", "observation.state"), ("action", "action")):
            used = {part.get("original_key") or usual for part in described.get(group, {}).values()}
            if used & self.features.keys() - fitting:
                self._job.notes.append(f"{layout.MODALITY} is left out, since the {group} changed.")
                return None
        names, cameras = {each.name for each in features}, described.get("video", {})
        for name, camera in list(cameras.items()):
            if layout.groots_camera(name, camera) not in names:
                del cameras[name]
        return text if described == json.loads(text) else json.dumps(described, indent=4)


def as_millimetres(metres: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.rint(metres.astype(np.float64) * layout.MILLIMETRES_IN_METRE).astype(np.uint16)


def _values(column: Column) -> list[object]:
    """Returns a column's rows as Python's values, with None for those that are absent."""
    pairs = zip(column.values.tolist(), presence(column))
    return [(from_json(v) if column.is_json else v) if there else None for v, there in pairs]


def _without_extensions(arrow: ModuleType, kind: "pa.DataType") -> "pa.DataType":
    """Returns an Arrow type with each extension type in it replaced by its storage type."""
    if arrow.types.is_struct(kind):
        return arrow.struct([(each.name, _without_extensions(arrow, each.type)) for each in kind])
    if hasattr(kind, "storage_type"):
        return _without_extensions(arrow, kind.storage_type)
    is_list = hasattr(kind, "value_field")
    return arrow.list_(_without_extensions(arrow, kind.value_type)) if is_list else kind
