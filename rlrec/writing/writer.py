"""Writing a view of episodes as a dataset."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from rlrec.base.keys import stored_names
from rlrec.base.progress import Progress, silent
from rlrec.datasets.checksums import ColumnChecksum, digest_of
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import ATTRIBUTE, FORMAT_VERSION, mask_name
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.outcomes import Outcomes
from rlrec.stores.chunks import ChunkWriter
from rlrec.stores.kinds import open_writer
from rlrec.stores.store import ArraySpec
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import REWARDS, is_episode_path
from rlrec.values.schema import presence
from rlrec.writing.output import Output


def write_dataset(
    contents: Contents,
    output: Output,
    compression: str,
    threads: int = 1,
    progress: Progress = silent,
) -> None:
    """Write and publish `contents`, in memory that does not depend on its size."""
    view, text_sizes = narrowest_dtypes(
        contents.view, contents.observation_space, contents.action_space
    )
    schema, names = view.schema, stored_names(view.schema)
    checksums = {path: ColumnChecksum(column_type) for path, column_type in schema.items()}
    finder = AnomalyFinder(contents.observation_space, contents.action_space)
    anomalies: dict[str, Counter[str]] = defaultdict(Counter)
    outcomes = Outcomes(view)

    with ChunkWriter(open_writer(output.building, compression, output.scratch), threads) as writer:
        for path, column_type in schema.items():
            rows = len(view) if is_episode_path(path) else view.steps
            shape, dtype = (rows, *column_type.shape), column_type.numpy_dtype
            writer.create(names[path], ArraySpec(shape, dtype, *text_sizes.get(path, ())))
            if column_type.masked:
                writer.create(mask_name(names[path]), ArraySpec((rows,), np.dtype(bool)))

        for first, block in view.blocks(list(schema)):
            for path, column in block.items():
                writer.append(names[path], column.values)
                if schema[path].masked:
                    writer.append(mask_name(names[path]), presence(column))
                checksums[path].update(column)
            for anomaly in finder.find(block):
                anomalies[anomaly.kind][anomaly.path] += len(anomaly.rows)
            if REWARDS in block:
                outcomes.update(first, block)
                progress("steps written", first + len(block[REWARDS].values), view.steps)

        columns = {path: checksum.entry() for path, checksum in checksums.items()}
        for path, entry in columns.items():
            if names[path] != path:
                entry["name"] = names[path]
        manifest = replace(
            contents.manifest,
            format_version=FORMAT_VERSION,
            episodes=len(view),
            steps=view.steps,
            digest=digest_of(columns),
            compression=compression,
            outcomes=outcomes.counts(),
            anomalies=dict(anomalies),
            columns=columns,
        )
        writer.finish({ATTRIBUTE: manifest.to_text()})
    view.release()
    output.publish()
