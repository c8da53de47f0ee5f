"""Compiling JAX functions: for which device, with which options, and into which cache."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from rlrec.base.cache import cache_folder
from rlrec.base.devices import AUTO, CPU, choose_device, gpu_name
from rlrec.base.tree import Tree

CACHE_BYTES = 2 << 30
_SECONDS_BEFORE_NOTICE = 2.0

# At its first use, JAX would take most of a GPU's memory, and leave none for workers or a policy.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def jax_device(asked: str | None) -> str:
    """Returns "cuda" or "cpu" for --device. By default it is the GPU, if JAX can use one."""
    has_cuda = asked != CPU and bool(gpu_name()) and jax.default_backend() == "gpu"
    return choose_device(asked or AUTO, has_cuda, "jax[cuda13]")


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
    """Has JAX put new arrays and programs on "cpu" or "cuda", and multiply in full precision.

    A recent GPU would otherwise round a matrix product to about three digits.
    """
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        yield


@functools.cache
def _use_cache() -> None:
    """Has JAX keep compiled programs in rlrec's cache, unless the user has chosen another."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    with contextlib.suppress(OSError):  # without a writable home, each run compiles
        (folder := cache_folder() / "jax").mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        compilation_cache.reset_cache()  # JAX has decided against a cache if it compiled before


def compiler_options(device: str) -> dict[str, str | bool]:
    """Returns the options of XLA with which every program for a device is compiled."""
    if device != CPU:  # a GPU would otherwise add up in any order, and no episode would repeat
        return {"xla_gpu_exclude_nondeterministic_ops": True}
    # With these fusions, jaxlib 0.10 gives most of a batch of Craftax's resets the wrong worlds.
    return {"xla_cpu_experimental_ynn_fusion_type": ""} if jax.__version_info__ >= (0, 9) else {}


@contextlib.contextmanager
def notice_of_compiling(name: str) -> Iterator[None]:
    """Says on standard error that `name` is being compiled, if that takes more than a moment."""
    line = f"Compiling {name}. That can take minutes, and later runs reuse the result.\n"
    timer = threading.Timer(_SECONDS_BEFORE_NOTICE, sys.stderr.write, [line])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Program:
    """A JAX function that is compiled for a device at its first call, for those shapes alone."""

    def __init__(self, function: Callable[..., Tree], device: str, **jit_options: Any) -> None:
        self._function, self._device = jax.jit(function, **jit_options), device
        self._compiled: Callable[..., Tree] | None = None

    def __call__(self, *arguments: Tree) -> Tree:
        if self._compiled is None:
            _use_cache()
            with on_device(self._device):
                lowered = self._function.lower(*arguments)
                self._compiled = lowered.compile(compiler_options(self._device))
        return self._compiled(*arguments)
