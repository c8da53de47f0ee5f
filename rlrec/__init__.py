"""Record reinforcement-learning datasets: exact, repeatable, and safe from a killed job.

The names below are the whole public interface. Every module inside the package is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlrec.base.errors import DamagedError, RlrecError, RlrecWarning, UsageError
from rlrec.base.version import __version__

if TYPE_CHECKING:
    from rlrec.commands.cache import clear_cache, list_cache
    from rlrec.commands.collect import collect
    from rlrec.commands.concat import concat
    from rlrec.commands.diff import diff
    from rlrec.commands.envs import list_envs
    from rlrec.commands.export import export
    from rlrec.commands.import_ import import_dataset
    from rlrec.commands.inspect.command import inspect
    from rlrec.commands.pad.command import pad
    from rlrec.commands.recipes import read_recipe, recipe_of
    from rlrec.commands.replay.command import replay
    from rlrec.commands.select import select
    from rlrec.commands.transform.command import transform
    from rlrec.commands.verify.command import verify
    from rlrec.commands.view.command import Viewer, view
    from rlrec.datasets.dataset import Dataset, open
    from rlrec.datasets.episode import Episode, Step
    from rlrec.datasets.sampling.pytorch import TorchBatches as TorchBatches
    from rlrec.datasets.sampling.pytorch import TorchSamples as TorchSamples
    from rlrec.datasets.sampling.sampler import Sampler
    from rlrec.envs.functional.interface import FunctionalEnv
    from rlrec.filters.user import Filter
    from rlrec.policies.batched import batched
    from rlrec.policies.jitted import jitted
    from rlrec.policies.loaded import load_policy
    from rlrec.policies.script import Decision
    from rlrec.recording.recorder import Recorder
    from rlrec.values.padding import pad_to_length
    from rlrec.values.returns import discounted_sums

# Loaded on first use, so that `rlrec --help` waits for no heavy package.
_HOMES = {
    "Dataset": "datasets.dataset",
    "Decision": "policies.script",
    "Episode": "datasets.episode",
    "Filter": "filters.user",
    "FunctionalEnv": "envs.functional.interface",
    "Recorder": "recording.recorder",
    "read_recipe": "commands.recipes",
    "recipe_of": "commands.recipes",
    "TorchBatches": "datasets.sampling.pytorch",
    "TorchSamples": "datasets.sampling.pytorch",
    "Sampler": "datasets.sampling.sampler",
    "Step": "datasets.episode",
    "batched": "policies.batched",
    "jitted": "policies.jitted",
    "load_policy": "policies.loaded",
    "collect": "commands.collect",
    "export": "commands.export",
    "import_dataset": "commands.import_",
    "inspect": "commands.inspect.command",
    "open": "datasets.dataset",
    "concat": "commands.concat",
    "discounted_sums": "values.returns",
    "pad": "commands.pad.command",
    "pad_to_length": "values.padding",
    "replay": "commands.replay.command",
    "select": "commands.select",
    "transform": "commands.transform.command",
    "diff": "commands.diff",
    "verify": "commands.verify.command",
    "view": "commands.view.command",
    "Viewer": "commands.view.command",
    "list_envs": "commands.envs",
    "list_cache": "commands.cache",
    "clear_cache": "commands.cache",
}

# TorchBatches and TorchSamples are left out, so that `from rlrec import *` does not need PyTorch.
__all__ = [
    "DamagedError",
    "Dataset",
    "Decision",
    "Episode",
    "Filter",
    "FunctionalEnv",
    "Recorder",
    "RlrecError",
    "RlrecWarning",
    "Sampler",
    "Step",
    "UsageError",
    "Viewer",
    "__version__",
    "batched",
    "clear_cache",
    "collect",
    "concat",
    "diff",
    "discounted_sums",
    "export",
    "import_dataset",
    "inspect",
    "jitted",
    "list_cache",
    "list_envs",
    "load_policy",
    "open",
    "pad",
    "pad_to_length",
    "read_recipe",
    "recipe_of",
    "replay",
    "select",
    "transform",
    "verify",
    "view",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlrec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rlrec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
