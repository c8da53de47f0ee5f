"""The manifest: the JSON text in a dataset's root attribute."""

import json
from dataclasses import dataclass, field, fields
from typing import Any

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.values.columns import ColumnType, Schema

FORMAT_VERSION = 1
ATTRIBUTE = "rlrec"
PADDED_ATTRIBUTE = "rlrec_padded"


@dataclass(frozen=True)
class Manifest:
    spaces: dict[str, Any]
    sources: list[dict[str, Any]]
    meta: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] | None = None
    """Where `collect` stood, so that it can go on. Other commands' outputs have none."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The commands that made this dataset out of others."""

    # The writer fills in the rest.
    episodes: int = 0
    steps: int = 0
    digest: str | None = None
    compression: str | None = None
    outcomes: dict[str, int | None] = field(default_factory=dict)
    anomalies: dict[str, dict[str, int]] = field(default_factory=dict)
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    def to_text(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_text(cls, text: str | bytes, name: object) -> "Manifest":
        try:
            found = json.loads(text)
            check_version(found, name)
            manifest = cls(**{each.name: found[each.name] for each in fields(cls)})
            manifest.schema()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedError(f"The manifest of {name} is damaged. Copy it again.") from error
        return manifest

    def schema(self) -> Schema:
        schema = {
            path: ColumnType(
                entry["dtype"],
                tuple(entry["shape"]),
                "mask_checksum" in entry,
                entry.get("big", False),
                entry.get("text_bytes", 0),
            )
            for path, entry in self.columns.items()
        }
        if any(
            each.numpy_dtype.kind not in "biufc" and not each.is_text for each in schema.values()
        ):
            raise ValueError("unknown dtype")
        return schema

    def stored_name(self, path: str) -> str:
        return self.columns[path].get("name", path)


def check_version(manifest: dict[str, Any], name: object) -> None:
    if manifest["format_version"] > FORMAT_VERSION:
        raise RlrecError(
            f"{name} has format version {manifest['format_version']}, which is newer than the "
            f"version {FORMAT_VERSION} that this rlrec reads. Upgrade rlrec."
        )


def mask_name(name: str) -> str:
    return f"masks/{name}"
