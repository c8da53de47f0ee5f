"""Telling the files that rlrec wrote in a folder from those that it must not delete."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import cast

from rlrec.base.errors import RlrecError
from rlrec.base.wording import listed
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE, mask_name
from rlrec.stores.place import LocalPlace, Place

FILE_LIST = ".rlrec"
"""The file in an exported folder that lists, as JSON, the files that the export wrote."""
_ZARR_FILE = re.compile(r"(?:(.*)/)?(?:zarr\.json|c(?:/\d+)+)", re.DOTALL)
_LEFT_BY_FILE_BROWSERS = (".DS_Store", "Thumbs.db")


def list_files(folder: Place) -> None:
    """Writes `FILE_LIST`, which marks all files now in the folder as rlrec's."""
    Path(folder.path, FILE_LIST).write_text(json.dumps(_files_in(folder)))


def is_own_zarr(folder: Place) -> bool:
    """Returns whether a folder is rlrec's own Zarr, whose manifest tells which files it has."""
    return _zarr_manifest(folder) is not None


def check_replaceable(folder: Place, name: Place) -> None:
    """Raises unless rlrec wrote every file in `folder`. The message calls it `name`."""
    if (folder / FILE_LIST).exists():
        added = _added_to_export(folder)
    elif (manifest := _zarr_manifest(folder)) is not None:
        added = _added_to_zarr(folder, manifest) if isinstance(folder, LocalPlace) else []
    else:
        raise RlrecError(
            f"{name} is a folder that rlrec did not write, so it is left alone. "
            "Choose another output."
        )
    if added:
        raise RlrecError(
            f"{name} holds files that rlrec did not write, so it is left alone: {listed(added)}. "
            "Move them, or choose another output."
        )


def _added_to_export(folder: Place) -> list[str]:
    """Returns the files in an exported folder that its list of written files lacks."""
    try:
        written = set(json.loads(Path(folder.path, FILE_LIST).read_bytes()))
    except (ValueError, TypeError) as error:
        raise RlrecError(
            f"{folder} has no readable list of the files that rlrec wrote there, so it is left "
            "alone. Delete it yourself, or choose another output."
        ) from error
    return [file for file in _files_in(folder) if file not in written]


def _files_in(folder: Place) -> list[str]:
    root = Path(folder.path)
    files = (path for path in root.rglob("*") if path.is_symlink() or not path.is_dir())
    ignored = (FILE_LIST, *_LEFT_BY_FILE_BROWSERS)
    return sorted(file.relative_to(root).as_posix() for file in files if file.name not in ignored)


def _added_to_zarr(folder: Place, manifest: str) -> list[str]:
    """Returns the files in a Zarr folder that belong to no array of its manifest."""
    try:
        names = [entry.get("name", path) for path, entry in json.loads(manifest)["columns"].items()]
    except (ValueError, KeyError, TypeError, AttributeError):  # a damaged dataset can be replaced
        return [file for file in _files_in(folder) if not _ZARR_FILE.fullmatch(file)]
    arrays = [PurePosixPath(each) for name in names for each in (name, mask_name(name))]
    nodes = {str(node) for array in arrays for node in (array, *array.parents)}
    matches = {file: _ZARR_FILE.fullmatch(file) for file in _files_in(folder)}
    return [file for file, match in matches.items() if not match or (match[1] or ".") not in nodes]


def _zarr_manifest(folder: Place) -> str | None:
    try:
        attributes = json.loads((folder / "zarr.json").read())["attributes"]
        return cast(str | None, attributes.get(ATTRIBUTE, attributes.get(PADDED_ATTRIBUTE)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
