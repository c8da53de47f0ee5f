"""The table of formats. It imports none of them, so that `--help` can list it."""

from typing import NamedTuple


class Format(NamedTuple):
    """Its modules are named from this package."""

    exporter: str
    """Has a function `write(job)`."""
    suffixes: tuple[str, ...] = ()
    """The usual endings of its file. A folder has none."""
    options: tuple[str, ...] = ()
    """Those of `ExportOptions` that it takes."""
    has_card: bool = False
    takes_several_agents: bool = False
    twin_suffix: str = ""
    """What stands in place of the ending in the name of its second file, if it has one."""


_FOR_ROBOTS = ("fps", "task", "keys", "lossless")
_WITH_VALIDATION = (*_FOR_ROBOTS, "validation")
_UNIT = ("raw_actions",)
"""The option of the formats whose trainers assume actions from -1 to 1."""
FORMATS = {
    "minari": Format("minari.export", (), ("validation",), has_card=True),
    "d4rl": Format("d4rl.export", (".hdf5", ".h5")),
    "d3rlpy": Format("d3rlpy", (".h5", ".hdf5"), _UNIT),
    "dreamer": Format("dreamer", (), _UNIT),
    "pl-dreamer": Format("pl_dreamer", (), _UNIT),
    "ogbench": Format("ogbench", (".npz",), (*_UNIT, "validation"), twin_suffix="-val.npz"),
    "parquet": Format("parquet", (".parquet",), ("validation",), takes_several_agents=True),
    "torchrl": Format("torchrl"),
    "npz": Format("npz", (".npz",), ("validation",), takes_several_agents=True),
    "lerobot": Format("lerobot.export", (), _WITH_VALIDATION, has_card=True),
    "robomimic": Format("robomimic.export", (".hdf5", ".h5"), (*_WITH_VALIDATION, *_UNIT)),
    "diffusion-policy": Format("diffusion_policy.export", (".zarr",), _FOR_ROBOTS),
    "rlds": Format("rlds.export", (), _WITH_VALIDATION),
}
IMPORTERS = (
    "lerobot.import_",
    "rlds.import_",
    "minari.import_",
    "robomimic.import_",
    "diffusion_policy.import_",
    "arrays.import_",
)
"""Each has `FORMAT`, `recognises(path)`, and a context manager `read(request)`."""
WITH_SPLITS = ("lerobot", "rlds", "robomimic")
ENTRY_POINTS = "rlrec.exporters"
"""The group in which other packages add formats."""
TERMINATED, TRUNCATED = UNKNOWN_ENDS = ("terminated", "truncated")
BEFORE, AFTER = ALIGNMENTS = ("before", "after")
