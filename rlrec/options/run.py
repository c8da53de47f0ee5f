"""The options that leave each episode as it is: how many to record, with what, and to where."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlrec.base.checks import whole_number
from rlrec.base.errors import UsageError
from rlrec.base.threads import usable_cpus
from rlrec.base.types import Keywords
from rlrec.base.windows import IS_WINDOWS
from rlrec.options.declare import PAIRS, SWITCH, Kind, Options, choice, option, text, whole
from rlrec.options.recipe import Recipe
from rlrec.options.sources import SOURCES, SWEEP, PlannedSource, plan_sources

MAX_EPISODES = 2**31
MAX_WORKERS = 4096
MAX_SHARDS = 100_000
MAX_ENVS = 65_536
DEFAULT_PORT = 7532
COMPRESSIONS = ("gzip", "zstd", "none")


@dataclass(frozen=True)
class OutputOptions(Options):
    """The options of every command that writes a dataset."""

    output: Any = option(
        text("OUT", is_path=lambda path: True),
        "The dataset to write. It ends in .h5, .hdf5 or .zarr.",
    )
    compression: str | None = option(
        choice(*COMPRESSIONS), "How to compress OUT. By default gzip in HDF5 and zstd in Zarr."
    )
    overwrite: bool = option(SWITCH, "Replace OUT, once the new one is complete.", False)


class ShardNumber(NamedTuple):
    """Which shard of a run to record: number `part` of `parts`, counted from 0."""

    part: int
    parts: int


def _check_shard(shard: object, flag: str) -> ShardNumber:
    written = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", written)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"{flag} is I/N with I from 0 to N-1, as in 0/4, not {written!r}.")
    return ShardNumber(int(match[1]), int(match[2]))


@dataclass(frozen=True)
class Extent(Options):
    """The options that say how many episodes to record, and how to divide them into shards."""

    episodes: int | None = option(
        whole(1, MAX_EPISODES), "Record N episodes. With conditions, only the kept ones count."
    )
    steps: int | None = option(whole(1, 2**61), "Record exactly N steps, cutting the last episode.")
    shard: ShardNumber | None = option(
        text("I/N", check=_check_shard), "Record only part I of N of the episodes, counted from 0."
    )
    shards: int | None = option(
        whole(1, MAX_SHARDS), "Write the episodes as N datasets in the folder OUT."
    )
    store: str | None = option(
        choice("hdf5", "zarr"),
        "The format of the shards. By default hdf5 on a disk, and zarr on S3.",
    )
    max_failures: int = option(whole(0), "Skip up to N episodes that raise an exception.", 0)
    max_attempts: int | None = option(
        whole(1, MAX_EPISODES),
        "With conditions, give up after N episodes. By default 100 for each one wanted.",
    )
    episodes_per_source: int | None = option(
        whole(1, MAX_EPISODES), "Record N episodes of each source."
    )


def _check_workers(workers: object, flag: str) -> int | str:
    if workers == "auto":
        return "auto"
    return whole_number(workers, f"{flag}, unless it is auto,", 1, MAX_WORKERS)


def _check_seconds(seconds: object, flag: str) -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds < 1e8:
        raise UsageError(f"{flag} is a number of seconds, not {seconds!r}.")
    return seconds


@dataclass(frozen=True)
class Scale(Options):
    """How a run is spread over environments, processes and machines."""

    workers: int | str | None = option(
        Kind("N|auto", _check_workers, lambda word, flag: int(word) if word.isdecimal() else word),
        "Record in N processes.",
    )
    # With --vector it does change the episodes, and the manifest keeps it as the value of `vector`.
    num_envs: int | None = option(
        whole(1, MAX_ENVS), "Run N episodes side by side, for a batched policy or simulator."
    )
    episode_timeout: float | None = option(
        Kind("SECONDS", _check_seconds, word_type=float),
        "Count an episode that takes longer as failed.",
    )
    ray: str | None = option(text("ADDRESS"), "Record on a Ray cluster. 'local' starts one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.episode_timeout and (self.num_envs or 1) > 1:
            raise UsageError("--episode-timeout times one episode at a time. Drop --num-envs.")
        if self.ray and IS_WINDOWS:
            raise UsageError("--ray does not run on Windows. Use --workers, or run rlrec in WSL.")

    @property
    def processes(self) -> int:
        """The number of processes to use on this machine."""
        if self.ray or self.workers == "auto":
            return usable_cpus()
        return int(self.workers or 1)

    @property
    def in_workers(self) -> bool:
        """Whether the episodes run in other processes than this one."""
        return bool(self.ray or self.episode_timeout or self.processes > 1)


@dataclass(frozen=True)
class Address(Options):
    """Where the page of `view`, or of a person who plays, is served."""

    host: str | None = option(
        text("HOST"), "The address to serve the page on. By default only this machine can connect."
    )
    port: int | None = option(
        whole(0, 65_535),
        f"The port to serve the page on. By default {DEFAULT_PORT}, if it is free.",
    )


@dataclass(frozen=True)
class CollectOptions(Address, Scale, Recipe, Extent, OutputOptions):
    """All the options of `collect`. A source is one environment with one policy."""

    sources: tuple[Keywords, ...] = option(SOURCES, "The settings of each source. It has no flag.")
    sweep: Mapping[str, Any] = option(
        SWEEP,
        "Record each listed value of an environment's argument, of epsilon or of action-noise.",
    )
    controls: Any = option(
        text("FILE", is_path=lambda path: True),
        "For a person who plays, a TOML file that says which keys give which actions.",
    )
    strict: bool = option(SWITCH, "Make a NaN or a value out of bounds an error.", False)
    trust_code: bool = option(
        SWITCH, "Allow the Python code that the dataset of --start-from names to run.", False
    )
    meta: Mapping[str, Any] = option(PAIRS, "Store a note with the dataset.")
    resume: bool = option(
        SWITCH, "Continue or extend the run that is at OUT, if there is one.", False
    )
    allow_changes: bool = option(
        SWITCH,
        "Let a resume continue with a changed policy or environment, as a new source.",
        False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_extent()
        self._check_playing()
        searches = self.has_conditions
        if self.max_attempts and not searches:
            raise UsageError("--max-attempts bounds a search. Add a condition, such as --success.")
        if searches and (self.steps or "unfinished" in self.ended):
            raise UsageError(
                "Conditions judge whole episodes, so they go with --episodes, and none is "
                "unfinished. For a number of steps, use `rlrec select --steps` afterwards."
            )
        if self.ray and any(
            each.recipe.device in ("cuda", "auto") for each in self.planned_sources
        ):
            raise UsageError("--ray's workers have no GPU. Drop --device, or use --shard.")
        if len(kinds := {each.recipe.vector for each in self.planned_sources}) > 1:
            raise UsageError(
                "Some sources are batched simulators, and others single ones. Add --vector, or "
                "record them apart and join them with `rlrec concat`."
            )
        object.__setattr__(self, "vector", kinds.pop())
        if self.vector and self.episode_timeout:
            raise UsageError(
                "--episode-timeout times one episode at a time, and a batched simulator steps "
                "many together. Drop it, or record single environments."
            )

    def _check_env_settings(self) -> None:
        """Checks nothing: a source may add what these settings lack, so each checks its own."""

    @functools.cached_property
    def planned_sources(self) -> list[PlannedSource]:
        """The run's sources, each with its settings and its share of the episodes."""
        return plan_sources(self, self.sources, self.sweep, self.episodes_per_source)

    @property
    def is_played(self) -> bool:
        """Whether a person plays the episodes."""
        return any(each.recipe.has_person for each in self.planned_sources)

    @property
    def has_conditions(self) -> bool:
        """Whether some episodes may not be kept, which a person who plays can decide too."""
        return super().has_conditions or (self.is_played and not self.steps)

    def _check_playing(self) -> None:
        if not self.is_played:
            if (self.controls, self.host, self.port) != (None, None, None):
                raise UsageError(
                    "--controls, --host and --port are for a person. Add --policy human."
                )
        elif not all(each.recipe.has_person for each in self.planned_sources):
            raise UsageError(
                "A person plays all sources of a run or none. Record the others apart, and join "
                "them with `rlrec concat`."
            )
        elif self.in_workers or self.shards or (self.num_envs or 1) > 1:
            raise UsageError(
                "A person plays one episode at a time. Drop --workers, --num-envs, --shards, --ray "
                "and --episode-timeout."
            )

    @property
    def quotas(self) -> list[int]:
        """The number of episodes for each source, or an empty list if the sources have weights."""
        return [each.episodes for each in self.planned_sources if each.episodes]

    @property
    def total_episodes(self) -> int | None:
        """The number of episodes of all sources and shards together, or None with --steps."""
        return sum(self.quotas) or self.episodes

    def _check_extent(self) -> None:
        """Refuses a combination of --episodes, --steps and shard options that makes no sense."""
        episodes = self.total_episodes
        if self.quotas and (self.steps or self.episodes not in (None, episodes)):
            raise UsageError("Each source has its own episodes. Drop --episodes and --steps.")
        if (episodes is None) == (self.steps is None):
            raise UsageError("Give either --episodes N or --steps N.")
        if self.shard and self.shards:
            raise UsageError("--shard records one part, and --shards all of them. Give only one.")
        if self.store and not self.shards:
            raise UsageError("--store is for --shards. Otherwise the ending of OUT picks it.")
        if not (parts := self.shard.parts if self.shard else self.shards):
            return
        if episodes is None:
            raise UsageError("Shards divide --episodes. For steps, give each job its own --seed.")
        # A search divides the count of each source.
        if parts > (count := max(self.quotas) if self.quotas and self.has_conditions else episodes):
            raise UsageError(f"{count} episodes cannot fill {parts} shards. Use fewer shards.")
