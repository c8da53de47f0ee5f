"""The features that a TensorFlow Datasets folder describes, and their values in an example."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlrec.formats.importing.encoded import decode_image
from rlrec.formats.rlds.records import bytes_in, numbers_in
from rlrec.values.columns import Column, text_array

_TEXT, _IMAGE = "string", "image"


class Leaf(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    """Of a step or of an episode. A length of -1 changes from row to row."""
    encoding: str = "none"

    @property
    def is_encoded(self) -> bool:
        """Whether a row is decoded only when it is read."""
        return self.encoding in (_IMAGE, "zlib")

    @property
    def is_readable(self) -> bool:
        if self.dtype == _TEXT:
            return not self.shape
        is_fixed = self.encoding == _IMAGE or min(self.shape, default=1) > 0
        return is_fixed and self.dtype in np.sctypeDict

    def decode(self, content: bytes) -> np.ndarray:
        """One row that is stored as bytes."""
        if self.encoding == _IMAGE:
            image = decode_image(content)
            if self.dtype == "float32":  # the four bytes of each are a PNG's four channels
                return image.view("<f4")
            return image.repeat(3, -1) if (image.shape[-1], *self.shape[-1:]) == (1, 3) else image
        if self.encoding == "zlib":
            size = np.dtype(self.dtype).itemsize * math.prod(self.shape)
            content = zlib.decompressobj().decompress(content, size + 1)
        return np.frombuffer(content, self.dtype).reshape(self.shape)

    def column(self, feature: memoryview) -> Column:
        if self.dtype == _TEXT:
            texts = (str(each, "utf-8", "backslashreplace") for each in bytes_in(feature))
            return Column(text_array(texts))
        if self.encoding == "none":
            return Column(numbers_in(feature).astype(self.dtype).reshape(-1, *self.shape))
        return Column(np.stack([self.decode(bytes(each)) for each in bytes_in(feature)]))


def leaves_of(described: dict[str, Any], name: str = "") -> Iterator[tuple[str, Leaf]]:
    """From features.json, each by its name in an example."""
    match described:
        case {"featuresDict": fields}:
            for key, member in sorted(fields.get("features", {}).items()):
                yield from leaves_of(member, f"{name}/{key}" if name else key)
        case {"sequence": fields} if name == "steps":
            yield from leaves_of(fields["feature"], name)
        case {"tensor": fields}:
            yield name, Leaf(fields["dtype"], _shape(fields), fields.get("encoding") or "none")
        case {"image": fields}:
            yield name, Leaf(fields.get("dtype", "uint8"), _shape(fields), _IMAGE)
        case {"text": _}:
            yield name, Leaf(_TEXT, ())
        case {"classLabel": _}:
            yield name, Leaf("int64", ())
        case _:
            yield name, Leaf("unknown", ())


def _shape(fields: dict[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, fields.get("shape", {}).get("dimensions", ())))
