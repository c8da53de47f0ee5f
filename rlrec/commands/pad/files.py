"""The three kinds of file that hold a batch.

A dataset's store cuts arrays along their first axis alone. A row of a batch is a whole episode,
which may not fit in memory, so these cut along the steps as well.
"""

import json
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError
from rlrec.commands.pad.arrays import Array
from rlrec.datasets.manifest import PADDED_ATTRIBUTE, check_version
from rlrec.stores import codecs
from rlrec.stores.array_files import FAST_DEFLATE, new_hdf5, new_npz, write_npy, write_scalar
from rlrec.stores.kinds import STORES, choose_compression, open_reader
from rlrec.stores.place import Place, local_path
from rlrec.writing.output import Output

NPZ = ".npz"


def batch_compression(place: Place, compression: str | None) -> str:
    if place.suffix in STORES:
        return choose_compression(place, compression)
    if place.suffix != NPZ:
        raise UsageError(
            f"The ending of {place} picks no format. End the name in {', '.join(WRITERS)}."
        )
    local_path(place, NPZ)
    if compression not in (None, "gzip", "none"):
        raise UsageError(f"The compression of {NPZ} is gzip or none, not {compression!r}.")
    return compression or "gzip"


def _write_hdf5(output: Output, arrays: Iterable[Array], compression: str, manifest: str) -> None:
    import h5py

    from rlrec.stores.hdf5 import ZSTD_FILTER

    filters: dict[str, dict[str, Any]] = {
        "gzip": {"compression": "gzip", "compression_opts": FAST_DEFLATE, "shuffle": True},
        "zstd": {"compression": ZSTD_FILTER, "shuffle": True, "fletcher32": True},
        "none": {"fletcher32": True},
    }
    path = local_path(output.building, "HDF5")
    with new_hdf5(path, cache_bytes=0, libver=("v110", "v110")) as file:
        for array in arrays:
            kind = array.type
            dtype = h5py.string_dtype(length=kind.text_bytes) if kind.is_text else kind.dtype
            layout = {"chunks": array.chunks, **filters[compression]} if all(array.shape) else {}
            stored = file.create_dataset(
                array.name, array.shape, dtype, track_times=False, **layout
            )
            for where, tile in array.tiles():
                if kind.is_text:
                    tile = np.array([text.encode() for text in tile.flat], dtype).reshape(
                        tile.shape
                    )
                stored[where] = tile
        file.attrs[PADDED_ATTRIBUTE] = manifest


def _write_zarr(output: Output, arrays: Iterable[Array], compression: str, manifest: str) -> None:
    import zarr
    from zarr.codecs import Crc32cCodec, GzipCodec, ZstdCodec

    compressors: dict[str, Any] = {
        "zstd": ZstdCodec(level=codecs.ZSTD_LEVEL, checksum=True),
        "gzip": GzipCodec(level=FAST_DEFLATE),
        "none": Crc32cCodec(),
    }
    root = zarr.create_group(output.building.zarr_store(read_only=False), zarr_format=3)
    for array in arrays:
        stored = root.create_array(
            array.name,
            shape=array.shape,
            dtype=str if array.type.is_text else array.type.dtype,
            chunks=array.chunks,
            compressors=compressors[compression],
            config={"write_empty_chunks": True},  # so that a missing chunk is always damage
        )
        for where, tile in array.tiles():
            stored[where] = tile
    root.update_attributes({PADDED_ATTRIBUTE: manifest})


def _write_npz(output: Output, arrays: Iterable[Array], compression: str, manifest: str) -> None:
    with new_npz(local_path(output.building, NPZ), compression == "gzip") as archive:
        for array in arrays:
            kind = array.type
            dtype = f"<U{kind.text_bytes}" if kind.is_text else kind.dtype
            tiles = (tile.astype(dtype, copy=False) for _, tile in array.tiles())
            write_npy(archive, array.name, array.shape, tiles)
        write_scalar(archive, PADDED_ATTRIBUTE, manifest)


WRITERS: dict[str, Callable[[Output, Iterable[Array], str, str], None]] = {
    ".h5": _write_hdf5,
    ".hdf5": _write_hdf5,
    ".zarr": _write_zarr,
    NPZ: _write_npz,
}


def describe_batch(place: Place) -> dict[str, Any]:
    """What `pad` and `inspect` say of a batch: its manifest, and the sizes of its arrays."""
    try:
        manifest, sizes = (_read_npz if place.suffix == NPZ else _read_store)(place)
        for name, size in sizes.items():
            manifest["columns"][name]["bytes"] = size
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{place} is damaged or cut off. Copy it or pad it again.") from error
    return {"path": str(place), "kind": "padded", "bytes": place.size(), **manifest}


def _read_store(place: Place) -> tuple[dict[str, Any], dict[str, int]]:
    reader = open_reader(place)
    try:
        manifest = json.loads(reader.attribute(PADDED_ATTRIBUTE))
        check_version(manifest, place)
        return manifest, {name: reader.stored_bytes(name) for name in manifest["columns"]}
    finally:
        reader.close()


def _read_npz(place: Place) -> tuple[dict[str, Any], dict[str, int]]:
    with zipfile.ZipFile(local_path(place, NPZ)) as file:
        if f"{PADDED_ATTRIBUTE}.npy" not in file.namelist():
            raise RlrecError(f"{place} is not a batch that `rlrec pad` wrote: it has no manifest.")
        with file.open(f"{PADDED_ATTRIBUTE}.npy") as member:
            manifest = json.loads(str(np.lib.format.read_array(member)))
        check_version(manifest, place)
        names = manifest["columns"]
        return manifest, {name: file.getinfo(f"{name}.npy").compress_size for name in names}
