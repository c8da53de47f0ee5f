"""The episodes in a TensorFlow Datasets folder, as arrays with a row for each of RLDS's steps."""

import contextlib
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError
from rlrec.base.keys import escape
from rlrec.base.plain import to_plain
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.formats.containers.tables import copied
from rlrec.formats.exchange import TYPES
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.images import EncodedRows, image_size, is_image_file
from rlrec.formats.importing.layouts import RLDS
from rlrec.formats.importing.source import Provenance, Request, absent, filled_template
from rlrec.formats.old_versions import OLD_RLDS_INFO_KEYS
from rlrec.formats.rlds import layout
from rlrec.formats.rlds.features import ESCAPED, IMAGE, STEPS, Leaf, leaves_of
from rlrec.formats.rlds.layout import FEATURES, INFO, METADATA
from rlrec.formats.rlds.records import Example, bytes_in, read_examples
from rlrec.values.columns import RESET_INFOS, SEEDS, SPLITS, Block, Column

_NOTHING = memoryview(b"")


class _Shard(NamedTuple):
    path: Path
    split: str
    episodes: int


def version_folders(path: str) -> list[Path]:
    """Returns `[path]` if that is a TensorFlow Datasets folder, or else the versions inside it."""
    if os.path.isfile(f"{path}/{FEATURES}"):
        return [Path(path)]
    return sorted(each.parent for each in Path(path).glob(f"[0-9]*.*.*/{FEATURES}"))


@contextlib.contextmanager
def open_tfds(request: Request) -> Iterator[ArrayFile]:
    folder, *others = folders = version_folders(request.path)
    if others:
        raise RlrecError(f"{request.name} holds several versions. Give one: {listed(folders)}.")
    if not (folder / INFO).is_file():
        raise RlrecError(f"{request.name} has no {INFO}. Put it beside {FEATURES}.")
    info = json.loads((folder / INFO).read_bytes())
    leaves = dict(leaves_of(json.loads((folder / FEATURES).read_bytes())))
    if not any(name.startswith(STEPS) for name in leaves):
        raise RlrecError(f"{request.name} has no feature `steps`, so it is not an RLDS dataset.")
    shards = _shards(folder, info, request)

    with contextlib.ExitStack() as stack:
        survey = _Survey(leaves, request.scratch, stack)
        for example in _examples(shards):
            survey.add(example)
        if not sum(survey.lengths):
            raise RlrecError(f"{request.name} holds no steps that can be read.")
        arrays = stack.enter_context(copied(lambda: survey.blocks(shards), request))
        arrays |= {name: Array(rows) for name, rows in survey.encoded.items()}
        leaves = {name: leaf for name, leaf in survey.leaves.items() if name in arrays}
        steps = {n.removeprefix(STEPS): arrays[n] for n in leaves if n.startswith(STEPS)}
        file = ArrayFile(request.name, "TFRecord", steps, RLDS)
        file.cuts, file.kept = np.cumsum(survey.lengths), Provenance(meta=_meta(folder, info))
        file.unread = {name.removeprefix(STEPS): why for name, why in survey.unread.items()}
        file.attributes = _own_notes(folder, info)
        paths = {n: _episode_path(file, n, leaves) for n in leaves if not n.startswith(STEPS)}
        for name, path in paths.items():
            file.add_episode_column(path, name, arrays[name])
        splits = np.repeat([each.split for each in shards], [each.episodes for each in shards])
        for name in dict.fromkeys(each.split for each in shards if each.episodes):
            file.episodes[f"{SPLITS}/{escape(name)}"] = Array(splits == name)
        entries = {name: layout.leaf_entry(leaf, paths.get(name)) for name, leaf in leaves.items()}
        types = {  # these two are the only ones whose columns can have another type
            name: [leaf.dtype, list(leaf.shape)]
            for name in ("action", layout.REWARD)
            if (leaf := leaves.get(STEPS + name))
        }
        file.details = {layout.LEAVES: entries, TYPES: types}
        yield file


