"""Where a policy or a simulator runs."""

import ctypes
import functools
import sys

from rlrec.base.errors import RlrecError

CPU, CUDA, AUTO = "cpu", "cuda", "auto"


@functools.cache
def gpu_name() -> str | None:
    """Returns the name of the first GPU, or None. The driver is asked, and not any framework."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    name = ctypes.create_string_buffer(256)
    has_failed = driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0)
    return None if has_failed else name.value.decode()


def check_device(asked: str | None) -> None:
    if asked == CUDA and not gpu_name():
        raise RlrecError(
            "--device cuda needs an NVIDIA GPU, and CUDA finds none here. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or give --device auto, which falls back to the CPU."
        )


def choose_device(asked: str | None, has_cuda: bool, package: str) -> str:
    """Returns "cuda" or "cpu" for --device, or raises that the CUDA build `package` is needed."""
    if asked == CUDA and not has_cuda:
        raise RlrecError(f"--device cuda needs {package}. Install that, or drop --device.")
    return CUDA if asked in (CUDA, AUTO) and has_cuda and gpu_name() else CPU


def torch_device(asked: str | None) -> str:
    """Returns "cuda" or "cpu" for --device. PyTorch is consulted only if already imported."""
    torch = sys.modules.get("torch")
    has_cuda = asked in (CUDA, AUTO) and (not torch or torch.cuda.is_available())
    return choose_device(asked, has_cuda, "a build of PyTorch for CUDA")


def device_entry(device: str) -> dict[str, str]:
    """Returns the fields of a policy's manifest entry that name its device and GPU."""
    return {"device": device} | ({"gpu": str(gpu_name())} if device == CUDA else {})
