"""The manifest: the JSON text in a dataset's root attribute."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NotRequired, TypedDict

from rlrec.base.errors import DamagedError, RlrecError
from rlrec.base.plain import PAIRS_KEY, check_shape, from_plain, is_list_of_pairs
from rlrec.base.private_paths import as_stored
from rlrec.base.types import Json, JsonObject
from rlrec.datasets.old_versions import check_version_1, with_text_keys_unpacked
from rlrec.options.stored import StoredRecipe, recipe_from_json
from rlrec.values.columns import ColumnType, Schema
from rlrec.values.spaces import space_to_json
from rlrec.values.types import Space

FORMAT_VERSION = 3
ATTRIBUTE = "rlrec"
PADDED_ATTRIBUTE = "rlrec_padded"
FPS = "fps"
"""The key in `meta` of an imported dataset's frame rate."""
FPS_RANGE = (0.01, 10_000)


class Spaces(TypedDict):
    observation: JsonObject
    action: JsonObject


class PolicyEntry(TypedDict):
    """A source's policy. Each kind of policy may add keys of its own."""

    name: Json
    """The policy's name. It is text, unless an imported file gave its algorithm another type."""
    kind: str
    hash: NotRequired[str | None]
    experts: NotRequired[list[JsonObject]]
    """An entry like this one for each policy that --expert names."""


class Origin(TypedDict):
    """What an export needs to give an imported dataset back in the format that it came in."""

    format: str
    layout: str
    names: dict[str, str]
    """Maps each column's path to the name that its array had in the imported file."""
    details: JsonObject
    """Facts that only this format's export reads."""


class Starts(TypedDict):
    """The dataset that --start-from names."""

    digest: str | None
    episodes: int
    """How many of its episodes have a step to start from."""
    skipped: int
    """How many more were too short, or were turned down by the function of --start-step."""
    seed: int
    """The seed of the run that the environment was first built for."""


class Source(TypedDict):
    """An environment and a policy that some of the episodes came from."""

    recipe: JsonObject
    """The recipe as JSON, as far as it is known. `recipe_of_source` reads it."""
    seed: int | None
    """The run's seed, or None if `collect` did not record the source."""
    policy: PolicyEntry
    versions: dict[str, str]
    first_versions: NotRequired[dict[str, str]]
    """The versions that the first episodes were recorded with, where a resume had others."""
    fps: NotRequired[float]
    """The environment's frame rate, in steps per second of simulated time, if it reports one."""
    repeatable: NotRequired[bool]
    """False if the simulator is known to give other episodes each time, as some do on a GPU."""
    starts: NotRequired[Starts]
    starts_together: NotRequired[bool]
    """True if a batched simulator's lanes all waited for each round's end, as the policy needed."""
    env_hashes: NotRequired[list[str]]
    filter_hashes: NotRequired[list[str]]
    script_hashes: NotRequired[list[str]]
    """The hashes of the files that --where and the recipe's other functions are in."""
    files: NotRequired[dict[str, str]]
    """The hash of each of the user's Python files that the recipe names or imports."""
    variant: NotRequired[str]
    """A mark on the sources that --allow-changes added, which sets them apart from the first."""
    transformed: NotRequired[list[str]]
    """The columns, or groups of them, that no longer hold what the recipe gives."""
    every: NotRequired[int]
    """N, if `transform --every` has kept only every Nth step."""
    relabelled: NotRequired[bool]
    """True if --expert-labels has put an expert's actions in place of those that were taken."""
    later_filters: NotRequired[list[str]]
    """The filters that were applied to transformed columns, and so are not in the recipe."""
    minari_specs: NotRequired[dict[str, str]]
    """The environments of an imported Minari dataset, as its own JSON."""
    origin: NotRequired[Origin]
    agent: NotRequired[str]
    """The name of the agent whose steps these are, if they were taken from a game of several."""


class Shard(TypedDict):
    """Which part of a run that was divided into shards a dataset is."""

    index: int
    count: int
    episodes: int
    """The number of episodes in all the shards together."""
    quotas: NotRequired[list[int]]
    """How many episodes each source must give, in all the shards together."""
    recipe: NotRequired[str]
    """The `recipe_hash` of the shard's run, if --allow-changes let it record with other sources."""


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
    """The `Traces` of a shard's trial episodes, which tell whether another is of the same run."""
    shards: NotRequired[int]
    """The number of shards, when all of them are read as one dataset. It is never stored."""
    weights: NotRequired[list[int]]
    """Each source's share of the episodes, if sources are listed without counts of their own."""
    quotas: NotRequired[list[int]]
    """How many episodes each source must give."""
    searches: NotRequired[bool]
    """Whether the run has conditions, so that its counts are of the episodes that meet them."""
    replays: NotRequired[str | None]
    """In the journal of a replay, the digest of the dataset whose episodes it runs again."""
    input: NotRequired[str]
    """In the journal of a replay, the `fingerprint` that its history will have."""
    failures: NotRequired[list[SkippedEpisode]]
    """The episodes that raised and were skipped. It is set once the run is finished."""
    searched: NotRequired[list[int]]
    """For a finished search, how many episodes it attempted in each series of numbers."""
    attempts: NotRequired[int]
    success_rate: NotRequired[float]
    """The share of the attempts that was kept."""
    extends: NotRequired[str | None]
    """In a journal, the digest of the finished dataset that the run adds episodes to."""