class _Survey:
    """A first pass over an RLDS dataset's episodes, to find their lengths and readable features.

    Images and compressed tensors are set aside in `encoded`, to be decoded only when they are read.
    """

    def __init__(self, leaves: dict[str, Leaf], scratch: str, stack: contextlib.ExitStack) -> None:
        self._scratch, self._stack = scratch, stack
        self.unread = {name: flaw for name, leaf in leaves.items() if (flaw := leaf.flaw)}
        self.leaves = {name: leaf for name, leaf in leaves.items() if name not in self.unread}
        self.lengths: list[int] = []
        self.encoded: dict[str, EncodedRows] = {}
        self._first_rows: dict[str, Column] = {}
        self._sizes: dict[str, tuple[int, int] | None] = {}

    def add(self, example: Example) -> None:
        """Notes an episode's length, and drops any feature that it shows to be unreadable."""
        counts = {
            name: leaf.row_count(example.get(name, _NOTHING)) for name, leaf in self.leaves.items()
        }
        of_steps = Counter(count for name, count in counts.items() if name.startswith(STEPS))
        self.lengths.append(int(max(of_steps, key=lambda n: (of_steps[n], n), default=0)))
        for name, count in counts.items():
            flaw = None
            if name.startswith(STEPS) and count != self.lengths[-1]:
                flaw = "has no value for some steps"
            elif not name.startswith(STEPS) and count not in (0, 1):
                flaw = "has not the shape that features.json states"
            elif count:
                flaw = self._look_at(name, example[name])
            if flaw:
                self.unread[name] = f"{flaw}, as in episode {len(self.lengths) - 1:,}"
                del self.leaves[name]
                self.encoded.pop(name, None)

    def _look_at(self, name: str, feature: memoryview) -> str | None:
        """Checks one episode's values of a feature, and returns why it is unreadable, or None.

        It also detects strings that are images or not UTF-8, and sets encoded rows aside.
        """
        leaf = self.leaves[name]
        if leaf.is_text and name not in self._first_rows and is_image_file(next(bytes_in(feature))):
            leaf = leaf._replace(encoding=IMAGE)
        elif leaf.is_text and not all(map(_is_text, bytes_in(feature))):
            leaf = leaf._replace(encoding=ESCAPED)
        self.leaves[name] = leaf
        for size in map(image_size, bytes_in(feature)) if leaf.encoding == IMAGE else ():
            if size is None:
                return "has images that are empty, or neither JPEG nor PNG"
            if size != self._sizes.setdefault(name, size):
                return "has images of several sizes"
        if name not in self._first_rows:
            self._first_rows[name] = Column(next(leaf.rows(feature))[:1].copy())
        if leaf.encoding in (IMAGE, "zlib") and name.startswith(STEPS):  # decoded only when read
            if name not in self.encoded:
                self.encoded[name] = EncodedRows(self._scratch, self._stack, leaf.decode)
            self.encoded[name].add(bytes_in(feature))
        return None

    def blocks(self, shards: list[_Shard]) -> Iterator[Block]:
        """Yields the rows of the features that are not set aside, one feature at a time."""
        names = [name for name in self.leaves if name in self._first_rows.keys() - self.encoded]
        for example in _examples(shards):
            block: Block = {}
            for name in names:
                leaf, feature = self.leaves[name], example.get(name, _NOTHING)
                if next(bytes_in(feature), None) is not None:
                    for rows in leaf.rows(feature):
                        if name in block:
                            yield block
                            block = {}
                        block[name] = Column(rows)
                if name not in block and not name.startswith(STEPS):
                    block[name] = absent(self._first_rows[name], 1)
            yield block


def _is_text(content: memoryview) -> bool:
    try:
        return "\0" not in str(content, "utf-8")
    except UnicodeDecodeError:
        return False


def _episode_path(file: ArrayFile, name: str, leaves: dict[str, Leaf]) -> str:
    """Returns the column for a per-episode feature: the seeds, or else a reset info.

    The prefix `episode_metadata/` is dropped, unless the name would then clash with another.
    """
    key = name.removeprefix("episode_metadata/")
    if key != name and leaves.keys() & {key, STEPS + key, f"{STEPS}info/{key}"}:
        key = name
    elif (key, *leaves[name][:2]) == ("seed", "int64", ()):
        return SEEDS
    elif leaves.keys() & {STEPS + key, f"{STEPS}info/{key}"}:
        key = f"episode/{name}"
    return f"{RESET_INFOS}/{file.as_path(key)}"


def _meta(folder: Path, info: JsonObject) -> JsonObject:
    meta = {name: info[name] for name in ("description", "citation") if info.get(name)}
    if licence := info.get("redistributionInfo", {}).get("license"):
        meta["license"] = licence
    notes = json.loads((folder / METADATA).read_bytes()) if (folder / METADATA).is_file() else {}
    return {**meta, **to_plain(notes)}


def _own_notes(folder: Path, info: JsonObject) -> JsonObject:
    """Returns the notes that rlrec's export left, or else whether rlrec 0.2 wrote it."""
    if (folder / layout.OWN_NOTES).is_file():
        notes = json.loads((folder / layout.OWN_NOTES).read_bytes())
        return {layout.OWN_NOTES: layout.OwnNotes(**notes)}
    return {layout.OLD_EXPORT: list(info) == OLD_RLDS_INFO_KEYS and (folder / METADATA).is_file()}


def _shards(folder: Path, info: JsonObject, request: Request) -> list[_Shard]:
    """Returns the files of the split that the user chose, or else those of every split."""
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise RlrecError(f"{request.name} is stored as {kind}. Write it again as tfrecord.")
    splits = {split["name"]: split for split in info.get("splits", ())}
    if splits and request.split not in (None, *splits):
        raise UsageError(
            f"{request.name} has no split {request.split!r}. It has {listed(splits)}. "
            "Check --split."
        )
    shards = []
    for name in (each for each in splits if request.split in (None, each)):
        counts = list(map(int, splits[name].get("shardLengths", ())))
        template = splits[name].get("filepathTemplate") or layout.SHARD_NAMES
        digits = max(5, len(str(len(counts))))
        for index, count in enumerate(counts):
            fields = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": kind}
            fields |= {
                "SHARD_INDEX": f"{index:0{digits}}",
                "NUM_SHARDS": f"{len(counts):0{digits}}",
            }
            fields["SHARD_X_OF_Y"] = "{SHARD_INDEX}-of-{NUM_SHARDS}".format_map(fields)
            file = filled_template(template, f"{request.name}'s {INFO}", **fields)
            if os.path.basename(file) != file or not (folder / file).is_file():
                others = [f"--split {shlex.quote(each)}" for each in splits if each != name]
                way_out = f", or take another alone, as with {others[0]}" if others else ""
                raise RlrecError(f"{request.name} lacks {file}. Download all of `{name}`{way_out}.")
            shards.append(_Shard(folder / file, name, count))
    if not any(each.episodes for each in shards):
        raise RlrecError(f"{request.name} holds no steps.")
    return shards


def _examples(shards: list[_Shard]) -> Iterator[Example]:
    """Yields the episodes of all shards, and raises if a shard has not the stated number."""
    for path, _, stated in shards:
        count = 0
        for example in read_examples(str(path)):
            count += 1
            yield example
        if count != stated:
            raise DamagedError(f"{path} has {count:,} of its {stated:,} episodes. Copy it again.")
