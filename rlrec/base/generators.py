"""The global generators of `random`, NumPy and PyTorch, which users' code may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError


def seed_globals(seed: int) -> None:
    """Seeds the global generators of `random`, NumPy and PyTorch, even one imported later."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators():
        generator.manual_seed(seed)
    _late_torch.seed = seed
    if "torch" not in sys.modules and _late_torch not in sys.meta_path:
        sys.meta_path.insert(0, _late_torch)


def global_states() -> tuple[object, ...]:
    """Returns a comparable value that changes whenever a global generator is drawn from."""
    _, key, *rest = np.random.get_state()
    torch_states = [each.get_state().numpy().tobytes() for each in _torch_generators()]
    return random.getstate(), np.asarray(key).tobytes(), rest, *torch_states


@contextlib.contextmanager
def draws_refused(name: str) -> Iterator[None]:
    """Raises on exit if `name`, a function that JAX traces, has drawn from a global generator."""
    before = global_states()
    yield
    if global_states() != before:
        raise RlrecError(
            f"{name} draws from NumPy's or Python's random numbers, which compiling turns into "
            "constants. Draw with jax.random, from the key that it is given."
        )


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    """Restores the states of the global random generators on exit."""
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
    """Returns PyTorch's global generators, if it is imported. Importing it would take seconds."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "default_generator"):
        return []
    return [torch.default_generator, *torch.cuda.default_generators]


class _SeedTorchOnImport:
    """An import hook that seeds PyTorch, since a script may import it and draw numbers at once."""

    seed = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.origin and spec.loader:
            load = spec.loader.exec_module

            def load_and_seed(module: ModuleType) -> None:
                load(module)
                module.manual_seed(self.seed)

            spec.loader.exec_module = load_and_seed  # type: ignore[method-assign]
        return spec


_late_torch = _SeedTorchOnImport()
