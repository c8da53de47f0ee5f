"""Finding and hashing the user's Python files that a recipe names or imports."""

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlrec.base.loading import file_of, hash_file
from rlrec.base.types import Spec

MAX_FILES = 100
_NOT_THE_USERS = (Path(__file__).resolve().parents[1], Path(ast.__file__).resolve().parent)
_INSTALLED = {"site-packages", "dist-packages"}


def code_hashes(specs: Iterable[Spec]) -> dict[str, str]:
    """Returns the hash of each file that the specs name or import, by its path as a module.

    A spec is `file.py:name`, `module:name` or an object. Installed packages are left out, since
    their versions stand for them. Imports are read from the text, so that every process finds the
    same files, whatever it has run so far.
    """
    waiting = [found for spec in specs if (found := _file_and_folder(spec))]
    names: dict[Path, str] = {}
    while waiting and len(names) < MAX_FILES:
        file, folder = waiting.pop(0)
        if file not in names and _is_the_users(file):
            names[file] = file.relative_to(folder).as_posix()
            waiting += _imported_by(file, folder)
    return {name: hash_file(file) for file, name in names.items()}


def _file_and_folder(spec: Spec) -> tuple[Path, Path] | None:
    """Returns a spec's file and the folder where its imports start, or None if it has no file."""
    if isinstance(spec, str) and (script := file_of(spec)):
        return script.resolve(), script.resolve().parent
    if isinstance(spec, str):
        module = sys.modules.get(spec.partition(":")[0]) if ":" in spec else None
    else:
        module = inspect.getmodule(getattr(spec, "func", spec))
    if module is None or not (path := getattr(module, "__file__", None)):
        return None
    file, package = Path(path).resolve(), module.__package__
    depth = package.count(".") + 1 if package else 0
    return file, file.parents[min(depth, len(file.parents) - 1)]


def _is_the_users(file: Path) -> bool:
    """Returns whether a file is Python code that is not rlrec's, Python's or a package's."""
    is_others = _INSTALLED & set(file.parts) or any(map(file.is_relative_to, _NOT_THE_USERS))
    return file.suffix == ".py" and file.is_file() and not is_others


def _imported_by(file: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each local file that `file` imports, with the folder that it was found in."""
    package = file.parent.relative_to(folder).parts
    for parts in _imported_names(file.read_bytes(), package):
        for start in (folder, Path.cwd().resolve()):
            module = start.joinpath(*parts)
            for found in (module.with_name(f"{module.name}.py"), module / "__init__.py"):
                if found.is_file():
                    yield found, start


@functools.lru_cache(MAX_FILES)  # each source of a run asks about the same files
def _imported_names(code: bytes, package: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Returns each dotted name in a file's imports that may be a module, split at the dots."""
    names: list[tuple[str, ...]] = []
    with contextlib.suppress(SyntaxError, ValueError):  # the real import will report the error
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                names += (tuple(alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = package[: len(package) + 1 - node.level] if node.level else ()
                module = (*above, *(node.module.split(".") if node.module else ()))
                if module:
                    names.append(module)
                names += ((*module, alias.name) for alias in node.names if alias.name != "*")
    return names
