"""Telling the files that rlrec wrote in a folder from those that it must not delete."""

import json
import os
import re
from pathlib import Path, PurePosixPath

from rlrec.base.errors import RlrecError
from rlrec.base.wording import listed
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE, mask_name
from rlrec.stores.place import LocalPlace, Place

FILE_LIST = ".rlrec"
"""In an exported folder: the paths of the files that the export wrote, as JSON."""
_ZARR_FILE = re.compile(r"(?:(.*)/)?(?:zarr\.json|c(?:/\d+)+)", re.DOTALL)
_EXPORTED_SUFFIXES = (".npz", ".json", ".hdf5", ".memmap")
_LEFT_BY_FILE_BROWSERS = (".DS_Store", "Thumbs.db")


def list_files(folder: Place) -> None:
    Path(folder.path, FILE_LIST).write_text(json.dumps(_files_in(folder)))


def is_own_zarr(folder: Place) -> bool:
    """Whether it is a dataset or a padded batch, whose manifest tells its files."""
    return _zarr_manifest(folder) is not None


def check_replaceable(folder: Place, name: Place) -> None:
    """Raise unless rlrec wrote all that lies in `folder`."""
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
    file_list = Path(folder.path, FILE_LIST)
    try:
        written = set(json.loads(file_list.read_bytes()))
    except (ValueError, TypeError):  # the first release left it empty, and wrote it last
        changed_at = file_list.stat().st_ctime_ns
        return [
            file
            for file in _files_in(folder)
            if not file.endswith(_EXPORTED_SUFFIXES)
            or os.lstat(f"{folder}/{file}").st_ctime_ns > changed_at
        ]
    return [file for file in _files_in(folder) if file not in written]


def _files_in(folder: Place) -> list[str]:
    root = Path(folder.path)
    files = (path for path in root.rglob("*") if path.is_symlink() or not path.is_dir())
    ignored = (FILE_LIST, *_LEFT_BY_FILE_BROWSERS)
    return sorted(file.relative_to(root).as_posix() for file in files if file.name not in ignored)


def _added_to_zarr(folder: Place, manifest: str) -> list[str]:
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
        return attributes.get(ATTRIBUTE, attributes.get(PADDED_ATTRIBUTE))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
