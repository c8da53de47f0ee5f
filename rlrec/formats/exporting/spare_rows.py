"""What an import set aside for an export to the same format, such as a row that is no step."""

import math
from typing import Any

from rlrec.datasets.provenance import changes_to
from rlrec.formats.exchange import SPARE_ROW
from rlrec.formats.exporting.aligned import own_path
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import ACTIONS, EXTRAS, REWARDS, Block
from rlrec.values.jsontext import from_json
from rlrec.values.schema import presence


def spare_column(job: Job, paths: list[str]) -> str | None:
    """Returns the column with the spare row of the array made of `paths`, if that still fits."""
    path, schema = own_path(paths[0]), job.view.schema
    spare, root = f"{SPARE_ROW}/{path.removeprefix(f'{EXTRAS}/')}", path.partition("/")[0]
    if paths[1:] or not job.origin or spare not in schema or schema[spare].is_text:
        return None
    is_changed = root in (ACTIONS, REWARDS) and changes_to(job.sources, root)
    sizes = {math.prod(schema[each].shape) for each in (path, spare)}
    return None if is_changed or len(sizes) > 1 else spare


def stored_value(row: Block, path: str) -> Any:
    """Returns the value of a column in an episode's row, or None if it has none."""
    if (column := row.get(path)) is None or not presence(column)[0]:
        return None
    return from_json(column.values[0]) if column.is_json else column.values[0]
