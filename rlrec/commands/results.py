"""The dicts that the commands return in Python, and print with --json."""

from typing import Literal, NotRequired, TypedDict

from rlrec.base.types import Json, JsonObject
from rlrec.datasets.manifest import HistoryEntry, SkippedEpisode, Source, Spaces

Number = float | list[Json] | None
"""A statistic. It is a list for vector values, and None if it is undefined or not finite."""


class Statistics(TypedDict):
    mean: Number
    std: Number
    min: Number
    max: Number


class Totals(TypedDict):
    episodes: int
    steps: int
    returns: Statistics
    """The statistics of the finite returns of the finished episodes."""
    lengths: Statistics
    non_finite_returns: int


class Scores(Totals):
    """How well some episodes went. An interval has the two ends of a 95% confidence interval."""

    return_interval: list[float] | None
    """That of the mean return, or None if the returns are vectors or are all equal."""
    success_rate: float | None
    success_interval: list[float] | None
    costs: Statistics | None
    """The statistics of the episodes' summed costs, or None if the dataset has no costs."""
    cost_interval: list[float] | None
    unknown_costs: int
    """How many episodes `costs` leaves out, since one of their steps has no finite cost."""


class TaskSummary(Scores):
    """The scores of the episodes that begin with one task."""

    task: str


class SourceSummary(Source, Scores):
    """A source's entry in the manifest, with the scores of its episodes."""

    tasks: list[str]
    """The first few of the source's different tasks. `task_count` counts them all."""
    task_count: int
    attempts: int | None
    """How many episodes were tried, if the source had its own count in a run with conditions."""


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
    observation: Json
    action: Json
    reward: Json
    info: Json


class TaskChange(TypedDict):
    """The step at which an episode's task changes, and the new task."""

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
        "reset_info": Json,
        "steps": list[StepSummary],
        "final_observation": Json,
    },
)


class ColumnStatistics(Statistics):
    over: str
    """What each statistic covers: one "dimension", one "channel", or the whole "array"."""
    not_finite: Number
    q01: Number
    q99: Number
    """The 1% and 99% quantiles."""


class QualityScores(TypedDict):
    """The quality scores, each as a list by episode. None stands for one that an episode lacks."""

    idle: list[float | None]
    jerk: list[float | None]
    saturated: list[float | None]
    unusual_length: list[float | None]
    unusual_return: list[float | None]
    duplicate_of: list[int | None]


class HtmlSummary(TypedDict):
    path: str
    warnings: list[str]


class CardSummary(TypedDict):
    path: str


VideoSummary = TypedDict("VideoSummary", {"path": str, "episode": int, "frames": int, "from": str})


class DatasetSummary(Scores):
    """What `inspect` says of a dataset. Each command that writes one prints this too."""

    path: str
    kind: Literal["dataset"]
    format_version: int
    complete: bool
    note: str | None
    digest: str | None
    bytes: int
    histogram: Histogram
    endings: dict[str, int | None]
    attempts: int | None
    """How many episodes a run with conditions tried, or None for another dataset."""
    kept_rate: float | None
    """The share of the `attempts` that met the conditions."""
    d4rl: D4rlScore | None
    splits: dict[str, int]
    """The number of episodes in each split."""
    columns: dict[str, ColumnSummary]
    spaces: Spaces
    sources: list[SourceSummary]
    tasks: list[TaskSummary]
    """The tasks in the order in which they first come, or the 1,000 with the most episodes."""
    failures: list[SkippedEpisode]
    anomalies: dict[str, dict[str, int]]
    meta: JsonObject
    history: list[HistoryEntry]
    quality: NotRequired[QualityScores]
    """Only `inspect` gives these, and for a large dataset only if they are asked for."""
    # Each key below is present only if `inspect` got the option of that name.
    episode: NotRequired[EpisodeSummary]
    stats: NotRequired[dict[str, ColumnStatistics]]
    html: NotRequired[HtmlSummary]
    video: NotRequired[VideoSummary]
    card: NotRequired[CardSummary]
    recipe: NotRequired[str]


class BatchSummary(TypedDict):
    """What `pad` and `inspect` say of a padded batch."""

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
    spaces: Spaces
    sources: list[Source]
    meta: JsonObject
    history: list[HistoryEntry]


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


class Gap(TypedDict):
    """By how much a second dataset's mean return or success rate is above the first one's."""

    difference: float
    interval: list[float] | None
    """The 95% confidence interval, or None if the returns or their differences do not vary."""
    episodes: int
    """The number of pairs, or without pairs that of the smaller dataset's episodes."""
    resets: int
    """The number of independent pairs or episodes: those that came from one reset count once."""
    # Without pairs, the rest are None.
    wins: int | None
    losses: int | None
    ties: int | None


class EpisodePair(TypedDict):
    """Two episodes with one start. Each list has the first dataset's value, then the second's."""

    seed: int
    episodes: list[int]
    returns: list[float]


class Difference(TypedDict):
    """How a second dataset differs from a first in return and in success."""

    first: str
    second: str
    paired: bool
    why_unpaired: str | None
    pairs: int
    left_out: list[int]
    """For each of the two, how many finished episodes are in no pair, if there are pairs."""
    returns: Gap | None
    success: Gap | None
    most_different: list[EpisodePair]


class VerifyResult(TypedDict):
    ok: bool
    path: str
    episodes: int | None
    steps: int | None
    digest: str | None
    replay: ReplayResult | None
    baseline: Difference | None
    passed: list[str]
    problems: list[str]
    warnings: list[str]


class Comparison(TypedDict):
    """What `inspect` says of several datasets. Each list has an item for each dataset."""

    kind: Literal["comparison"]
    datasets: list[DatasetSummary]
    histograms: list[Histogram]
    """The histograms of the returns, which all have the same edges."""
    coverage: list[float] | None
    """Each dataset's share of the states that any visits, or None without common observations."""
    differences: list[Difference]
    """How each dataset after the first differs from the first."""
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
    first: Json
    second: Json


class DiffResult(TypedDict):
    ok: bool
    first: DiffSide
    second: DiffSide
    tolerance: float | None
    first_difference: ValueDifference | None
    differing_episodes: int
    columns: dict[str, ColumnDifference]
    layout: list[NamedDifference]
    """The columns of transitions that differ in dtype or shape, or that only one dataset has."""
    recipes: list[NamedDifference]
    versions: list[NamedDifference]
    other_columns: list[str]
    """If the transitions are equal, the other columns that differ, such as infos."""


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
    """The path of the dataset that the files were copied from, or None if that is unknown."""
    files: int
    bytes: int


class CacheSummary(TypedDict):
    path: str
    datasets: list[CachedDataset]
    bytes: int
