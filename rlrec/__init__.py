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
    from rlrec.filters.filter import Filter
    from rlrec.jobs.collect import collect
    from rlrec.jobs.inspect import inspect
    from rlrec.policies.script import Decision

# Loaded on first use, so that `rlrec --help` waits for no heavy package.
_HOMES = {
    "Dataset": "datasets.dataset",
    "Decision": "policies.script",
    "Episode": "datasets.episode",
    "Filter": "filters.filter",
    "Step": "datasets.episode",
    "collect": "jobs.collect",
    "inspect": "jobs.inspect",
    "open": "datasets.dataset",
}

__all__ = [
    "DamagedError",
    "Dataset",
    "Decision",
    "Episode",
    "Filter",
    "RlrecError",
    "RlrecWarning",
    "Step",
    "UsageError",
    "__version__",
    "collect",
    "inspect",
    "open",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlrec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlrec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
