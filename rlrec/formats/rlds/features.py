"""The features that a TensorFlow Datasets folder describes, and their values in an example."""

import itertools
import json
import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.threads import in_threads
from rlrec.base.tree import is_under
from rlrec.base.types import JsonObject
from rlrec.datasets.view import rows_in_block
from rlrec.formats.exporting.demonstrations import image_file
from rlrec.formats.importing.images import PNG_SIGNATURE, decode_image
from rlrec.formats.rlds.records import ExampleWriter, bytes_in, count_in, numbers_in
from rlrec.stores import codecs
from rlrec.values.columns import text_array

STEPS = "steps/"
STRING, IMAGE, PLAIN, ESCAPED = "string", "image", "none", "escaped"
Described = JsonObject
"""A feature as features.json has it."""
_CLASSES = "tensorflow_datasets.core.features"
_OLD_KINDS = {
    "FeaturesDict": "featuresDict", "Dataset": "sequence", "Sequence": "sequence",
    "Tensor": "tensor", "Scalar": "tensor", "Image": "image", "Text": "text",
    "ClassLabel": "classLabel",
}  # fmt: skip
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


class Leaf(NamedTuple):
    """A feature of TensorFlow Datasets that holds no other features, such as a tensor or an image.

    A row is its value for one step or episode. An example is the `tf.train.Example` of an episode.
    """

    dtype: str
    shape: tuple[int, ...]
    """The shape of one step's or one episode's value. A length of -1 changes from row to row."""
    encoding: str
    """An encoding of TensorFlow Datasets, `IMAGE`, or `ESCAPED` for strings that are not UTF-8."""
    described: Described

    @property
    def is_text(self) -> bool:
        return self.dtype == STRING and self.encoding != IMAGE

    @property
    def flaw(self) -> str | None:
        """Why the feature cannot become a column, as a clause, or None if it can."""
        if self.dtype == STRING:
            return "holds several strings in a row" if self.shape else None
        if self.dtype not in np.sctypeDict or np.dtype(self.dtype).kind not in "biuf":
            return f"is of the kind {self.dtype}, which has no column"
        is_fixed = self.encoding == IMAGE or min(self.shape, default=1) > 0
        return None if is_fixed else "has no fixed shape"

    def row_count(self, feature: memoryview) -> float:
        """Returns how many rows a `Feature` of an example holds."""
        is_flat = self.encoding == PLAIN and self.dtype != STRING
        return count_in(feature) / (math.prod(self.shape) if is_flat else 1)

    def decode(self, content: bytes) -> np.ndarray:
        """Decodes one row from an image file, or from an array's raw or zlib-compressed bytes."""
        if self.encoding == IMAGE:
            image = decode_image(content)
            if self.dtype == "float32":  # each float's four bytes are stored as one RGBA pixel
                return image.view("<f4")
            return image.repeat(3, -1) if (image.shape[-1], *self.shape[-1:]) == (1, 3) else image
        if self.encoding == "zlib":
            size = np.dtype(self.dtype).itemsize * math.prod(self.shape)
            content = zlib.decompressobj().decompress(content, size + 1)
        return np.frombuffer(content, self.dtype).reshape(self.shape)

    def rows(self, feature: memoryview) -> Iterator[np.ndarray]:
        """Yields the rows of a `Feature` of an example, in blocks of bounded size."""
        if self.is_text:
            yield text_array(map(self._text, bytes_in(feature)))
        elif self.encoding == PLAIN:
            width, waiting = math.prod(self.shape), list[np.ndarray]()
            for numbers in numbers_in(feature):
                waiting.append(numbers.astype(self.dtype))
                if whole := sum(map(len, waiting)) // width * width:
                    joined = np.concatenate(waiting)
                    waiting = [joined[whole:]]
                    yield joined[:whole].reshape(-1, *self.shape)
        else:
            rows = (self.decode(bytes(each)) for each in bytes_in(feature))
            for first in rows:
                yield np.stack([first, *itertools.islice(rows, rows_in_block(first.nbytes) - 1)])

    def _text(self, content: memoryview) -> str:
        """Returns a stored string as text. With `ESCAPED`, bytes that are no text are escaped."""
        if self.encoding != ESCAPED:
            return str(content, "utf-8")
        plain = bytes(content).replace(b"\\", rb"\x5c").replace(b"\0", rb"\x00")
        return str(plain, "utf-8", "backslashreplace")

    def write(self, example: ExampleWriter, name: str, rows: np.ndarray) -> None:
        """Adds `rows` to the feature `name` of an example."""
        if self.is_text:
            example.add_bytes(name, map(self._bytes, rows))
        elif self.encoding == IMAGE:
            example.add_bytes(name, in_threads(_png_file, rows))
        elif self.encoding == "zlib":
            example.add_bytes(name, in_threads(codecs.deflate_array, rows.astype(self.dtype)))
        elif self.encoding == PLAIN:
            example.add_numbers(name, rows.astype(self.dtype, copy=False))
        else:
            example.add_bytes(name, (row.tobytes() for row in rows.astype(self.dtype)))

    def _bytes(self, text: str) -> bytes:
        """Returns text as the bytes to store, with any escapes of `_text` undone."""
        if self.encoding != ESCAPED:
            return text.encode()
        return re.sub(rb"\\x([0-9a-f]{2})", lambda code: bytes([int(code[1], 16)]), text.encode())


