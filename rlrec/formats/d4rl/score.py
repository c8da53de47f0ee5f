"""The D4RL-normalised score: 0 for its random policy's return, and 100 for its expert's."""

import re
from typing import Any

from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import filters_changing
from rlrec.values.columns import REWARDS

NOTE = "D4RL's reference returns were made on older versions of the environments."

# By D4RL's name: Gymnasium's, and REF_MIN_SCORE and REF_MAX_SCORE from D4RL's d4rl/infos.py.
_REFERENCES = {
    "halfcheetah": ("HalfCheetah", -280.178953, 12135.0),
    "hopper": ("Hopper", -20.272305, 3234.3),
    "walker2d": ("Walker2d", 1.629008, 4592.3),
    "ant": ("Ant", -325.6, 3879.7),
    "pen": ("AdroitHandPen", 96.262799, 3076.8331017826877),
    "hammer": ("AdroitHandHammer", -274.856578, 12794.134825156867),
    "relocate": ("AdroitHandRelocate", -6.425911, 4233.877797728884),
    "door": ("AdroitHandDoor", -56.512833, 2880.5693087298737),
    "maze2d-umaze": ("PointMaze_UMaze", 23.85, 161.86),
    "maze2d-medium": ("PointMaze_Medium", 13.13, 277.39),
    "maze2d-large": ("PointMaze_Large", 6.7, 273.99),
}
_DATASET_KINDS = r"(-(random|medium|expert|replay|full|human|cloned))*"


def d4rl_score(sources: list[Source], mean_return: Any) -> dict[str, Any] | None:
    """None unless all the sources are one of its tasks, with the rewards as that gave them."""
    tasks = {_task(source["recipe"].get("env") or "") for source in sources}
    if len(tasks) != 1 or (task := tasks.pop()) is None or not isinstance(mean_return, float):
        return None
    if any(filters_changing(source, REWARDS) for source in sources):
        return None
    _, low, high = _REFERENCES[task]
    score = 100 * (mean_return - low) / (high - low)
    return {"score": score, "task": task, "random": low, "expert": high, "note": NOTE}


def _task(env: str) -> str | None:
    for task, (name, _, _) in _REFERENCES.items():
        if re.fullmatch(rf"([\w.]+:)?({name}|{task}{_DATASET_KINDS})(-v\d+)?", env):
            return task
    return None
