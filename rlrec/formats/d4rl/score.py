"""The D4RL-normalised score: 0 for its random policy's return, and 100 for its expert's."""

import re

from rlrec.base.types import JsonObject
from rlrec.datasets.manifest import Source, recipe_of_source
from rlrec.datasets.provenance import changes_to
from rlrec.values.columns import REWARDS

NOTE = "D4RL's reference returns were made on older versions of the environments."

# For each of D4RL's tasks: Gymnasium's name, and REF_MIN_SCORE and REF_MAX_SCORE of d4rl/infos.py.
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
# The time limits of D4RL and of Gymnasium, where they are not 1,000.
_TIME_LIMITS = {
    "pen": (100, 200),
    **dict.fromkeys(("hammer", "relocate", "door"), (200,)),
    "maze2d-umaze": (300,),
    "maze2d-medium": (600,),
    "maze2d-large": (800,),
}
_RENDERING = {"render_mode", "width", "height", "camera_id", "camera_name", "default_camera_config"}
_DATASET_KINDS = r"(-(random|medium|expert|replay|full|human|cloned))*"


def d4rl_score(sources: list[Source], mean_return: object) -> JsonObject | None:
    """Returns the normalised score, or None unless all sources are one unchanged D4RL task."""
    tasks = {_task(recipe_of_source(source).env) for source in sources}
    if len(tasks) != 1 or (task := tasks.pop()) is None or not isinstance(mean_return, float):
        return None
    if changes_to(sources, REWARDS) or any(_is_changed(each, task) for each in sources):
        return None
    _, low, high = _REFERENCES[task]
    score = 100 * (mean_return - low) / (high - low)
    return {"score": score, "task": task, "random": low, "expert": high, "note": NOTE}


def _is_changed(source: Source, task: str) -> bool:
    """Returns whether a source's settings make its environment differ from D4RL's task."""
    recipe, limits = recipe_of_source(source), _TIME_LIMITS.get(task, (1000,))
    arguments = dict(recipe.env_args)
    if _REFERENCES[task][0].startswith("Adroit") and arguments.get("reward_type") == "dense":
        del arguments["reward_type"]  # the default, which Minari's specs spell out
    return (
        bool(arguments.keys() - _RENDERING)
        or bool(recipe.wrappers or recipe.reset_options or recipe.reset_options_from)
        or recipe.start_from is not None
        or recipe.end_on_success is not None
        or recipe.action_repeat != 1
        or recipe.max_episode_steps not in (None, *limits)
    )


def _task(env: str) -> str | None:
    """Returns the D4RL task that an environment id or a D4RL dataset name stands for, or None."""
    for task, (name, _, _) in _REFERENCES.items():
        if re.fullmatch(rf"([\w.]+:)?({name}|{task}{_DATASET_KINDS})(-v\d+)?", env):
            return task
    return None
