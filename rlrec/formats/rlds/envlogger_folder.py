"""The Riegeli files that envlogger writes, as arrays with a row for each of RLDS's steps."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.optional import require
from rlrec.base.plain import to_plain
from rlrec.datasets.view import rows_in_block
from rlrec.formats.containers.tables import copied
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.layouts import ENVLOGGER
from rlrec.formats.importing.source import Provenance, Request
from rlrec.values.columns import RESET_INFOS, Block, paths_under, text_array
from rlrec.values.infos import pack_values
from rlrec.values.snapshot import snapshot_info
from rlrec.values.types import Value

MARK = "metadata.riegeli"


@contextlib.contextmanager
def open_envlogger(request: Request) -> Iterator[ArrayFile]:
    if request.split is not None:
        raise UsageError(f"{request.name} has no splits. Drop --split.")
    envlogger = require("envlogger.reader", "Importing envlogger's Riegeli files")
    with envlogger.Reader(request.path) as reader:
        kept = [index for index, episode in enumerate(reader.episodes) if len(episode) > 1]
        if not kept:
            raise RlrecError(f"{request.name} holds no steps.")
        first = next(_steps(reader.episodes[kept[0]]))
        size = rows_in_block(sum(np.asarray(each).nbytes for each in first.values()))

        def blocks() -> Iterator[Block]:
            steps = (step for index in kept for step in _steps(reader.episodes[index]))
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
                present = np.array([name in each for each in notes])
                filler = notes[present.argmax()][name]
                values = text_array(each.get(name, filler) for each in notes)
                path = f"{RESET_INFOS}/{file.as_path(name.removeprefix('episode_metadata/'))}"
                file.add_episode_column(path, name, Array(values, present))
            yield file


def _steps(episode: Sequence[Any]) -> Iterator[dict[str, Value]]:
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
