"""The table of formats. It imports none of them, so that `--help` can list it."""

from typing import NamedTuple


class Format(NamedTuple):
    """Its modules are named from this package."""

    exporter: str
    """Has a function `write(job)`."""
    suffixes: tuple[str, ...] = ()
    """The usual endings of its file. A folder has none."""


FORMATS = {
    "minari": Format("minari.export"),
    "d4rl": Format("d4rl.export", (".hdf5", ".h5")),
    "d3rlpy": Format("d3rlpy", (".h5", ".hdf5")),
    "dreamer": Format("dreamer"),
    "pl-dreamer": Format("pl_dreamer"),
    "parquet": Format("parquet", (".parquet",)),
    "torchrl": Format("torchrl"),
    "npz": Format("npz", (".npz",)),
}
IMPORTERS = ("minari.import_", "arrays.import_")
"""Each has `FORMAT`, `recognises(path)`, and a context manager `read(request)`."""
UNKNOWN_ENDS = ("terminated", "truncated")
