"""Writing a dataset that is made of others."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.progress import Progress
from rlrec.datasets.contents import Contents, load, unwritten
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.view import View
from rlrec.values.columns import SOURCES
from rlrec.writing.output import Output
from rlrec.writing.writer import write_dataset

MAX_THREADS = 4


def write_derived(
    contents: Contents,
    history: Sequence[dict[str, Any]],
    output: Output,
    compression: str,
    progress: Progress,
) -> Dataset:
    manifest = replace(unwritten(contents.manifest, contents.view), run=None, history=list(history))
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    write_dataset(Contents(contents.view, manifest), output, compression, threads, progress)
    return Dataset(load(str(output.name)))


def without_unused_sources(contents: Contents) -> Contents:
    sources = contents.manifest.sources
    used = np.bincount(contents.view.column(SOURCES).values, minlength=len(sources)) > 0
    if used.all():
        return contents
    view = View.joined([contents.view], [np.cumsum(used) - 1])
    kept = [source for source, is_used in zip(sources, used) if is_used]
    return replace(contents, view=view, manifest=replace(contents.manifest, sources=kept))
