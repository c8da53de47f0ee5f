"""Copies taken on receipt, since environments reuse their buffers and change actions in place."""

import copy
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.values.types import Info, Value

MAX_DEPTH = 32
IMMUTABLE = frozenset(
    {bool, int, float, complex, str, type(None)}
    | {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdFD"}
)


class Repr(str):
    """The `repr` of an object that has no JSON form."""


def snapshot(value: Value) -> Value:
    """Returns a deep copy of an observation, an action or a reward."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind in IMMUTABLE:
        return value
    if kind is dict:
        return {key: snapshot(member) for key, member in value.items()}
    if kind is tuple:
        return tuple(map(snapshot, value))
    if getattr(value, "requires_grad", False):
        raise RlrecError(
            "a tensor that requires grad cannot be stored. Return tensor.detach().cpu().numpy(), "
            "or compute it under torch.no_grad()"
        )
    if kind is list:
        return list(map(snapshot, value))
    return copy.deepcopy(value)


def as_numpy(value: Any) -> np.ndarray:
    """Returns an array or a PyTorch tensor on any device as an array, which may share memory."""
    return value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)


def as_dict(info: object) -> Info:
    """Returns an info as a dict: None is empty, and any other value goes under the key "info"."""
    if isinstance(info, Mapping):
        return dict(info)
    return {} if info is None else {"info": info}


def snapshot_info(info: Any) -> Any:
    """Returns a copy of an info, made only of dicts, lists, numeric arrays, scalars and text."""
    if type(info) is dict and IMMUTABLE.issuperset(map(type, info.values())):
        return info.copy()
    return _plain(info, ())


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    """Copies a part of an info as dicts, lists, arrays, scalars or, failing that, its `repr`.

    `parents` has the ids of the containers around it, to stop at a cycle.
    """
    if type(value) in IMMUTABLE:
        return value
    if type(value) is np.ndarray and value.dtype.type in IMMUTABLE:
        return value.astype(value.dtype.newbyteorder("="), order="C")
    if len(parents) >= MAX_DEPTH or id(value) in parents:
        return _repr(value)
    parents = (*parents, id(value))
    try:
        if isinstance(value, Mapping):
            return {key: _plain(member, parents) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [_plain(member, parents) for member in value]
        if isinstance(value, enum.Enum):
            return _plain(value.value, parents)
        for scalar in (str, int, float):
            if isinstance(value, scalar):
                return scalar(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            return {name: _plain(getattr(value, name), parents) for name in names}
        if isinstance(value, np.ma.MaskedArray):
            return _plain(value.tolist(), parents)
        if hasattr(value, "__array__"):
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            if array.dtype.type in IMMUTABLE:
                return _plain(array, parents)
            if array.dtype.kind in "OUT":
                return _plain(array.tolist(), parents)
    except Exception:  # an odd info must not stop a run
        pass
    return _repr(value)


def _repr(value: object) -> Repr:
    try:
        return Repr(repr(value))
    except Exception:
        return Repr(object.__repr__(value))


def same(first: object, second: object) -> bool:
    """Returns whether two values hold the same numbers and text."""
    return _same(snapshot_info(first), snapshot_info(second))


def _same(first: Any, second: Any) -> bool:
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    if type(first) is list and type(second) is list:
        return len(first) == len(second) and all(map(_same, first, second))
    if type(first) is Repr:  # a repr may hold a memory address
        return True
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
