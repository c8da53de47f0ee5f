"""The table of formats. It imports none of them, so that `--help` can list it."""

from typing import NamedTuple


class Format(NamedTuple):
    exporter: str
    """The module with the function `write(job)`, named from `rlrec.formats`."""
    suffixes: tuple[str, ...] = ()
    """The usual endings of the file's name. A format that is a folder has none."""
    options: tuple[str, ...] = ()
    """The names of the `ExportOptions` that the format takes."""
    has_card: bool = False
    takes_several_agents: bool = False
    keeps_branches: bool = False
    twin_suffix: str = ""
    """The ending that gives the name of the format's second file, or "" if it has only one."""


_FOR_ROBOTS = ("fps", "task", "keys", "lossless")
_WITH_VALIDATION = (*_FOR_ROBOTS, "validation")
_UNIT_ACTIONS = ("raw_actions",)
"""The option of the formats whose trainers assume actions from -1 to 1."""
FORMATS = {
    "minari": Format("minari.export", (), ("validation",), has_card=True),
    "d4rl": Format("d4rl.export", (".hdf5", ".h5"), ("cost_key",)),
    "d3rlpy": Format("d3rlpy", (".h5", ".hdf5"), _UNIT_ACTIONS),
    "dreamer": Format("dreamer", (), _UNIT_ACTIONS),
    "pl-dreamer": Format("pl_dreamer", (), _UNIT_ACTIONS),
    "ogbench": Format("ogbench", (".npz",), (*_UNIT_ACTIONS, "validation"), twin_suffix="-val.npz"),
    "parquet": Format("parquet", (".parquet",), ("validation",), takes_several_agents=True),
    "torchrl": Format("torchrl"),
    "npz": Format(
        "npz", (".npz",), ("validation",), takes_several_agents=True, keeps_branches=True
    ),
    "lerobot": Format("lerobot.export", (), _WITH_VALIDATION, has_card=True),
    "robomimic": Format("robomimic.export", (".hdf5", ".h5"), (*_WITH_VALIDATION, *_UNIT_ACTIONS)),
    "diffusion-policy": Format("diffusion_policy", (".zarr",), _FOR_ROBOTS),
    "rlds": Format("rlds.export", (), _WITH_VALIDATION),
}
IMPORTERS = (
    "lerobot.import_",
    "rlds.import_",
    "minari.import_",
    "robomimic.import_",
    "diffusion_policy",
    "arrays.import_",
)
"""The modules to try, in order. Each has `FORMAT`, `recognises(path)` and `read(request)`."""
WITH_SPLITS = ("lerobot", "rlds", "robomimic")
ENTRY_POINTS = "rlrec.exporters"
"""The entry point group in which other packages add formats."""
TERMINATED, TRUNCATED = UNKNOWN_ENDS = ("terminated", "truncated")
BEFORE, AFTER = ALIGNMENTS = ("before", "after")
