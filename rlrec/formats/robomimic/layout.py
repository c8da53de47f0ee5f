"""The names that the export and the import of robomimic's files agree on."""

import json
from dataclasses import dataclass, field

from rlrec.base.types import Json, JsonObject
from rlrec.values.columns import RESET_INFOS

ENV_ARGS, MODEL_FILE, EPISODE_META, STATES = "env_args", "model_file", "ep_meta", "states"
LENGTH, TOTAL, SUCCESS = "num_samples", "total", "success"
LIBERO_SIGNATURE = {"problem_info", "bddl_file_name"}
"""The attributes that tell a reader that each observation came after its row's action."""
INITIAL_STATE = "initial_state"
"""The group in which Isaac Lab notes the scene after the reset."""
FLAT = "flat"
"""robomimic's key for an observation that is one vector."""
DEMO_NAMES = f"{RESET_INFOS}/demo_name"
"""The column that keeps the demonstrations' names, unless they count from 0 without a gap."""


@dataclass
class Original:
    """How an imported file was laid out. Its fields are the details of the dataset's origin.

    Sets are dicts, so that the details of joined imports are joined too.
    """

    is_after: bool
    """Whether a row's observation came after its action, as in LIBERO."""
    types: dict[str, list[Json]] = field(default_factory=dict)
    """Maps the name of each numeric array of a demonstration to its dtype and its row shape.

    An attribute of numbers, or of several texts, is here too: a demonstration's as `@NAME`, and
    the file's as `@@NAME`.
    """
    long: dict[str, bool] = field(default_factory=dict)
    """The arrays that have one more row than their demonstration has steps."""
    once: dict[str, bool] = field(default_factory=dict)
    """For each array with one value for its whole demonstration, whether it has an axis of rows."""
    attributes: dict[str, bool] = field(default_factory=dict)
    """The attributes of the demonstrations."""
    file_attributes: dict[str, bool] = field(default_factory=dict)
    """The attributes outside the demonstrations, whose values are in the dataset's `meta`."""
    owners: dict[str, str] = field(default_factory=dict)
    """For each attribute called OWNER@NAME, the member of its file or demonstration that has it."""
    are_all_done: bool = False
    """Whether `dones` is set in the last row of every demonstration."""


def json_object(text: object) -> JsonObject:
    """Returns the JSON object in an attribute, which is empty if that holds anything else."""
    try:
        found = json.loads(text) if isinstance(text, str | bytes) else None
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def shared_task(meta: JsonObject) -> Json:
    """Returns the instruction that LIBERO gives all the demonstrations of a file, or None."""
    return json_object(meta.get("problem_info")).get("language_instruction")
