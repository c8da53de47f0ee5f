"""Telling by its arrays which tool wrote a file, and so what its rows mean."""

import os
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.formats.arrays.markers import blank_rows, holds_flags, stops_of
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing import layouts, roles
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.rows import Mapped
from rlrec.formats.importing.source import Request
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, SPLITS, TERMINATEDS, paths_under

_Keys = dict[str, str]
_OGBENCH_ARRAYS = {OBSERVATIONS, ACTIONS, "terminals", "qpos", "qvel", "button_states", "valids"}
_VALIDATION_TWIN = "-val.npz"
_DREAMER_SIGNS = {"discount", "is_first", "step_type", "count"}
_DREAMER_ENDS = {"is_last", "is_terminal", "done"}
_DREAMER_SIGNALS = {"action", "reward", "logprob", *_DREAMER_ENDS, *_DREAMER_SIGNS}


def recognise(file: ArrayFile, request: Request) -> _Keys:
    """Sets the file's layout if its arrays show which tool wrote it.

    Returns the --key options to import it with: that tool's defaults, and the user's.
    """
    names, keys = set(file.arrays), request.keys
    if file.is_own:
        # An export of imported data has the simulator's state as D4RL has.
        is_imported = all(each["policy"]["kind"] == "imported" for each in file.kept.sources)
        file.layout = layouts.D4RL if is_imported and "terminals" in names else file.layout
        return keys
    if {"stepid", "is_first"} <= names:
        raise RlrecError(
            f"{file.name} is from the replay of the JAX DreamerV3, whose chunks rlrec does not "
            "link. Save each episode as a file of its own, with each action beside its result."
        )
    if _is_ogbench(file, request):
        return _read_ogbench(file, request) | keys
    if (firsts := _dreamer_reset_rows(file)) is not None:
        return roles.with_layouts_keys(_read_dreamer(file, request, firsts), keys)
    if {"action", "observations/qpos"} <= names and not set(map(roles.role_named, names)) & set(
        roles.FLAGS
    ):
        file.layout = layouts.COMPRESSED_ALOHA if file.attributes.get("compress") else layouts.ALOHA
        file.cuts = np.array([file.arrays["action"].length]) if file.cuts is None else file.cuts
        file.discard("compress_len", "each image tells where it ends")
    elif {"terminals", "discrete_action"} <= names or {"episode_terminals", "version"} <= names:
        file.layout = layouts.D3RLPY_1 if "version" in names else layouts.D3RLPY_0
    elif {"obs", "acts", "terminal"} <= names and (file.cuts is not None or "indices" in names):
        file.layout = layouts.IMITATION
    elif {"episode_starts", "episode_returns"} <= names:
        file.layout = layouts.STABLE_BASELINES
        file.discard("episode_returns", "the returns follow from the rewards")
    elif {OBSERVATIONS, ACTIONS, "terminals"} <= names and file.layout == layouts.STEPS:
        file.layout = layouts.D4RL
    elif {OBSERVATIONS, ACTIONS, "terminals", "infos/qpos"} <= names and file.stretch_names:
        file.layout = replace(file.layout, early_infos=layouts.D4RL.early_infos)
    return keys


def _is_ogbench(file: ArrayFile, request: Request) -> bool:
    """Returns whether a file is OGBench's. Its array names alone are too common to tell."""
    names, terminals = set(file.arrays), file.arrays.get("terminals")
    if not (terminals and ACTIONS in names and names <= _OGBENCH_ARRAYS and holds_flags(terminals)):
        return False
    if request.keys.keys() & {*roles.FLAGS, roles.FINAL_ROWS}:
        return False
    if "valids" in names:  # as its loader's compact form has
        return True
    stops, actions = stops_of(terminals.rows, "terminals"), file.arrays[ACTIONS]
    lengths = np.diff(stops, prepend=0)
    if not lengths.sum() == terminals.length == actions.length or lengths.min(initial=2) < 2:
        return False
    # OGBench's own episodes have one length. rlrec's exports have a zero action in each last row.
    if len(set(lengths)) > 1 and len(blank_rows(actions.at(stops - 1))) < len(stops):
        return False
    file_names = [request.path, *file.stretch_names]
    has_validation_file = any(name.endswith(_VALIDATION_TWIN) for name in file_names) or bool(
        _validation_file(request)
    )
    # OGBench's episodes have a round number of steps, and one more row.
    has_its_lengths = len(set(lengths)) == 1 and lengths[0] % 100 == 1
    return has_validation_file or has_its_lengths or bool(names & {"qpos", "qvel"})


def _validation_file(request: Request) -> str | None:
    """Returns the name of OGBench's validation file beside the imported one, or None."""
    path = request.path.removesuffix(".npz") + _VALIDATION_TWIN
    return os.path.basename(path) if os.path.isfile(path) else None


