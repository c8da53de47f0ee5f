"""The global generators of `random`, NumPy and PyTorch, which users' code may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators():
        generator.manual_seed(seed)
    _late_torch.seed = seed
    if "torch" not in sys.modules and _late_torch not in sys.meta_path:
        sys.meta_path.insert(0, _late_torch)


def global_states() -> Any:
    """Something that changes when a global generator is drawn from."""
    _, key, *rest = np.random.get_state()
    torch_states = [each.get_state().numpy().tobytes() for each in _torch_generators()]
    return random.getstate(), np.asarray(key).tobytes(), rest, torch_states


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    torch_states = [(each, each.get_state()) for each in _torch_generators()]
    was_watching = _late_torch in sys.meta_path
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)
        if not was_watching and _late_torch in sys.meta_path:
            sys.meta_path.remove(_late_torch)


def _torch_generators() -> list[Any]:
    """None unless the user's code has imported PyTorch, which takes seconds."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "default_generator"):
        return []
    return [torch.default_generator, *torch.cuda.default_generators]


class _SeedTorchOnImport:
    """A script may import PyTorch and draw at once, as when it builds a network."""

    seed = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.origin:
            load = spec.loader.exec_module

            def load_and_seed(torch: Any) -> None:
                load(torch)
                torch.manual_seed(self.seed)

            spec.loader.exec_module = load_and_seed
        return spec


_late_torch = _SeedTorchOnImport()
