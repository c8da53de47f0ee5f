"""The table of stores, and which one a path means."""

import os
import pkgutil
from typing import NamedTuple

from rlrec.base.errors import UsageError
from rlrec.base.types import PathLike
from rlrec.options.run import COMPRESSIONS
from rlrec.stores.place import LocalPlace, Place, local_path
from rlrec.stores.store import StoreReader, StoreWriter


class StoreKind(NamedTuple):
    """A storage format: its writer and reader classes, and its default compression.

    The classes are given by name, since their libraries are slow to import.
    """

    writer: str
    reader: str
    compression: str


_HDF5 = StoreKind("rlrec.stores.hdf5:Hdf5Writer", "rlrec.stores.hdf5:Hdf5Reader", "gzip")
_ZARR = StoreKind("rlrec.stores.zarr:ZarrWriter", "rlrec.stores.zarr:ZarrReader", "zstd")
STORES = {".h5": _HDF5, ".hdf5": _HDF5, ".zarr": _ZARR}


def place_of(path: PathLike) -> Place:
    text = os.fspath(path)
    if text.startswith("s3://"):
        from rlrec.stores.s3 import S3Place

        return S3Place(text.rstrip("/"))
    if "://" in text or not text:
        raise UsageError(f"Give a local path or s3://bucket/name.zarr, not {text!r}.")
    return LocalPlace(os.path.expanduser(text).rstrip("/" + os.sep) or "/")


def kind_of(place: Place) -> StoreKind:
    """Returns the storage format, HDF5 or Zarr, that a path's ending selects."""
    if place.suffix not in STORES:
        raise UsageError(
            f"The ending of {place} picks no store. End the name in {', '.join(STORES)}."
        )
    if STORES[place.suffix] is _HDF5:
        local_path(place, "HDF5")
    return STORES[place.suffix]


def choose_compression(place: Place, compression: str | None) -> str:
    """Returns the given compression, or the default for the path's format. Raises if unusable."""
    kind = kind_of(place)
    if compression not in (None, *COMPRESSIONS):
        raise UsageError(f"Compression is one of {', '.join(COMPRESSIONS)}, not {compression!r}.")
    if kind is _HDF5 and compression == "zstd":
        from rlrec.stores.hdf5 import require_zstd

        require_zstd()
    return compression or kind.compression


def open_reader(place: Place) -> StoreReader:
    reader: type[StoreReader] = pkgutil.resolve_name(kind_of(place).reader)
    return reader(place)


def open_writer(place: Place, compression: str, scratch: str) -> StoreWriter:
    writer: type[StoreWriter] = pkgutil.resolve_name(kind_of(place).writer)
    return writer(place, compression, scratch)
