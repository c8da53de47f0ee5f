"""The names that a LeRobot dataset has for its files and columns."""

INFO = "meta/info.json"
TASKS = "meta/tasks.parquet"
NOTES = "meta/rlrec.json"
"""The dataset's `meta`. LeRobot ignores this file, but warns of unknown keys in its own."""
NAMES = "feature_names"
"""The key in an imported dataset's `meta` of the names of joints and the like."""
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


def file_indices(number: int, prefix: str = "") -> dict[str, int]:
    """Where the file of this number lies, as a template's fields or as an episode's columns."""
    chunk, file = divmod(number, FILES_IN_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}
