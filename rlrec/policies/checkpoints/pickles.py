"""Reads pickles as inert data.

Nothing is imported or called. A name in the pickle becomes a `Name`, and a call or an object
becomes a `Call` that holds its arguments and state. Names outside the allow-list are refused
all the same, since an object that rlrec does not know may change how the policy acts.
"""

import io
import mmap
import os
import pickletools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import IO, Any, TypeAlias, cast

import numpy as np
from gymnasium import spaces

from rlrec.values.types import Space

Pickled: TypeAlias = Any
"""A value that `read_pickle` returns: plain data, with a `Call` in place of each object."""

MAX_INSTRUCTIONS = 1_000_000
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""The errors that reading data of an unexpected structure raises."""

_ALLOWED = re.compile(
    r"""
      collections\.OrderedDict | _codecs\.encode | (builtins|__builtin__)\.(set|bytes)
    | numpy\.(dtype|ndarray|(float|u?int)\d+)
    | numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)
    | numpy\.random\._pickle\.__(randomstate|generator|bit_generator)_ctor
    | numpy\.random\.(_pcg64\.PCG64|_mt19937\.MT19937)
    | numpy\.random\.bit_generator\.(__pyx_unpickle_)?SeedSequence
    | gym(nasium)?\.utils\.seeding\.RandomNumberGenerator(\._generator_ctor)?
    | gym(nasium)?\.spaces\.\w+\.(Box|Discrete|MultiDiscrete|MultiBinary|Dict|Tuple)
    | torch\.(device|Size|[A-Z]\w+Storage) | torch\._utils\._rebuild_(tensor_v2|parameter)
    | torch\.nn\.modules\.(activation\.[A-Z]\w+|linear\.Identity) | torch\.optim(\.\w+)?\.[A-Z]\w+
    | (stable_baselines3|sb3_contrib)\.[\w.]*policies\.\w+Policy
    | stable_baselines3\.common\.(
          torch_layers\.(FlattenExtractor|CombinedExtractor|NatureCNN)
        | sb2_compat\.rmsprop_tf_like\.RMSpropTFLike
        | vec_env\.vec_normalize\.VecNormalize
        | running_mean_std\.RunningMeanStd
      )
    """,
    re.VERBOSE,
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_LITERALS = {op.name for op in pickletools.opcodes if _LITERAL.fullmatch(op.name)}
_OPCODES = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
_SIZE_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
# Tuples are left out: hashing one that is nested deeply enough crashes the interpreter.
_KEY_TYPES = (str, bytes, int, float, type(None))


class ForbiddenName(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"names {name[:200]}, which is not on the allow-list")


@dataclass(frozen=True)
class Name:
    """A class or function that a pickle names, which is never imported."""

    path: str

    @property
    def last(self) -> str:
        return self.path.rpartition(".")[2]


@dataclass(eq=False, repr=False)
class Call:
    """A call or an object in a pickle, which is never made."""

    name: Name
    arguments: tuple[Pickled, ...]
    state: Pickled = field(default=None)
    contents: Pickled = None
    """The items of a container such as a deque or a defaultdict, as a list or a dict."""

    def extend(self, items: list[Pickled]) -> None:
        self.contents = self.contents or []
        self.contents.extend(items)

    def update(self, items: dict[Hashable, Pickled]) -> None:
        self.contents = self.contents or {}
        self.contents.update(items)


PERSISTENT = Name("persistent_id")


def read_pickle(
    source: bytes | io.BytesIO | mmap.mmap,
    any_name: bool = False,
    max_instructions: int = MAX_INSTRUCTIONS,
) -> Pickled:
    """Reads the next pickle in `source` as inert data. With `any_name`, no name is refused."""
    stream = io.BytesIO(source) if isinstance(source, bytes) else source
    machine = _Machine(any_name)
    for _ in range(max_instructions):
        if not (code := stream.read(1)):
            raise ValueError("a pickle is cut off")
        if (opcode := _OPCODES.get(code)) is None:
            raise ValueError(f"a pickle has the unknown instruction {code!r}")
        if opcode.name == "STOP":
            return machine.stack.pop()
        machine.run(opcode.name, _argument(opcode, stream))
    raise ValueError(f"a pickle has more than {max_instructions:,} instructions")


def _argument(opcode: pickletools.OpcodeInfo, stream: io.BytesIO | mmap.mmap) -> Pickled:
    """Reads the argument of a pickle instruction from the stream, or None if it has none."""
    if isinstance(stream, mmap.mmap) and opcode.name in _SIZE_BYTES:  # arrays are not copied
        size = int.from_bytes(stream.read(_SIZE_BYTES[opcode.name]), "little")
        stream.seek(size, os.SEEK_CUR)
        return memoryview(stream)[stream.tell() - size : stream.tell()]
    return opcode.arg.reader(cast(IO[bytes], stream)) if opcode.arg else None


class _Machine:
    """Pickle's stack machine, which makes a `Name` or a `Call` where pickle would run code."""

    def __init__(self, any_name: bool) -> None:
        self.stack: list[Pickled] = []
        self._outer_stacks: list[list[Pickled]] = []
        self._memo: dict[int, Pickled] = {}
        self._any_name = any_name

    def run(self, opcode: str, argument: Pickled) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(stack)
                self.stack = []
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "FROZENSET" | "LIST" | "DICT":
                items = self._pop_to_mark()
                build: Callable[..., Pickled] = list if opcode == "LIST" else tuple
                self.stack.append(_as_dict(items) if opcode == "DICT" else build(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                self.stack[-1].update(_as_dict(items))
            case "GLOBAL":
                stack.append(self._name(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._name(*self._pop(2)))
            case "INST":
                name, items = self._name(*argument.split(" ", 1)), self._pop_to_mark()
                self.stack.append(_call(name, tuple(items)))
            case "REDUCE" | "NEWOBJ":
                stack.append(_call(*self._pop(2)))
            case "BINPERSID":
                stack.append(Call(PERSISTENT, stack.pop()))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):  # else it is a state dict's metadata
                    stack[-1].state = state
            case _:
                raise ValueError(f"a pickle uses the instruction {opcode}")

    def _pop(self, count: int) -> list[Pickled]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Pickled]:
        items, self.stack = self.stack, self._outer_stacks.pop()
        return items

    def _name(self, module: str, name: str) -> Name:
        path = ".".join([module, name])
        if len(path) > 1000 or not (self._any_name or _ALLOWED.fullmatch(path)):
            raise ForbiddenName(path)
        return Name(path)


def _call(function: Name | Call, arguments: Pickled) -> Pickled:
    """Returns the inert `Call` that stands for a pickled call, or {} for an empty OrderedDict."""
    name = function if isinstance(function, Name) else function.name
    if name.path == "collections.OrderedDict" and not arguments:
        return {}
    return Call(name, arguments)


def _as_dict(items: list[Pickled]) -> dict[Hashable, Pickled]:
    if not all(isinstance(key, _KEY_TYPES) for key in items[::2]):
        raise TypeError("a pickled dict has a key that is neither text nor a number")
    return dict(zip(items[::2], items[1::2], strict=True))


def as_array(value: Pickled) -> np.ndarray:
    """Returns a pickled number, NumPy scalar or NumPy array of numbers as an array."""
    if isinstance(value, int | float):
        return np.asarray(value)
    order: Pickled
    if value.name.last == "scalar":
        dtype, data = value.arguments
        shape, order = (), "C"
    elif value.name.last == "_frombuffer":
        data, dtype, shape, order, *axes = value.arguments
        if order == "K":
            return np.frombuffer(data, as_dtype(dtype)).reshape(shape).transpose(axes[0])
    else:
        _, shape, dtype, fortran, data = value.state
        order = "F" if fortran else "C"
    if isinstance(data, Call):  # protocol 2 has no bytes, and writes them as Latin-1 text
        data = data.arguments[0].encode("latin-1") if data.arguments else b""
    return np.frombuffer(data, as_dtype(dtype)).reshape(shape, order=order)


def as_arrays(value: Pickled) -> dict[Any, np.ndarray]:
    """Returns a pickled batch of observations: a dict's arrays, or one under the key None."""
    if value is None:
        return {}
    parts = value if isinstance(value, dict) else {None: value}
    arrays = {key: as_array(part) for key, part in parts.items()}
    return {key: array for key, array in arrays.items() if array.ndim and array.size}


def as_dtype(value: Pickled) -> np.dtype:
    code = value.arguments[0]
    if not re.fullmatch(r"[biuf][1248]", code):
        raise TypeError("an array holds something other than numbers")
    dtype: np.dtype = np.dtype(code).newbyteorder(value.state[1])
    return dtype


def as_space(saved: Pickled, nested: bool = False) -> Space:
    """Returns a pickled space of gym or Gymnasium as one of the installed Gymnasium."""
    state = saved.state
    if "spaces" in state and not nested:
        return spaces.Dict([(key, as_space(part, True)) for key, part in state["spaces"].items()])
    if "low" in state:
        low, high = as_array(state["low"]), as_array(state["high"])
        dtype = as_dtype(state["dtype"])
        return spaces.Box(low.astype(dtype), high.astype(dtype), low.shape, dtype.type)
    start = as_array(state["start"]) if "start" in state else None
    if "nvec" in state:
        return spaces.MultiDiscrete(as_array(state["nvec"]), start=start)
    if saved.name.last == "MultiBinary":
        shape = tuple(int(as_array(size)) for size in state.get("_shape") or state["shape"])
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    return spaces.Discrete(int(as_array(state["n"])), start=int(start or 0))
