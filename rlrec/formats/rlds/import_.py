"""The import of RLDS, from TensorFlow Datasets or from envlogger's Riegeli files."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.base.wording import counted
from rlrec.datasets.view import rows_in_block
from rlrec.formats.arrays.columns import add_tasks
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.containers.tables import copied
from rlrec.formats.importing.file import Array, ArrayFile, array_with_gaps, key_flag
from rlrec.formats.importing.layouts import ENVLOGGER
from rlrec.formats.importing.roles import FINAL_ROWS
from rlrec.formats.importing.rows import block_rows, blocks_of
from rlrec.formats.importing.source import Imported, Provenance, Request, warn_of_empty_episodes
from rlrec.formats.old_versions import old_rlds_has_final_rows
from rlrec.formats.rlds import layout, tfds_folder
from rlrec.formats.rlds.layout import DISCOUNT, INSTRUCTION, IS_FIRST, IS_LAST, IS_TERMINAL, REWARD
from rlrec.values.columns import (
    ACTIONS,
    EXTRAS,
    INFOS,
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    TERMINATEDS,
    Block,
    paths_under,
)
from rlrec.values.infos import pack_values
from rlrec.values.robot_names import STATE
from rlrec.values.snapshot import snapshot_info
from rlrec.values.types import Value

FORMAT = "rlds"
_KEYS = {ACTIONS: "action", REWARDS: REWARD, TERMINATEDS: IS_TERMINAL, INFOS: "info"}
_INSTRUCTIONS = (INSTRUCTION, f"observation/natural_{INSTRUCTION}", f"observation/{INSTRUCTION}")

_ENVLOGGER_MARK = "metadata.riegeli"


def _is_envloggers(path: str) -> bool:
    return os.path.isfile(f"{path}/{_ENVLOGGER_MARK}")


def recognises(path: str) -> bool:
    return _is_envloggers(path) or bool(tfds_folder.version_folders(path))


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    """Opens an RLDS dataset, from TensorFlow Datasets or from envlogger, for import."""
    opener = _open_envlogger if _is_envloggers(request.path) else tfds_folder.open_tfds
    with opener(request) as file:
        assert file.cuts is not None
        keys_given, lengths = dict(request.keys), np.diff(file.cuts, prepend=0)
        lasts, choice = file.cuts[lengths > 0] - 1, keys_given.pop(FINAL_ROWS, None)
        if file.final_rows is None and (choice or (choice is None and _has_final_rows(file))):
            file.final_rows = lasts
        has_finals = file.final_rows is not None
        if empty := int((lengths == 0).sum()):
            warn_of_empty_episodes(file.name, counted(empty, "episode"))
        keys = _unusual_flags(file, {IS_FIRST: (file.cuts - lengths)[lengths > 0], IS_LAST: lasts})
        notes = file.attributes.get(layout.OWN_NOTES, layout.OwnNotes(has_finals))
        file.layout = replace(file.layout, with_actions=(DISCOUNT, *notes.with_actions))
        _drop_usual_discounts(file, file.cuts[lengths > has_finals] - 1, has_finals)
        texts = [name for name, array in file.arrays.items() if not array.is_numbers]
        if instructions := [name for name in _INSTRUCTIONS if name in texts]:
            _take_instructions(file, instructions[0], file.cuts)
        observed = [name for name in paths_under(file.arrays, "observation") if name not in texts]
        for name in observed:
            is_whole = observed == [f"observation/{STATE}"]
            key = "" if is_whole else file.as_path(name).removeprefix("observation")
            keys[OBSERVATIONS + key] = name
        yield imported_as_laid_out(file, keys | _KEYS, replace(request, keys=keys_given))


def _unusual_flags(file: ArrayFile, usual_rows: dict[str, np.ndarray]) -> dict[str, str]:
    """Drops `is_first` and `is_last` if they mark exactly the episodes' first and last rows.

    Returns `{extra's path: name}` for a flag that marks other rows, so that it is kept.
    """
    keys = {}
    for name, usual in usual_rows.items():
        if flags := file.arrays.get(name):
            rows = [start + np.flatnonzero(block) for start, block in blocks_of(flags.rows)]
            if np.array_equal(np.concatenate(rows), usual):
                file.discard(name, "it follows from the episodes")
            else:
                keys[f"{EXTRAS}/{name}"] = name
    return keys


def _drop_usual_discounts(file: ArrayFile, lasts: np.ndarray, has_finals: bool) -> None:
    """Drops the discounts if they follow from how each episode ends, and notes the rule."""
    discounts = file.arrays.get(DISCOUNT)
    if not (discounts and discounts.is_numbers and len(discounts.shape) == 1):
        return
    ends = np.stack([lasts - has_finals, lasts], axis=1)
    for start, block in blocks_of(discounts.rows):
        if not np.isin(start + np.flatnonzero(block != 1), ends).all():
            return
    flags = file.arrays.get(IS_TERMINAL, Array(np.zeros(discounts.length, bool)))
    terminated = flags.at(lasts).rows[:].reshape(len(lasts), -1).any(axis=1)
    pairs, rule = discounts.at(ends.reshape(-1)).rows[:].reshape(-1, 2), dict[str, list[int]]()
    for ending, own in ("terminated", pairs[terminated]), ("truncated", pairs[~terminated]):
        if len(own) and ((own != own[0]).any() or not np.isin(own, (0, 1)).all()):
            return
        if len(own):
            rule[ending] = own[0].astype(int).tolist()
    file.details[layout.DISCOUNTS] = rule
    file.discard(DISCOUNT, "it is 1 until an episode ends")


def _take_instructions(file: ArrayFile, name: str, cuts: np.ndarray) -> None:
    """Uses the array `name` as the steps' tasks.

    If the instruction in an episode's final-observation row differs from that of its last step, it
    is kept in an episode column. `cuts` has the index one past each episode's last row.
    """
    texts, file.details[layout.INSTRUCTION_FEATURE] = file.arrays[name], name
    if file.final_rows is not None:
        final, before = (texts.at(np.maximum(cuts - back, 0)).rows[:] for back in (1, 2))
        if (differs := (final != before) & (np.diff(cuts, prepend=0) > 1)).any():
            file.episodes[layout.FINAL_INSTRUCTION] = Array(final, differs)
    add_tasks(file, name)


def _has_final_rows(file: ArrayFile) -> bool:
    """Returns whether each episode's last row holds only its final observation, or asks the user.

    By RLDS's rule, that row's action and reward mean nothing. Many datasets have real ones there.
    """
    if notes := file.attributes.get(layout.OWN_NOTES):
        return bool(notes.has_final_rows)
    assert file.cuts is not None
    lengths = np.diff(file.cuts, prepend=0)
    lasts = file.cuts[lengths > 0] - 1
    earlier = lasts - (lengths[lengths > 0] > 1)
    if file.attributes.get(layout.OLD_EXPORT) and {DISCOUNT, IS_TERMINAL} <= file.arrays.keys():
        discounts, terminals = file.arrays[DISCOUNT], file.arrays[IS_TERMINAL]
        return old_rlds_has_final_rows(discounts, terminals, lasts, earlier)
    names = [n for n in paths_under(file.arrays, "action", REWARD) if file.arrays[n].is_numbers]
    found = [_LastRows(file.arrays[name], lasts, earlier) for name in names]
    if all(each.are_blank for each in found):
        return True
    if any(each.are_real for each in found):
        return False
    return file.ask(
        f"The last row of each episode of {file.name} has an action or a reward, but only such as "
        "fill a place: that of the row before, or always the same negative number.",
        {
            "it holds only the final observation": key_flag(FINAL_ROWS, IS_LAST),
            "it is a step": key_flag(FINAL_ROWS, ""),
        },
    )


class _LastRows:
    """Whether an array of actions or rewards is blank, or real, in the episodes' last rows.

    `lasts` has the indices of those rows, and `earlier` those of the rows before them.
    """

    def __init__(self, array: Array, lasts: np.ndarray, earlier: np.ndarray) -> None:
        self.are_blank = True
        are_new = differ = False
        first, size = np.nan_to_num(array.at(lasts[:1]).rows[:]), block_rows([array.rows])
        for start in range(0, len(lasts), size):
            own = slice(start, start + size)
            last, before = (np.nan_to_num(array.at(rows[own]).rows[:]) for rows in (lasts, earlier))
            is_alone = (lasts[own] == earlier[own]).reshape(-1, *[1] * (last.ndim - 1))
            self.are_blank &= not last.any()
            are_new |= bool(((last != 0) & ((last != before) | is_alone)).any())
            differ |= bool((last != first).any())
        is_placeholder = not differ and bool((first == first.min()).all() and first.min() < 0)
        self.are_real = are_new and not is_placeholder
        """Whether the last rows are neither copies of those before, nor one negative number."""


@contextlib.contextmanager
def _open_envlogger(request: Request) -> Iterator[ArrayFile]:
    if request.split is not None:
        raise UsageError(f"{request.name} has no splits. Drop --split.")
    envlogger = require("envlogger.reader", "Importing envlogger's Riegeli files")
    with envlogger.Reader(request.path) as reader:
        kept = [index for index, episode in enumerate(reader.episodes) if len(episode) > 1]
        if not kept:
            raise RlrecError(f"{request.name} holds no steps.")
        first = next(_envlogger_steps(reader.episodes[kept[0]]))
        size = rows_in_block(sum(np.asarray(each).nbytes for each in first.values()))

        def blocks() -> Iterator[Block]:
            steps = (step for index in kept for step in _envlogger_steps(reader.episodes[index]))
            while batch := list(itertools.islice(steps, size)):
                names = dict.fromkeys(name for step in batch for name in step)
                values = {name: [step[name] for step in batch if name in step] for name in names}
                yield {
                    name: pack_values(each, name, request.notify) for name, each in values.items()
                }

        with copied(blocks, request) as arrays:
            file = ArrayFile(request.name, "Riegeli", arrays, ENVLOGGER)
            file.cuts = np.cumsum([len(reader.episodes[index]) for index in kept])
            file.final_rows = file.cuts - 1
            meta = {k: v for k, v in reader.metadata().items() if k != "environment_specs"}
            file.kept = Provenance(meta=to_plain(meta))
            described = reader.episode_metadata()
            notes = [_leaves(described[index], "episode_metadata") for index in kept]
            for name in dict.fromkeys(name for each in notes for name in each):
                values = array_with_gaps([each.get(name) for each in notes])
                path = f"{RESET_INFOS}/{file.as_path(name.removeprefix('episode_metadata/'))}"
                file.add_episode_column(path, name, values)
            yield file


def _envlogger_steps(episode: Sequence[Any]) -> Iterator[dict[str, Value]]:
    """Yields an envlogger episode's steps as RLDS's, by the names of their leaves.

    envlogger has the action and reward that led to an observation, and RLDS those after it.
    """
    # The last step comes twice, so that the final observation's row has zeros of the right types.
    pairs = itertools.pairwise(itertools.chain(episode, [episode[-1]]))
    for number, (step, following) in enumerate(pairs, 1):
        row = {"observation": step.timestep.observation, "info": step.custom_data}
        row |= {"action": following.action, "reward": following.timestep.reward}
        row["discount"] = following.timestep.discount
        row["is_terminal"] = bool(step.timestep.last() and not np.any(step.timestep.discount))
        leaves = {
            name: leaf for key, tree in row.items() for name, leaf in _leaves(tree, key).items()
        }
        if number == len(episode):
            outcome = paths_under(leaves, "action", "reward", "discount")
            leaves |= {name: np.zeros_like(leaves[name])[()] for name in outcome}
        yield leaves


def _leaves(tree: object, name: str) -> dict[str, Value]:
    """Returns copies of the leaves of nested mappings and tuples by name, without any None."""
    if not isinstance(tree, Mapping | tuple):
        return {} if tree is None else {name: snapshot_info(tree)}
    members = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    found = (_leaves(member, f"{name}/{key}") for key, member in members)
    return {path: leaf for each in found for path, leaf in each.items()}
