"""Taking a recipe's files to another machine, which shares no disk with this one."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from rlrec.base.checks import as_tuple
from rlrec.base.errors import RlrecError
from rlrec.base.loading import file_of
from rlrec.options.declare import options_of
from rlrec.options.recipe import Recipe, split_agent
from rlrec.options.run import CollectOptions
from rlrec.policies.make import files_of

MAX_BYTES = 2 << 30
_PATH_OPTIONS = [each.name for each in options_of(Recipe) if each.kind.is_path]


class ShippedFiles(NamedTuple):
    files: dict[str, bytes]
    """By absolute path. They are laid out alike under a new root."""
    working_folder: str
    import_folders: list[str]


def rooted(recipe: CollectOptions, root: str) -> CollectOptions:
    """With its paths pointing at the copies under `root`."""

    def moved(spec: Any) -> Any:
        is_path = isinstance(spec, str | os.PathLike) and os.fspath(spec).startswith("/")
        return root + os.fspath(spec) if is_path else spec

    return _map_specs(recipe, moved)


def pack(recipe: CollectOptions) -> tuple[ShippedFiles, CollectOptions]:
    """The recipe's files, and the modules that it imported from beside them."""
    recipes = [source.recipe for source in recipe.planned_sources]
    values = [getattr(each, name) for each in recipes for name in _PATH_OPTIONS]
    specs = [split_agent(spec)[1] for value in values for spec in as_tuple(value)]
    named = [file for spec in specs if isinstance(spec, str) and (file := file_of(spec))]
    paths = {os.path.abspath(file) for file in [*named, *chain(*map(files_of, recipes))]}
    folders = [os.getcwd(), *(os.path.dirname(path) for path in paths if path.endswith(".py"))]
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], vars(module).get("__file__") if module else None
        homes = tuple(os.path.join(folder, top) for folder in folders)
        if top != "rlrec" and file and file.endswith(".py") and file.startswith(homes):
            paths.add(file)
    if sum(map(os.path.getsize, paths)) > MAX_BYTES:
        raise RlrecError("The policy's files pass 2 GiB, too much to send. Name it as hf://...")
    files = {path: Path(path).read_bytes() for path in paths}

    def expanded(spec: Any) -> Any:
        return os.path.expanduser(spec) if isinstance(spec, str | os.PathLike) else spec

    return ShippedFiles(files, os.getcwd(), folders), _map_specs(recipe, expanded)


def _map_specs(options: CollectOptions, change: Callable[[Any], Any]) -> CollectOptions:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(changed, value))
        agent, spec = split_agent(value)
        return f"{agent}={change(spec)}" if agent else change(value)

    def in_table(table: dict[str, Any]) -> dict[str, Any]:
        return {name: changed(table[name]) for name in _PATH_OPTIONS if name in table}

    sources = tuple(source | in_table(source) for source in options.sources)
    return replace(options, sources=sources, **in_table(vars(options)))
