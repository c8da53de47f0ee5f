"""Zarr arrays whose chunks are image files, as UMI's and Diffusion Policy's cameras are."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
from numcodecs.abc import Codec
from numcodecs.registry import codec_registry, entries

from rlrec.base.optional import install_command

_PACKAGE = "imagecodecs"
_IMAGE_CODECS = {
    f"imagecodecs_{kind}": f"{kind}_decode"
    for kind in ("jpegxl", "jpeg2k", "jpeg", "jpegls", "jpegxr", "png", "webp", "avif", "qoi")
}


def why_not_decoded(described: Mapping[str, Any]) -> str | None:
    """Returns a clause on the codec that an array with this metadata lacks, if it lacks one."""
    for codec in _codecs_of(described):
        if codec == "pickle":
            return "has the codec pickle, which would run its code"
        if codec in _IMAGE_CODECS and not importlib.util.find_spec(_PACKAGE):
            command = install_command(_PACKAGE)
            return f"has the codec {codec}, which needs {_PACKAGE} (install it with: {command})"
        if codec not in (*_IMAGE_CODECS, *codec_registry, *entries):
            return f"has the codec {codec}, which no installed package registers with numcodecs"
    return None


def open_zarr_array(group: Any, name: str, described: Mapping[str, Any]) -> Any:
    """Returns an array of a Zarr group, given its metadata."""
    decoders = {codec: _decoder(codec) for codec in _codecs_of(described) if codec in _IMAGE_CODECS}
    before = dict(codec_registry)
    codec_registry.update(decoders)
    try:
        return group[name]
    finally:  # the array has its codecs now, and the caller's program keeps its own
        for codec in decoders:
            codec_registry.pop(codec)
        codec_registry.update(before)


def _codecs_of(described: Mapping[str, Any]) -> list[str]:
    used = [described.get("compressor"), *(described.get("filters") or ())]
    return [each["id"] for each in used if each]


def _decoder(name: str) -> type[Codec]:
    """Returns a codec that ignores its settings, which differ between copies of imagecodecs."""
    decode = getattr(importlib.import_module(_PACKAGE), _IMAGE_CODECS[name])

    class Decoder(Codec):
        codec_id = name

        def __init__(self, **settings: Any) -> None:
            pass

        def encode(self, buf: Any) -> bytes:
            raise NotImplementedError

        def decode(self, buf: Any, out: Any = None) -> np.ndarray:
            return np.ascontiguousarray(decode(bytes(buf)))

    return Decoder
