"""The names that the export and the import of RLDS agree on."""

from typing import NamedTuple

from rlrec.base.types import JsonObject
from rlrec.formats.exchange import PROVENANCE
from rlrec.formats.rlds.features import Leaf
from rlrec.values.columns import SPARE_ROW

INFO, FEATURES, METADATA = "dataset_info.json", "features.json", "metadata.json"
OWN_NOTES = f"{PROVENANCE}.json"
"""The file in which an export says what its last rows are, as the fields of `OwnNotes`."""
OLD_EXPORT = "is_old_export"
"""The attribute of an opened folder that is true if rlrec 0.2 wrote the folder."""
SHARD_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
IS_FIRST, IS_LAST, IS_TERMINAL = FLAGS = "is_first", "is_last", "is_terminal"
REWARD, DISCOUNT, INSTRUCTION = "reward", "discount", "language_instruction"
EPISODE_ID, SEED = "episode_metadata/episode_id", "episode_metadata/seed"
FINAL_INSTRUCTION = f"{SPARE_ROW}/instruction"

LEAVES, DISCOUNTS, INSTRUCTION_FEATURE = "leaves", "discounts", "instruction"
"""The keys of an origin's details: its features, its rule of discounts, its task feature's name."""
USUAL_DISCOUNTS = {"terminated": [0, 0], "truncated": [1, 0]}
"""Maps how an episode ends to the RLDS discounts of its last step and of its final row."""
_DOCUMENTATION = ("description", "valueRange")


class OwnNotes(NamedTuple):
    """What rlrec's RLDS export says of its rows, so that an import need not guess."""

    has_final_rows: bool
    with_actions: tuple[str, ...] = ()
    """The further features that belong to their row's action, and not to its observation."""


def leaf_entry(leaf: Leaf, column: str | None) -> JsonObject:
    """Returns an imported feature as JSON. `column` is its path here, or None for a step's feature.

    An export of concatenated imports keeps only the keys whose values are equal in all of them.
    The whole type is under one key, so that it is kept or dropped as a whole.
    """
    described = dict(leaf.described)
    doc = {key: described.pop(key) for key in _DOCUMENTATION if key in described}
    kind = [leaf.dtype, list(leaf.shape), leaf.encoding, described]
    return {"column": column, "type": kind, "doc": doc}


def leaf_of(entry: JsonObject) -> Leaf:
    """Returns the feature that `leaf_entry` wrote as JSON."""
    dtype, shape, encoding, described = entry["type"]
    return Leaf(dtype, tuple(shape), encoding, described | entry["doc"])
