"""The episodes in a TensorFlow Datasets folder, as arrays with a row for each of RLDS's steps."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError
from rlrec.base.plain import to_plain
from rlrec.base.wording import listed
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.tables import copied
from rlrec.formats.importing.encoded import EncodedRows
from rlrec.formats.importing.layouts import RLDS
from rlrec.formats.importing.source import Provenance, Request
from rlrec.formats.rlds.export import FEATURES, INFO, METADATA, SHARD_NAMES
from rlrec.formats.rlds.features import Leaf, leaves_of
from rlrec.formats.rlds.records import bytes_in, read_examples
from rlrec.values.columns import RESET_INFOS, SEEDS, Block

_STEPS = "steps/"


def version_folders(path: str) -> list[Path]:
    """The folder itself, or those in it, since TensorFlow Datasets keeps one for each version."""
    if os.path.isfile(f"{path}/{FEATURES}"):
        return [Path(path)]
    return sorted(each.parent for each in Path(path).glob(f"[0-9]*.*.*/{FEATURES}"))


@contextlib.contextmanager
def open_tfds(request: Request) -> Iterator[ArrayFile]:
    folder, *others = folders = version_folders(request.path)
    if others:
        raise RlrecError(f"{request.name} holds several versions. Give one: {listed(folders)}.")
    info = json.loads((folder / INFO).read_bytes())
    leaves = dict(leaves_of(json.loads((folder / FEATURES).read_bytes())))
    if not any(name.startswith(_STEPS) for name in leaves):
        raise RlrecError(
            f"{request.name} has no feature `steps`, so it is not RLDS, or is from TensorFlow "
            "Datasets before 4.5. Write it again as RLDS."
        )
    unread = [name for name, leaf in leaves.items() if not leaf.is_readable]
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.is_readable}
    of_steps = {name: leaf for name, leaf in leaves.items() if name.startswith(_STEPS)}
    plain = {name: leaf for name, leaf in of_steps.items() if not leaf.is_encoded}
    shards = _shards(folder, info, request)

    def blocks() -> Iterator[Block]:
        for example in _examples(shards):
            yield {name: leaf.column(example[name]) for name, leaf in plain.items()}

    with contextlib.ExitStack() as stack:
        arrays = stack.enter_context(copied(blocks, request))
        encoded = {
            name: EncodedRows(request.scratch, stack, leaf.decode)
            for name, leaf in of_steps.items()
            if leaf.is_encoded
        }
        lengths, of_episodes = [], defaultdict(list)
        for example in _examples(shards):
            counted, leaf = next(iter(plain.items()))
            lengths.append(len(leaf.column(example[counted]).values))
            for name, rows in encoded.items():
                rows.add(bytes_in(example[name]))
            for name in leaves.keys() - of_steps.keys():
                of_episodes[name].append(leaves[name].column(example[name]).values)
        arrays |= {name: Array(rows) for name, rows in encoded.items()}
        file = ArrayFile(
            request.name, "TFRecord", {n.removeprefix(_STEPS): arrays[n] for n in of_steps}
        )
        file.layout, file.cuts = RLDS, np.cumsum(lengths)
        file.kept = Provenance(meta=_meta(folder, info))
        file.uses |= dict.fromkeys(
            unread, "not imported: its shape changes, or its kind is unknown"
        )
        for name in sorted(of_episodes):
            path = _episode_path(file, name, leaves[name])
            file.episodes[path], file.uses[name] = Array(np.concatenate(of_episodes[name])), path
        yield file


def _episode_path(file: ArrayFile, name: str, leaf: Leaf) -> str:
    key = name.removeprefix("episode_metadata/")
    return (
        SEEDS
        if (key, leaf) == ("seed", Leaf("int64", ()))
        else f"{RESET_INFOS}/{file.as_path(key)}"
    )


def _meta(folder: Path, info: dict[str, Any]) -> dict[str, Any]:
    meta = {name: info[name] for name in ("description", "citation") if info.get(name)}
    if licence := info.get("redistributionInfo", {}).get("license"):
        meta["license"] = licence
    notes = json.loads((folder / METADATA).read_bytes()) if (folder / METADATA).is_file() else {}
    return meta | to_plain(notes)


def _shards(folder: Path, info: dict[str, Any], request: Request) -> dict[Path, int]:
    """The split's files, and how many episodes each holds."""
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise RlrecError(f"{request.name} is stored as {kind}. Write it again as tfrecord.")
    splits = {split["name"]: split for split in info.get("splits", ())}
    if not splits:
        raise RlrecError(f"{request.name} holds no steps.")
    name = next(iter(splits)) if request.split is None and len(splits) == 1 else request.split
    if name not in splits:
        raise UsageError(
            f"{request.name} has the splits {listed(splits)}. Choose one with --split."
        )
    counts = list(map(int, splits[name].get("shardLengths", ())))
    shards = {}
    for index, count in enumerate(counts):
        fields = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": kind}
        fields |= {"SHARD_INDEX": f"{index:05d}", "NUM_SHARDS": f"{len(counts):05d}"}
        fields["SHARD_X_OF_Y"] = "{SHARD_INDEX}-of-{NUM_SHARDS}".format_map(fields)
        template = splits[name].get("filepathTemplate") or SHARD_NAMES
        file = template.format_map(fields)
        if os.path.basename(file) != file or not (folder / file).is_file():
            raise DamagedError(f"{request.name} lacks {file}. Download the whole split.")
        shards[folder / file] = count
    if not any(counts):
        raise RlrecError(f"{request.name} holds no steps.")
    return shards


def _examples(shards: dict[Path, int]) -> Iterator[dict[str, memoryview]]:
    for path, stated in shards.items():
        count = 0
        for count, example in enumerate(read_examples(str(path)), 1):  # noqa: B007
            yield example
        if count != stated:
            raise DamagedError(f"{path} has {count:,} of its {stated:,} episodes. Copy it again.")
