"""The names that a LeRobot dataset has for its files and columns."""

from typing import TypedDict

from rlrec.base.types import JsonObject

INFO = "meta/info.json"
MODALITY = "meta/modality.json"
"""GR00T's description of the parts of the state and of the action."""
TEXTS = "meta/{}.parquet"
TASKS, SUBTASKS = "tasks", "subtasks"
"""The tables of texts, which a column such as `task_index` refers to by their numbers."""
NOTES = "meta/rlrec.json"
"""The file with the dataset's `meta`. LeRobot ignores it, but warns of unknown keys in its own."""
FILES_IN_CHUNK = 1000
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA = f"data/{_NUMBERED}.parquet"
EPISODES = f"meta/episodes/{_NUMBERED}.parquet"
VIDEO = f"videos/{{video_key}}/{_NUMBERED}.mp4"

REWARD, DONE, TRUNCATED, SUCCESS = "next.reward", "next.done", "next.truncated", "next.success"
TIMESTAMP = "timestamp"
FRAME_INDEX, EPISODE_INDEX, INDEX, TASK_INDEX = INDICES = (
    "frame_index", "episode_index", "index", "task_index",
)  # fmt: skip
TOLERANCE_SECONDS = 1e-4
"""How far a timestamp may be from its frame before LeRobot refuses it."""
MILLIMETRES_IN_METRE = 1000
EPISODE_FACTS = "episodes/reset_infos/episode"
"""The columns in which an import puts the further columns of the table of episodes."""


class Details(TypedDict, total=False):
    """What an import notes in a dataset's origin, for an export to give back."""

    features: dict[str, JsonObject]
    """The entries of `meta/info.json`."""
    types: dict[str, tuple[str, list[int]]]
    """The dtype of each array in the file, and the shape of its rows."""
    arrow_types: dict[str, str]
    """For each column that is neither text nor an array, its Arrow schema in hexadecimal."""
    texts: dict[str, list[tuple[int, str]]]
    """Each table's texts with their numbers, where an export would not number them so."""
    numbered: dict[str, str]
    """For each further column that holds the numbers of texts, the name of their table."""
    modality: str
    """The text of `meta/modality.json`."""
    tools: str
    """The tools that the language columns can call, as JSON."""


def is_depth(feature: JsonObject) -> bool:
    info = camera_info(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def camera_info(feature: JsonObject) -> JsonObject:
    """Returns a camera's `info`, which older versions call `video_info`."""
    return (feature.get("video_info") or {}) | (feature.get("info") or {})


def groots_camera(name: str, entry: JsonObject | None) -> str:
    """Returns the feature that an entry under `video` in `meta/modality.json` stands for."""
    return (entry or {}).get("original_key") or f"observation.images.{name}"


def file_indices(number: int, prefix: str = "") -> dict[str, int]:
    """Returns the chunk and file index of the file with this number, under LeRobot's names."""
    chunk, file = divmod(number, FILES_IN_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}
