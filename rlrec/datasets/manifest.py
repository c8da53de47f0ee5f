"""The manifest: the JSON text in a dataset's root attribute."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NotRequired, TypedDict

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.plain import ITEMS, check_shape, from_plain, is_list_of_pairs
from rlrec.base.private_paths import as_stored
from rlrec.datasets.old_versions import check_version_1, with_text_keys_unpacked
from rlrec.options.stored import StoredRecipe, recipe_from_json
from rlrec.values.columns import ColumnType, Schema
from rlrec.values.spaces import space_to_json

FORMAT_VERSION = 3
ATTRIBUTE = "rlrec"
PADDED_ATTRIBUTE = "rlrec_padded"


class Spaces(TypedDict):
    observation: dict[str, Any]
    action: dict[str, Any]


class PolicyEntry(TypedDict):
    """A kind of policy may add keys of its own."""

    name: Any
    """Text, unless an imported file named its algorithm otherwise."""
    kind: str
    hash: NotRequired[str | None]


class Origin(TypedDict):
    """What an export needs to give an imported dataset back in the format that it came in."""

    format: str
    layout: str
    names: dict[str, str]
    """Maps each column's path to the name that its array had in the imported file."""
    details: dict[str, Any]
    """Facts that only this format's export reads."""


class Source(TypedDict):
    """An environment and a policy that some of the episodes came from."""

    recipe: dict[str, Any]
    """The options of `Recipe` that are not at their default, as far as they are known."""
    seed: int | None
    """Of the run. Only `collect` has one."""
    policy: PolicyEntry
    versions: dict[str, str]
    first_versions: NotRequired[dict[str, str]]
    """The versions that its first episodes were recorded with, where a resume had others."""
    fps: NotRequired[float]
    """The steps in a second, if the environment says."""
    env_hashes: NotRequired[list[str]]
    filter_hashes: NotRequired[list[str]]
    script_hashes: NotRequired[list[str]]
    """Of the files of --where and --reset-options-from."""
    files: NotRequired[dict[str, str]]
    """The hash of each of the user's Python files that the recipe names or imports."""
    variant: NotRequired[str]
    """A mark that sets apart the sources with which --allow-changes went on."""
    transformed: NotRequired[list[str]]
    """The columns, or groups of them, that no longer hold what the recipe gives."""
    later_filters: NotRequired[list[str]]
    """Those that were then applied to such columns."""
    minari_specs: NotRequired[dict[str, str]]
    """The environments of an imported Minari dataset, as its own JSON."""
    origin: NotRequired[Origin]
    agent: NotRequired[str]
    """The one of the environment's agents whose view the episodes are."""


class Shard(TypedDict):
    index: int
    count: int
    episodes: int
    """Of all the shards together, like the next."""
    quotas: NotRequired[list[int]]
    recipe: NotRequired[str]
    """The `recipe_hash` of its run, if --allow-changes let it record with other sources."""


class SkippedEpisode(TypedDict):
    episode: int
    seed: int
    step: int
    error: str
    batch: NotRequired[int]
    """If one error of a batch ended several episodes, the number of the first of them."""


class Run(TypedDict):
    """Which episodes a run of `collect` was asked for."""

    first: int
    episodes: int | None
    steps: int | None
    shard: NotRequired[Shard]
    traces: NotRequired[dict[str, str]]
    """In a shard, the `Traces` of trial episodes, which tell whether another is of the same run."""
    shards: NotRequired[int]
    """Their number, when all of them are read as one. It is never stored."""
    weights: NotRequired[list[int]]
    """Of the sources, if they are listed and have no counts of their own."""
    quotas: NotRequired[list[int]]
    """Those counts."""
    searches: NotRequired[bool]
    """If so, the counts are of episodes that meet the conditions."""
    replays: NotRequired[str | None]
    """The digest of the dataset whose episodes it runs again. Only in a journal."""
    input: NotRequired[str]
    """In the journal of a replay, the `fingerprint` that its history will have."""
    failures: NotRequired[list[SkippedEpisode]]
    """Once the run is finished, like the next three."""
    searched: NotRequired[list[int]]
    """The attempts in each series of numbers."""
    attempts: NotRequired[int]
    success_rate: NotRequired[float]
    """The share of the attempts that was kept."""
    extends: NotRequired[str | None]
    """Only in a journal."""


class HistoryInput(TypedDict):
    path: str
    digest: str | None
    episodes: int
    format: NotRequired[str]
    layout: NotRequired[str]
    arrays: NotRequired[dict[str, str]]
    """For an import, how each was used."""
    shard: NotRequired[Shard]
    failures: NotRequired[list[SkippedEpisode]]
    meta: NotRequired[dict[str, Any]]


