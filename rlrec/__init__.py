"""Record reinforcement-learning datasets: exact, repeatable, and safe from a killed job.

The names below are the whole public interface. Every module inside the package is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlrec.base.errors import DamagedError, RlrecError, RlrecWarning, UsageError
from rlrec.base.version import __version__

if TYPE_CHECKING:
    from rlrec.datasets.dataset import Dataset, open
    from rlrec.datasets.episode import Episode, Step
    from rlrec.datasets.sampling.pytorch import TorchBatches as TorchBatches
    from rlrec.exporters.export import export
    from rlrec.filters.filter import Filter
    from rlrec.importers.import_dataset import import_dataset
    from rlrec.jobs.collect import collect
    from rlrec.jobs.concat import concat
    from rlrec.jobs.inspect import inspect
    from rlrec.jobs.pad.job import pad
    from rlrec.jobs.recipe_file import read_recipe, recipe_of
    from rlrec.jobs.select import select
    from rlrec.jobs.verify.job import verify
    from rlrec.policies.script import Decision
    from rlrec.recording.recorder import Recorder
    from rlrec.values.padding import pad_to_length
    from rlrec.values.returns import discounted_sums

# Loaded on first use, so that `rlrec --help` waits for no heavy package.
_HOMES = {
    "Dataset": "datasets.dataset",
    "Decision": "policies.script",
    "Episode": "datasets.episode",
    "Filter": "filters.filter",
    "Recorder": "recording.recorder",
    "read_recipe": "jobs.recipe_file",
    "recipe_of": "jobs.recipe_file",
    "TorchBatches": "datasets.sampling.pytorch",
    "Step": "datasets.episode",
    "collect": "jobs.collect",
    "export": "exporters.export",
    "import_dataset": "importers.import_dataset",
    "inspect": "jobs.inspect",
    "open": "datasets.dataset",
    "concat": "jobs.concat",
    "discounted_sums": "values.returns",
    "pad": "jobs.pad.job",
    "pad_to_length": "values.padding",
    "select": "jobs.select",
    "verify": "jobs.verify.job",
}

# TorchBatches is left out, so that `from rlrec import *` does not need PyTorch.
__all__ = [
    "DamagedError",
    "Dataset",
    "Decision",
    "Episode",
    "Filter",
    "Recorder",
    "RlrecError",
    "RlrecWarning",
    "Step",
    "UsageError",
    "__version__",
    "collect",
    "concat",
    "discounted_sums",
    "export",
    "import_dataset",
    "inspect",
    "open",
    "pad",
    "pad_to_length",
    "read_recipe",
    "recipe_of",
    "select",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlrec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlrec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
