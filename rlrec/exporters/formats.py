"""The table of export formats. It imports none of them, so that `--help` can list it."""

from typing import NamedTuple


class Format(NamedTuple):
    module: str
    """In this package. It has a function `write(job)`."""
    suffixes: tuple[str, ...] = ()
    """The usual endings of its file. A folder has none."""


FORMATS = {
    "minari": Format("minari"),
    "d4rl": Format("d4rl", (".hdf5", ".h5")),
    "d3rlpy": Format("d3rlpy", (".h5", ".hdf5")),
    "dreamer": Format("dreamer"),
    "pl-dreamer": Format("pl_dreamer"),
    "parquet": Format("parquet", (".parquet",)),
    "torchrl": Format("torchrl"),
    "npz": Format("npz", (".npz",)),
}