class HistoryEntry(TypedDict):
    command: str
    options: dict[str, Any]
    inputs: list[HistoryInput]
    script_hash: NotRequired[str]
    """Of the file that holds a transform's function."""
    fingerprint: NotRequired[str]
    """A hash of all that a replay was made from, by which a resume knows that it is current."""


class ColumnEntry(TypedDict):
    dtype: str
    shape: list[int]
    checksum: str
    mask_checksum: NotRequired[str]
    big: NotRequired[bool]
    text_bytes: NotRequired[int]
    name: NotRequired[str]
    """In the store, where that is not the column's path."""


@dataclass(frozen=True)
class Manifest:
    spaces: Spaces
    sources: list[Source]
    meta: dict[str, Any] = field(default_factory=dict)
    run: Run | None = None
    """Where `collect` stood, so that it can go on. Other commands' outputs have none."""
    history: list[HistoryEntry] = field(default_factory=list)
    """The commands that made this dataset out of others."""

    # The writer fills in the rest.
    format_version: int = FORMAT_VERSION
    episodes: int = 0
    steps: int = 0
    digest: str | None = None
    compression: str | None = None
    outcomes: dict[str, int | None] = field(default_factory=dict)
    anomalies: dict[str, dict[str, int]] = field(default_factory=dict)
    columns: dict[str, ColumnEntry] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "meta", with_text_keys_unpacked(self.meta))

    @property
    def notes(self) -> dict[Any, Any]:
        """`meta`, with its keys and values in the types that they were given in."""
        notes = {key: from_plain(value) for key, value in self.meta.items()}
        if is_list_of_pairs(self.meta.get(ITEMS)):
            notes |= dict(notes.pop(ITEMS))
        return notes

    @property
    def failures(self) -> list[SkippedEpisode]:
        """The episodes that its run skipped."""
        return self.run.get("failures", []) if self.run else []

    @property
    def extends(self) -> str | None:
        """For a journal: the digest of the finished dataset under its name that it goes on from.

        A Recorder has no run, so its journal keeps that as its own digest.
        """
        return self.run.get("extends") if self.run else self.digest

    def to_dict(self) -> dict[str, Any]:
        content = {"format_version": self.format_version, **vars(self)}
        return content | {"checksum": _checksum(content)}

    def to_text(self) -> str:
        """As it is written, which is never with a credential or the name of the home folder."""
        return json.dumps(self.with_settings(as_stored).to_dict(), allow_nan=False)

    def with_settings(self, change: Callable[[Any], Any]) -> "Manifest":
        """With `change` applied to all that can hold the user's text, as one JSON object."""
        settings = {name: getattr(self, name) for name in ("sources", "meta", "history")}
        changed = change(settings | {"failures": self.failures})
        failures = changed.pop("failures")
        run = self.run | {"failures": failures} if self.run and failures else self.run
        return replace(self, run=run, **changed)

    @classmethod
    def from_text(cls, text: str | bytes, name: object) -> "Manifest":
        names = [each.name for each in fields(cls)]
        try:
            found = json.loads(text)
            checksum = found.pop("checksum", None)
            if checksum not in (None, _checksum(found)):
                raise ValueError("it fails its checksum")
            check_version(found, name)
            check_shape(found, cls, "it")
            manifest = cls(**{each: found[each] for each in names})
            manifest._check_values()
            if checksum is None:
                check_version_1(found, names)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            reason = f" ({error})" if type(error) is ValueError else ""
            raise DamagedError(
                f"The manifest of {name} is damaged{reason}. Copy it again."
            ) from error
        return manifest

    def _check_values(self) -> None:
        if not self.sources:
            raise ValueError("it has no source")
        for each in self.schema().values():
            if each.numpy_dtype.kind not in "biufc" and not each.is_text:
                raise ValueError(f"it has the unknown dtype {each.dtype}")

    def schema(self) -> Schema:
        return {
            path: ColumnType(
                entry["dtype"],
                tuple(entry["shape"]),
                "mask_checksum" in entry,
                entry.get("big", False),
                entry.get("text_bytes", 0),
            )
            for path, entry in self.columns.items()
        }

    def stored_name(self, path: str) -> str:
        return self.columns[path].get("name", path)


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def recipe_of_source(source: Source) -> StoredRecipe:
    return recipe_from_json(source["recipe"])


def stored_spaces(observation_space: Any, action_space: Any) -> Spaces:
    return {"observation": space_to_json(observation_space), "action": space_to_json(action_space)}


def check_version(manifest: dict[str, Any], name: object) -> None:
    if manifest["format_version"] > FORMAT_VERSION:
        raise RlrecError(
            f"{name} has format version {manifest['format_version']}, which is newer than the "
            f"version {FORMAT_VERSION} that this rlrec reads. Upgrade rlrec."
        )


def mask_name(name: str) -> str:
    return f"masks/{name}"
