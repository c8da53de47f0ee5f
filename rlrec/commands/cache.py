"""`list_cache` and `clear_cache`, for the copies of datasets that the samplers keep on disk."""

import os
from collections import defaultdict

from rlrec.base.cache import cache_folder
from rlrec.base.errors import RlrecError
from rlrec.base.types import PathLike
from rlrec.commands.results import CacheSummary
from rlrec.datasets.sampling.cache import cached_files, delete, label_of


def list_cache(folder: PathLike | None = None) -> CacheSummary:
    """Lists the uncompressed copies of datasets that the minibatch samplers have cached.

    Args:
        folder: The cache's folder. By default $RLREC_CACHE, or else ~/.cache/rlrec.

    Returns:
        A dict with the cache's `path`, its total `bytes`, and its `datasets`, largest first.
    """
    root = cache_folder(folder)
    if folder and not root.is_dir():
        raise RlrecError(
            f"There is no folder {folder}. Give the one that a sampler's cache= names."
        )
    sizes: dict[str | None, list[int]] = defaultdict(list)
    for file in cached_files(root):
        label = label_of(file)
        dataset = os.fsdecode(label.read_bytes()) if label.exists() else None
        sizes[dataset].append(file.stat().st_size)
    return {
        "path": str(root),
        "datasets": [
            {"dataset": name, "files": len(sizes[name]), "bytes": sum(sizes[name])}
            for name in sorted(sizes, key=lambda name: -sum(sizes[name]))
        ],
        "bytes": sum(map(sum, sizes.values())),
    }


def clear_cache(folder: PathLike | None = None) -> CacheSummary:
    """Deletes the samplers' cached copies of datasets. A sampler makes them again when needed.

    Args:
        folder: The cache's folder. By default $RLREC_CACHE, or else ~/.cache/rlrec.

    Returns:
        The dict that `list_cache` gave just before the files were deleted.
    """
    summary = list_cache(folder)
    for file in cached_files(cache_folder(folder)):
        delete(file)
    return summary
