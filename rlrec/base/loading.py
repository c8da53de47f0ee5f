"""Loading the user's own code, which is named as `file.py:name` or `module:name`."""

import functools
import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlrec.base.errors import RlrecError, UsageError, describe_error, suggest
from rlrec.base.literals import parse_pairs, split_settings
from rlrec.base.types import Keywords, Spec


def file_of(spec: str) -> Path | None:
    """Returns the file in `file.py:name`, or None if `spec` names no Python file."""
    file, separator, _ = spec.partition(".py:")
    return Path(file + ".py").expanduser() if separator else None


def split_arguments(spec: str) -> tuple[str, Keywords]:
    """Splits `module:name(a=1, b=2)` into `module:name` and its keyword arguments."""
    file, separator, rest = spec.rpartition(".py:")
    name, bracket, arguments = rest.partition("(")
    if not bracket:
        return spec, {}
    if not arguments.rstrip().endswith(")"):
        raise UsageError(f"{spec!r} lacks its closing bracket.")
    settings = split_settings(arguments.rstrip()[:-1])
    return file + separator + name.strip(), parse_pairs(settings, name)


def load_object(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"{spec!r} should be written as file.py:name or module:name.")
    module = import_location(location)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise RlrecError(f"{location} defines no {name!r}.{suggest(name, dir(module))}") from None


def load_function(given: Spec) -> Callable[..., Any]:
    """Returns the function that a spec names, with any arguments in its brackets bound."""
    function: Callable[..., Any] = given
    if isinstance(given, str):
        spec, arguments = split_arguments(given)
        function = load_object(spec)
        if arguments and callable(function):
            return functools.partial(function, **arguments)
    if not callable(function):
        raise UsageError(f"{name_of(given)} is not a function.")
    return function


def import_location(location: str) -> ModuleType:
    """Imports a module by its name, or a Python file by its path."""
    try:
        if location.endswith(".py"):
            return _import_file(Path(location).expanduser().resolve(), location)
        _add_to_import_path(
            os.getcwd()
        )  # as `python -m rlrec` does, so that both find the same modules
        return importlib.import_module(location)
    except RlrecError:
        raise
    except SystemExit as error:
        raise RlrecError(
            f"{location} exits when it is imported. Put that under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        raise RlrecError(f"Cannot import {location}: {describe_error(error)}") from error


def _import_file(path: Path, location: str) -> ModuleType:
    if not path.is_file():
        raise RlrecError(f"There is no file {location}. Check the path.")
    source = path.read_bytes()
    # Named by path and content: one module per file, and a new one once the file is edited.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}".replace(".", "_")
    if name not in sys.modules:
        _add_to_import_path(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_import_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def name_of(target: Spec) -> str:
    """Returns the text by which a manifest names a spec, a path, or an object passed in Python."""
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    if isinstance(target, functools.partial):
        arguments = [*map(repr, target.args), *(f"{k}={v!r}" for k, v in target.keywords.items())]
        return f"{name_of(target.func)}({', '.join(arguments)})"
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def inherits_from(value: object, package: str, class_name: str | None = None) -> bool:
    """Returns whether a value is an instance of a class of `package`, without importing that."""
    return any(
        base.__module__.partition(".")[0] == package and class_name in (None, base.__name__)
        for base in value.__class__.__mro__
    )


def hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(files: list[Path]) -> str:
    hashes = [hash_file(file) for file in files]
    if len(hashes) == 1:
        return hashes[0]
    return "sha256:" + hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def hash_source(target: Spec) -> str | None:
    """Returns the hash of the file that defines a function, class or object, if it has one."""
    file = getattr(inspect.getmodule(getattr(target, "func", target)), "__file__", None)
    return hash_file(file) if file and os.path.isfile(file) else None