def _png_file(image: np.ndarray) -> bytes:
    """Returns an image as PNG, also of those kinds that Pillow does not write."""
    if image.dtype == np.uint8 and image.shape[-1] == 3:
        return image_file(image)
    if image.dtype == np.float32:
        image = np.ascontiguousarray(image, "<f4").view(np.uint8)
    height, width, channels = image.shape
    lines = image.astype(image.dtype.newbyteorder(">"), "C").view(np.uint8).reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _PNG_COLOUR_TYPES[channels])
    pixels = codecs.deflate_array(np.insert(lines, 0, 0, axis=1))  # each line names its filter
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    return PNG_SIGNATURE + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


def leaves_of(described: Described, name: str = "") -> Iterator[tuple[str, Leaf]]:
    """Yields the leaves of features.json, each with its name in an example."""
    described = _in_todays_form(described) if "type" in described else described
    match described:
        case {"featuresDict": fields}:
            for key, member in sorted(fields.get("features", {}).items()):
                yield from leaves_of(member, f"{name}/{key}" if name else key)
        case {"sequence": fields} if f"{name}/" == STEPS:
            yield from leaves_of(fields["feature"], name)
        case {"tensor": fields}:
            encoding = fields.get("encoding") or PLAIN
            yield name, Leaf(fields["dtype"], _shape_in(fields), encoding, described)
        case {"image": fields}:
            # If these images are exported again, they are written as PNG.
            described = described | {"image": fields | {"encodingFormat": "png"}}
            yield name, Leaf(fields.get("dtype", "uint8"), _shape_in(fields), IMAGE, described)
        case {"text": _}:
            yield name, Leaf(STRING, (), PLAIN, described)
        case {"classLabel": _}:
            yield name, Leaf("int64", (), PLAIN, described)
        case _:
            kind = str(described.get("pythonClassName", "unknown")).rpartition(".")[2]
            yield name, Leaf(kind, (), PLAIN, described)


def _in_todays_form(old: Described) -> Described:
    """Converts a feature from the `type` and `content` of TensorFlow Datasets before 4.5."""
    fields = json.loads(old["content"]) if isinstance(old["content"], str) else old["content"]
    kind = _OLD_KINDS.get(old["type"].rpartition(".")[2], "unknown")
    if kind == "featuresDict" and "proto_cls" not in old:
        fields = {"features": fields}
    elif kind in ("tensor", "image") and isinstance(shape := fields.get("shape"), list):
        sizes = tuple(-1 if size is None else size for size in shape)
        fields = {key: fields[key] for key in ("dtype", "encoding") if key in fields}
        fields["shape"] = _describe_shape(sizes)
    elif kind == "text":
        fields = {}
    return {"pythonClassName": old["type"], kind: fields}


def _shape_in(fields: Described) -> tuple[int, ...]:
    return tuple(map(int, fields.get("shape", {}).get("dimensions", ())))


def _describe_shape(shape: tuple[int, ...]) -> Described:
    return {"dimensions": list(map(str, shape))}


def _describe_feature(module_and_class: str, kind: str, fields: Described) -> Described:
    return {"pythonClassName": f"{_CLASSES}.{module_and_class}", kind: fields}


def tensor_leaf(dtype: str, shape: tuple[int, ...] = (), encoding: str = PLAIN) -> Leaf:
    fields = {"dtype": dtype, "shape": _describe_shape(shape), "encoding": encoding}
    return Leaf(
        dtype, shape, encoding, _describe_feature("tensor_feature.Tensor", "tensor", fields)
    )


def image_leaf(shape: tuple[int, ...]) -> Leaf:
    fields = {"dtype": "uint8", "shape": _describe_shape(shape), "encodingFormat": "png"}
    return Leaf("uint8", shape, IMAGE, _describe_feature("image_feature.Image", "image", fields))


def text_leaf() -> Leaf:
    return Leaf(STRING, (), PLAIN, _describe_feature("text_feature.Text", "text", {}))


def described_as_a_whole(leaves: dict[str, Leaf], group: str = "") -> Described:
    """Returns the nested content of features.json, from the features by their flat names."""
    features = {name: leaf.described for name, leaf in leaves.items() if "/" not in name}
    for key in dict.fromkeys(name.partition("/")[0] for name in leaves if "/" in name):
        inside = {n.partition("/")[2]: leaf for n, leaf in leaves.items() if is_under(n, key)}
        features[key] = described_as_a_whole(inside, f"{group}{key}/")
    whole = _describe_feature("features_dict.FeaturesDict", "featuresDict", {"features": features})
    if group != STEPS:
        return whole
    return _describe_feature(
        "dataset_feature.Dataset", "sequence", {"feature": whole, "length": "-1"}
    )
