"""An HDF5 file with a group for each episode, whose arrays are opened only when they are read."""

import re
from typing import NamedTuple

import h5py

from rlrec.formats.containers.per_episode import ArraysOf
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.hdf5 import LINK, hdf5_array, hdf5_arrays
from rlrec.formats.importing.roles import role_named
from rlrec.values.columns import ACTIONS


class NumberedGroups(NamedTuple):
    parent: h5py.Group
    prefix: str
    """What their paths begin with, such as data/demo_."""
    names: list[str]
    actions: str
    """The name of the actions in each."""


def is_group(parent: h5py.Group, name: str) -> bool:
    """Whether `name` is a group in the file itself, and no link."""
    is_own = isinstance(parent.get(name, getlink=True), h5py.HardLink)
    return is_own and parent.get(name, getclass=True) is h5py.Group


def numbered_groups(root: h5py.File, actions: str | None) -> NumberedGroups | None:
    """The groups of episodes, if the root or its group `data` holds nothing else."""
    is_nested = is_group(root, "data") and ACTIONS not in map(role_named, root)
    parent, path = (root["data"], "data/") if is_nested else (root, "")
    names = list(parent)
    stems = {match and match[1] for match in map(re.compile(r"(\D*)\d{1,18}").fullmatch, names)}
    if len(stems) != 1 or None in stems or not all(is_group(parent, name) for name in names):
        return None
    first = list(parent[names[0]])
    found = [
        name for name in first if (name == actions if actions else role_named(name) == ACTIONS)
    ]
    return NumberedGroups(parent, f"{path}{stems.pop()}", names, min(found)) if found else None


def arrays_of_groups(file: ArrayFile, parent: h5py.Group, names: list[str]) -> ArraysOf:
    """Opens the groups `names` for `join`. Their links become unread arrays of `file`."""

    def arrays_of(index: int, wanted: str | None) -> dict[str, Array]:
        if wanted:
            return {wanted: Array(hdf5_array(parent.id, f"{names[index]}/{wanted}"))}
        arrays, links = hdf5_arrays(h5py.h5g.open(parent.id, names[index].encode()))
        file.unread |= dict.fromkeys(links, LINK)
        return {name: Array(rows) for name, rows in arrays.items()}

    return arrays_of
