"""Writing a padded batch as HDF5, Zarr or npz, and reading its description back."""

import json
import zipfile
from collections.abc import Iterable
from typing import cast

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError
from rlrec.base.types import JsonObject
from rlrec.commands.pad.arrays import Array
from rlrec.commands.results import BatchSummary
from rlrec.datasets.manifest import PADDED_ATTRIBUTE, check_version
from rlrec.stores.array_files import new_npz, write_npy, write_scalar
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.kinds import STORES, choose_compression, open_reader, open_writer
from rlrec.stores.place import Place, local_path
from rlrec.stores.store import ArraySpec
from rlrec.writing.output import Output

NPZ = ".npz"


def batch_compression(place: Place, compression: str | None) -> str:
    """Returns the compression for a padded batch at `place`, or raises if either is unsuitable."""
    if place.suffix in STORES:
        return choose_compression(place, compression)
    if place.suffix != NPZ:
        raise UsageError(
            f"The ending of {place} picks no format. End the name in {', '.join([*STORES, NPZ])}."
        )
    local_path(place, NPZ)
    if compression not in (None, "gzip", "none"):
        raise UsageError(f"The compression of {NPZ} is gzip or none, not {compression!r}.")
    return compression or "gzip"


def write_batch(output: Output, arrays: Iterable[Array], compression: str, manifest: str) -> None:
    """Writes the arrays and the manifest, in the format that the output's ending names."""
    if output.name.suffix == NPZ:
        _write_npz(output, arrays, compression, manifest)
        return
    with ChunkWriter(open_writer(output.building, compression, output.scratch)) as writer:
        for array in arrays:
            kind = array.type
            spec = ArraySpec(array.shape, kind.numpy_dtype, kind.text_bytes, chunks=array.chunks)
            writer.create(array.name, spec)
            for tile in array.tiles():
                writer.append_chunks(array.name, [tile.astype(spec.dtype, copy=False)])
        writer.finish({PADDED_ATTRIBUTE: manifest})


def _write_npz(output: Output, arrays: Iterable[Array], compression: str, manifest: str) -> None:
    with new_npz(local_path(output.building, NPZ), compression == "gzip") as archive:
        for array in arrays:
            kind = array.type
            dtype = f"<U{kind.text_bytes}" if kind.is_text else kind.dtype
            tiles = (tile.astype(dtype, copy=False) for tile in array.tiles())
            write_npy(archive, array.name, array.shape, tiles)
        write_scalar(archive, PADDED_ATTRIBUTE, manifest)


def describe_batch(place: Place) -> BatchSummary:
    """Returns the summary of a padded batch: its manifest, with the stored size of each array."""
    try:
        manifest, sizes = (_read_npz if place.suffix == NPZ else _read_store)(place)
        for name, size in sizes.items():
            manifest["columns"][name]["bytes"] = size
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{place} is damaged or cut off. Copy it or pad it again.") from error
    return cast(
        BatchSummary, {"path": str(place), "kind": "padded", "bytes": place.size(), **manifest}
    )


def _read_store(place: Place) -> tuple[JsonObject, dict[str, int]]:
    """Returns the manifest of a batch in HDF5 or Zarr, and each array's stored bytes."""
    reader = open_reader(place)
    try:
        manifest = json.loads(reader.attribute(PADDED_ATTRIBUTE))
        check_version(manifest, place)
        return manifest, {name: reader.stored_bytes(name) for name in manifest["columns"]}
    finally:
        reader.close()


def _read_npz(place: Place) -> tuple[JsonObject, dict[str, int]]:
    """Returns the manifest of a batch in an npz file, and each array's stored bytes."""
    with zipfile.ZipFile(local_path(place, NPZ)) as file:
        if f"{PADDED_ATTRIBUTE}.npy" not in file.namelist():
            raise RlrecError(f"{place} is not a batch that `rlrec pad` wrote: it has no manifest.")
        with file.open(f"{PADDED_ATTRIBUTE}.npy") as member:
            manifest = json.loads(str(np.lib.format.read_array(member)))
        check_version(manifest, place)
        names = manifest["columns"]
        return manifest, {name: file.getinfo(f"{name}.npy").compress_size for name in names}
