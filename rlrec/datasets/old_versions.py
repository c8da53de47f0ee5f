"""What is needed only to read the datasets of earlier releases, by their format version."""

import json
import re
from collections.abc import Mapping

from rlrec.base.plain import PAIRS_KEY, is_list_of_pairs, to_plain
from rlrec.base.types import Json, JsonObject
from rlrec.envs.families import FAMILIES
from rlrec.options.stored import recipe_from_json
from rlrec.values.columns import RESET_INFOS

OldSource = Mapping[str, Json]
"""A manifest's `Source`, which may have keys that today's lack, or lack some."""

# Version 1, of release 0.1.0. It also lacks episodes/numbers, which `CommitIndex` works out.


def check_version_1(manifest: JsonObject, known_keys: list[str]) -> None:
    """Raises a `ValueError` unless a manifest without a checksum is one that version 1 wrote."""
    if unknown := manifest.keys() - set(known_keys):
        raise ValueError(f"it has the unknown key {min(unknown)!r}")
    for source in manifest["sources"]:
        recipe = recipe_from_json(source["recipe"])
        if source["seed"] is not None and (recipe.run_seed != source["seed"] or not recipe.env):
            raise ValueError("a source's recipe is not that of its run")


# Version 2, of release 0.2.0. All of this holds for version 1 too.

ROBOMIMIC_MASKS = f"{RESET_INFOS}/mask"
"""The group in which an import kept the masks of a robomimic file, which are now splits."""
_REGISTERED_ID = re.compile(r"-v\d+$|^Meta-World/")
_RENDER_FPS_IS_OFF = re.compile(
    r"\bPendulum|Acrobot|Humanoid|Maze_|FrankaKitchen|frame_skip|MaxAndSkip|RepeatAction"
    r"|highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit-|lane-keep"
)
"""Matches the ids, arguments and wrappers with which `render_fps` is not the rate of steps."""


def is_before_0_3(source: OldSource) -> bool:
    """Returns whether release 0.1.0 or 0.2.0 recorded a source."""
    return source["versions"].get("rlrec") in ("0.1.0", "0.2.0")


def has_unsummed_costs(source: OldSource) -> bool:
    """Returns whether a source's infos may have the cost of only the last step of each repeat."""
    first = {"versions": source.get("first_versions") or source.get("versions", {})}
    return source["recipe"].get("action_repeat", 1) > 1 and is_before_0_3(first)


def has_robomimic_masks(source: OldSource) -> bool:
    """Returns whether a source is an import that may have `ROBOMIMIC_MASKS`."""
    return source["policy"]["kind"] == "imported" and "origin" not in source


def has_scaled_values(source: OldSource) -> bool:
    """Returns whether a source's `values` are still in VecNormalize's scale of the rewards."""
    return "statistics" in source["policy"] and "reward_scale" not in source["policy"]


def has_doubtful_frame_rate(source: OldSource) -> bool:
    """Returns whether a source's stored `fps` may be a display rate, and not the rate of steps.

    Releases before 0.3 stored `render_fps`, which is wrong for some environments and wrappers.
    """
    if not is_before_0_3(source):
        return False
    recipe = recipe_from_json(source["recipe"])
    module, _, name = recipe.env.rpartition(":")
    is_familiar = not module or any(module in family.modules for family in FAMILIES)
    if not (is_familiar and _REGISTERED_ID.search(name)):
        return True
    settings = json.dumps([recipe.env, to_plain(recipe.env_args), recipe.wrappers])
    return bool(_RENDER_FPS_IS_OFF.search(settings))


def with_text_keys_unpacked(meta: JsonObject) -> JsonObject:
    """Returns `meta` with the text keys taken out of its list of pairs, if it has one.

    `to_plain` writes a dict as pairs if one key is not text, and version 2 also did if one began
    with %. The text keys among them must still be found by name.
    """
    if not is_list_of_pairs(pairs := meta.get(PAIRS_KEY)):
        return meta
    unpacked = {key: value for key, value in meta.items() if key != PAIRS_KEY}
    unpacked |= {key: value for key, value in pairs if isinstance(key, str)}
    if others := [pair for pair in pairs if not isinstance(pair[0], str)]:
        unpacked[PAIRS_KEY] = others
    return unpacked
