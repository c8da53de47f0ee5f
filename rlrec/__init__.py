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
    from rlrec.exporters.export import export
    from rlrec.filters.filter import Filter
    from rlrec.importers.import_dataset import import_dataset
    from rlrec.jobs.collect import collect
    from rlrec.jobs.inspect import inspect
    from rlrec.jobs.recipe_file import read_recipe, recipe_of
    from rlrec.policies.script import Decision
    from rlrec.recording.recorder import Recorder

# Loaded on first use, so that `rlrec --help` waits for no heavy package.
_HOMES = {
    "Dataset": "datasets.dataset",
    "Decision": "policies.script",
    "Episode": "datasets.episode",
    "Filter": "filters.filter",
    "Recorder": "recording.recorder",
    "read_recipe": "jobs.recipe_file",
    "recipe_of": "jobs.recipe_file",
    "Step": "datasets.episode",
    "collect": "jobs.collect",
    "export": "exporters.export",
    "import_dataset": "importers.import_dataset",
    "inspect": "jobs.inspect",
    "open": "datasets.dataset",
}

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
    "export",
    "import_dataset",
    "inspect",
    "open",
    "read_recipe",
    "recipe_of",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlrec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlrec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
