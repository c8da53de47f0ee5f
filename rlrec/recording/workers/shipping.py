"""Taking a recipe's files to another machine, which shares no disk with this one."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rlrec.base.errors import RlrecError
from rlrec.base.loading import file_of
from rlrec.policies.make import files_of
from rlrec.recording.recipe import Recipe

MAX_BYTES = 2 << 30


class ShippedFiles(NamedTuple):
    files: dict[str, bytes]
    """By absolute path. They are laid out alike under a new root."""
    working_folder: str
    import_folders: list[str]

    def unpack(self, root: str, recipe: Recipe) -> Recipe:
        """Write the files under `root`. Returns the recipe with its paths pointing there."""
        os.makedirs(root + self.working_folder, exist_ok=True)
        for path, content in self.files.items():
            Path(root + path).parent.mkdir(parents=True, exist_ok=True)
            Path(root + path).write_bytes(content)

        def moved(spec: Any) -> Any:
            if isinstance(spec, tuple):
                return tuple(map(moved, spec))
            is_path = isinstance(spec, str | os.PathLike) and os.fspath(spec).startswith("/")
            return root + os.fspath(spec) if is_path else spec

        return _map_specs(recipe, moved)


def pack(recipe: Recipe) -> tuple[ShippedFiles, Recipe]:
    """The recipe's files, and the modules that it imported from beside them."""
    settings = recipe.environment
    specs = [settings.env, *settings.wrappers, *recipe.filters]
    named = [file for spec in specs if isinstance(spec, str) and (file := file_of(spec))]
    paths = {os.path.abspath(file) for file in [*named, *files_of(recipe.behaviour)]}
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
        if isinstance(spec, tuple):
            return tuple(map(expanded, spec))
        return os.path.expanduser(spec) if isinstance(spec, str | os.PathLike) else spec

    return ShippedFiles(files, os.getcwd(), folders), _map_specs(recipe, expanded)


def _map_specs(recipe: Recipe, change: Any) -> Recipe:
    settings, behaviour = recipe.environment, recipe.behaviour
    return replace(
        recipe,
        environment=replace(settings, env=change(settings.env), wrappers=change(settings.wrappers)),
        behaviour=replace(
            behaviour, policy=change(behaviour.policy), vecnormalize=change(behaviour.vecnormalize)
        ),
        filters=change(recipe.filters),
    )