class HistoryInput(TypedDict):
    """A dataset or a file that a command read."""

    path: str
    digest: str | None
    episodes: int
    format: NotRequired[str]
    layout: NotRequired[str]
    arrays: NotRequired[dict[str, str]]
    """For an import, what each of the file's arrays was used as."""
    shard: NotRequired[Shard]
    failures: NotRequired[list[SkippedEpisode]]
    meta: NotRequired[JsonObject]


class HistoryEntry(TypedDict):
    """One command that made a dataset out of others."""

    command: str
    options: JsonObject
    inputs: list[HistoryInput]
    script_hash: NotRequired[str]
    """The hash of the file that holds a transform's function."""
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
    """The array's name in the store, if that is not the column's path."""


@dataclass(frozen=True)
class Manifest:
    """A dataset's metadata, stored as JSON: its spaces, sources, history, counts and columns.

    A source is an environment and a policy that some of the episodes came from.
    """

    spaces: Spaces
    sources: list[Source]
    meta: JsonObject = field(default_factory=dict)
    run: Run | None = None
    """What `collect` was asked for, so that it can resume. None for other commands' outputs."""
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
        """The user's `meta`, with its keys and values in the types that they were given in."""
        notes = {key: from_plain(value) for key, value in self.meta.items()}
        if is_list_of_pairs(self.meta.get(PAIRS_KEY)):  # how JSON holds keys that are not text
            notes |= dict(notes.pop(PAIRS_KEY))
        return notes

    @property
    def noted_frame_rate(self) -> float | None:
        """The frame rate in `meta`, which holds for all sources, or None."""
        noted = self.meta.get(FPS)
        is_rate = type(noted) in (int, float) and FPS_RANGE[0] <= self.meta[FPS] <= FPS_RANGE[1]
        return noted if is_rate else None

    @property
    def failures(self) -> list[SkippedEpisode]:
        """The episodes that the run skipped because they raised."""
        return self.run.get("failures", []) if self.run else []

    @property
    def extends(self) -> str | None:
        """In an unfinished run's manifest, the digest of the dataset being extended, or None.

        `collect` stores it under `run`. `rlrec.Recorder` writes no `run`, and uses `digest`.
        """
        return self.run.get("extends") if self.run else self.digest

    def to_dict(self) -> JsonObject:
        content = {"format_version": self.format_version, **vars(self)}
        return content | {"checksum": _checksum(content)}

    def to_text(self) -> str:
        """Returns the JSON to store, which has no credentials and does not name the home folder."""
        return json.dumps(self.with_settings(as_stored).to_dict(), allow_nan=False)

    def with_settings(self, change: Callable[[JsonObject], JsonObject]) -> "Manifest":
        """Returns the manifest with `change` applied to each field that the user's text reaches."""
        settings = {name: getattr(self, name) for name in ("sources", "meta", "history")}
        changed = change(settings | {"failures": self.failures})
        failures = changed.pop("failures")
        run = self.run | {"failures": failures} if self.run and failures else self.run
        return replace(self, run=run, **changed)

    @classmethod
    def from_text(cls, text: str | bytes, name: object) -> "Manifest":
        """Parses and checks a stored manifest. `name` is the dataset's, for messages."""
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
        """Returns the name of a column's array in the store, which is usually its path."""
        return self.columns[path].get("name", path)


def _checksum(content: JsonObject) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def recipe_of_source(source: Source) -> StoredRecipe:
    """Returns the settings that a manifest's source was recorded with, parsed from JSON."""
    return recipe_from_json(source["recipe"])


def build_seed_of(source: Source) -> int | None:
    """Returns the seed that the global generators had when a source's environment was built."""
    return source["starts"]["seed"] if "starts" in source else source.get("seed")


def stored_spaces(observation_space: Space, action_space: Space) -> Spaces:
    return {"observation": space_to_json(observation_space), "action": space_to_json(action_space)}


def check_version(manifest: JsonObject, name: object) -> None:
    if manifest["format_version"] > FORMAT_VERSION:
        raise RlrecError(
            f"{name} has format version {manifest['format_version']}, which is newer than the "
            f"version {FORMAT_VERSION} that this rlrec reads. Upgrade rlrec."
        )


def mask_name(name: str) -> str:
    return f"masks/{name}"
