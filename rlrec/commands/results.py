"""What the commands return in Python, and print with --json. Each is a plain dict."""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

if TYPE_CHECKING:  # the command line imports this module before it knows that it needs NumPy
    from rlrec.datasets.manifest import HistoryEntry, PolicyEntry, SkippedEpisode, Source, Spaces

Number = float | list[Any] | None
"""A list where the values are vectors, and None where JSON has no number for it."""


class Statistics(TypedDict):
    mean: Number
    std: Number
    min: Number
    max: Number


class Totals(TypedDict):
    episodes: int
    steps: int
    returns: Statistics
    """Of the finished episodes whose return is finite."""
    lengths: Statistics
    non_finite_returns: int


class SourceSummary(Totals):
    """A source of the manifest, and the totals of its episodes."""

    recipe: dict[str, Any]
    seed: int | None
    policy: "PolicyEntry"
    versions: dict[str, str]
    first_versions: NotRequired[dict[str, str]]
    env_hashes: NotRequired[list[str]]
    filter_hashes: NotRequired[list[str]]
    script_hashes: NotRequired[list[str]]
    files: NotRequired[dict[str, str]]
    variant: NotRequired[str]
    transformed: NotRequired[list[str]]
    later_filters: NotRequired[list[str]]
    minari_specs: NotRequired[dict[str, str]]
    success_rate: float | None
    tasks: list[str]
    """The first few of its `task_count` different ones."""
    task_count: int
    attempts: int | None
    """If it had a count of its own in a search."""


class ColumnSummary(TypedDict):
    shape: list[int]
    dtype: str
    bytes: NotRequired[int | None]


class Histogram(TypedDict):
    edges: list[float]
    counts: list[int]


class D4rlScore(TypedDict):
    score: float
    task: str
    random: float
    expert: float
    note: str


class StepSummary(TypedDict):
    step: int
    observation: Any
    action: Any
    reward: Any
    info: Any


class TaskChange(TypedDict):
    """The task that an episode has from a step on."""

    step: int
    task: str


EpisodeSummary = TypedDict(
    "EpisodeSummary",
    {
        "index": int,
        "seed": int | None,
        "source": int,
        "task": str | None,
        "later_tasks": list[TaskChange],
        "splits": list[str],
        "length": int,
        "return": Number,
        "terminated": bool,
        "truncated": bool,
        "unfinished": bool,
        "reset_info": Any,
        "steps": list[StepSummary],
        "final_observation": Any,
    },
)


class ColumnStatistics(Statistics):
    over: str
    not_finite: Number


class HtmlSummary(TypedDict):
    path: str
    warnings: list[str]


class CardSummary(TypedDict):
    path: str


VideoSummary = TypedDict("VideoSummary", {"path": str, "episode": int, "frames": int, "from": str})


class DatasetSummary(Totals):
    """Of `inspect`, and of each command that writes a dataset."""

    path: str
    kind: Literal["dataset"]
    format_version: int
    complete: bool
    note: str | None
    digest: str | None
    bytes: int
    histogram: Histogram
    endings: dict[str, int | None]
    success_rate: float | None
    attempts: int | None
    """Of a run with conditions, and the share of them that it kept."""
    kept_rate: float | None
    d4rl: D4rlScore | None
    splits: dict[str, int]
    """How many episodes each split has, by its name."""
    columns: dict[str, ColumnSummary]
    spaces: "Spaces"
    sources: list[SourceSummary]
    failures: list["SkippedEpisode"]
    anomalies: dict[str, dict[str, int]]
    meta: dict[str, Any]
    history: list["HistoryEntry"]
    # Each of the rest comes with the option of its name.
    episode: NotRequired[EpisodeSummary]
    stats: NotRequired[dict[str, ColumnStatistics]]
    html: NotRequired[HtmlSummary]
    video: NotRequired[VideoSummary]
    card: NotRequired[CardSummary]
    recipe: NotRequired[str]


class BatchSummary(TypedDict):
    """Of `pad`, and of `inspect` for a padded batch."""

    path: str
    kind: Literal["padded"]
    format_version: int
    bytes: int
    rows: int
    episodes: int
    steps: int
    cut_steps: int
    digest: str | None
    length: int
    discount: float
    overlong: str
    value_from: str | None
    gae: float | None
    returns: Statistics
    lengths: Statistics
    columns: dict[str, ColumnSummary]
    spaces: "Spaces"
    sources: list["Source"]
    meta: dict[str, Any]
    history: list["HistoryEntry"]


class ExportResult(Totals):
    path: str
    format: str
    digest: str | None
    columns: dict[str, ColumnSummary]
    left_out: list[str]
    notes: list[str]
    bytes: int


class FirstDifference(TypedDict):
    episode: int
    step: int
    column: str | None


class ReplayResult(TypedDict):
    episodes: int
    skipped: int
    differing: int
    first_difference: FirstDifference | None


class VerifyResult(TypedDict):
    ok: bool
    path: str
    episodes: int | None
    steps: int | None
    digest: str | None
    replay: ReplayResult | None
    passed: list[str]
    problems: list[str]
    warnings: list[str]


class Comparison(TypedDict):
    """Of `inspect` for several datasets. Each list has an item for each of them."""

    kind: Literal["comparison"]
    datasets: list[DatasetSummary]
    histograms: list[Histogram]
    """Of the returns, with the same edges."""
    coverage: list[float] | None
    """The share of the states that any of them visits. None if they share no observations."""
    html: NotRequired[HtmlSummary]


class DiffSide(TypedDict):
    path: str
    episodes: int
    steps: int
    digest: str | None


class ValueDifference(TypedDict):
    episode: int
    step: int
    column: str
    first: str
    second: str
    amount: float | None


class ColumnDifference(TypedDict):
    rows: int
    largest: float | None


class NamedDifference(TypedDict):
    name: str
    first: Any
    second: Any


class DiffResult(TypedDict):
    ok: bool
    first: DiffSide
    second: DiffSide
    tolerance: float | None
    first_difference: ValueDifference | None
    differing_episodes: int
    columns: dict[str, ColumnDifference]
    layout: list[NamedDifference]
    """The columns of the transitions whose dtypes or shapes differ, or that only one has."""
    recipes: list[NamedDifference]
    versions: list[NamedDifference]
    other_columns: list[str]
    """Those outside the digest whose checksums differ, if the digests are equal."""


class ListedEnv(TypedDict):
    id: str
    heuristic: bool


class MissingFamily(TypedDict):
    family: str
    example: str
    install: str


class EnvList(TypedDict):
    envs: list[ListedEnv]
    missing: list[MissingFamily]


class CachedDataset(TypedDict):
    dataset: str | None
    """The one that the files were made from, if they say."""
    files: int
    bytes: int


class CacheSummary(TypedDict):
    path: str
    datasets: list[CachedDataset]
    bytes: int