def _read_ogbench(file: ArrayFile, request: Request) -> _Keys:
    """Gives a file OGBench's layout and splits.

    Returns the --key option that names the flags of the rows with only a final observation.
    """
    file.layout = layouts.OGBENCH
    is_held_out = np.array([name.endswith(_VALIDATION_TWIN) for name in file.stretch_names])
    if is_held_out.any():
        file.episodes[f"{SPLITS}/train"] = Array(~is_held_out)
        file.episodes[f"{SPLITS}/val"] = Array(is_held_out)
    elif twin := _validation_file(request):
        file.uses[twin] = "not read: give both files to get the splits train and val"
    if "valids" in file.arrays:
        file.discard("terminals", "valids tells the same")
        return {roles.FINAL_ROWS: f"{roles.INVERTED}valids"}
    return {roles.FINAL_ROWS: "terminals"}


def _dreamer_reset_rows(file: ArrayFile) -> np.ndarray | None:
    """Returns each episode's first row if the file looks like Dreamer's, and else None.

    Dreamer stores the reset as a row with a zero action and reward.
    """
    arrays = file.arrays
    if not ({"action", "reward"} <= arrays.keys() and _DREAMER_SIGNS & arrays.keys()):
        return None
    others = set(map(roles.role_named, arrays.keys() - _DREAMER_SIGNALS))
    action, reward = arrays["action"], arrays["reward"]
    is_vector = action.rows.dtype.kind == "f" and len(action.shape) == 2
    # A discrete action of 0 is common, so such a file needs more of Dreamer's array names.
    is_telling = is_vector or ("discount" in arrays and bool({"is_first", "image"} & arrays.keys()))
    if others & {NEXT_OBSERVATIONS, *roles.FLAGS} or not is_telling or action.length < 1:
        return None
    if any(each.length == action.length + 1 for each in arrays.values()):
        return None  # the reset has a row only among the observations
    signals = [arrays[name] for name in (arrays.keys() & _DREAMER_SIGNALS) - {"count"}]
    if not all(each.is_numbers and each.length == action.length for each in signals):
        return None
    firsts = np.zeros(1, np.int64) if file.cuts is None else np.append(0, file.cuts[:-1])
    if "is_first" in arrays:
        firsts = np.union1d(firsts, stops_of(arrays["is_first"].rows, "is_first") - 1)
    elif "step_type" in arrays:  # V-D4RL's loader lets an episode go on in the next file
        is_first = Mapped(arrays["step_type"].rows, np.logical_not)
        firsts = stops_of(is_first, "step_type") - 1
    elif "done" in arrays:
        firsts = np.union1d(firsts, stops_of(arrays["done"].rows, "done"))
        firsts = firsts[firsts < action.length]
    if not len(firsts):
        return None

    def are_blank(rows: np.ndarray) -> bool:
        return not any(each.at(rows).rows[:].any() for each in (action, reward))

    may_be_rlds = {"observation", "is_last"} <= arrays.keys() and are_blank(
        np.append(firsts[1:], action.length) - 1
    )
    return firsts if are_blank(firsts) and not may_be_rlds else None


def _read_dreamer(file: ArrayFile, request: Request, firsts: np.ndarray) -> _Keys:
    """Gives a file the layout of Dreamer or a relative, and returns the keys of its arrays."""
    arrays, keys = file.arrays, {ACTIONS: "action", REWARDS: "reward"}
    file.layout = layouts.DRQ if "observation" in arrays else layouts.DREAMER
    file.layout = layouts.PL_DREAMER if "count" in arrays else file.layout
    file.cuts = np.append(firsts[firsts > 0], arrays["action"].length)
    for name in ("is_first", "is_last", "step_type", "count"):
        file.discard(name, "it follows from the episodes")
    if "is_terminal" in arrays:
        keys[TERMINATEDS] = "is_terminal"
    elif "discount" in arrays:
        keys[TERMINATEDS] = name = "discount of 0"
        arrays[name] = Array(Mapped(arrays["discount"].rows, np.logical_not))
        file.discard("done", "it follows from the episodes")
    elif "done" in arrays:
        keys[roles.DONES] = "done"
    action_space = request.spaces[1] if request.spaces else None
    if isinstance(action_space, spaces.Discrete) and arrays["action"].shape[1:] == (
        action_space.n,
    ):
        start = action_space.start
        arrays["action"] = Array(Mapped(arrays["action"].rows, lambda rows: start + rows.argmax(1)))
    # Crafter's recorder puts its infos beside the image.
    usual_names = (
        ("observation", "obs", "image") if "semantic" in arrays else ("observation", "obs")
    )
    observation_names = paths_under(arrays, *usual_names) or [
        name
        for name, array in arrays.items()
        if name not in {*_DREAMER_SIGNALS, *keys.values()} and not name.startswith("log_")
        if array.length == file.cuts[-1]
    ]
    if len(observation_names) == 1:
        return keys | {OBSERVATIONS: observation_names[0]}
    return keys | {f"{OBSERVATIONS}/{file.as_path(name)}": name for name in observation_names}
