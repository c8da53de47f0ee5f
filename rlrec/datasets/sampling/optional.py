"""The columns that a sample has only if they are asked for: infos, and the policy's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrec.base.checks import check_flag
from rlrec.base.errors import UsageError, suggest
from rlrec.datasets.contents import Contents
from rlrec.datasets.sampling.arrays import Arrays, take
from rlrec.datasets.sampling.batches import Batch
from rlrec.values.columns import EXTRAS, INFOS, LOG_PROBS, RESET_INFOS, VALUES, paths_under

Paths = tuple[str, ...]


@dataclass(frozen=True)
class OptionalColumns:
    log_probs: bool
    values: bool
    extras: Sequence[str]
    infos: Sequence[str]

    def __post_init__(self) -> None:
        check_flag(LOG_PROBS, self.log_probs)
        check_flag(VALUES, self.values)

    def _wanted(self) -> dict[tuple[str, str | None], Paths]:
        """The arguments of `Arrays.load`, by a name in the batch and a key under that."""
        roots = [root for root in (LOG_PROBS, VALUES) if getattr(self, root)]
        return {
            **{(root, None): (root,) for root in roots},
            **{(EXTRAS, key): (f"{EXTRAS}/{key}",) for key in self.extras},
            **{(INFOS, key): (f"{INFOS}/{key}", f"{RESET_INFOS}/{key}") for key in self.infos},
        }

    def columns(self, contents: Contents) -> list[Paths]:
        schema = contents.view.schema
        for (root, key), (path, *_) in self._wanted().items():
            if path not in schema:
                keys = [each.partition("/")[2] for each in paths_under(schema, root)]
                what = root if key is None else f"{root[:-1]} {key!r}"
                hint = f" It has {', '.join(keys[:20])}." if keys else ""
                raise UsageError(
                    f"{contents.place} has no {what}.{suggest(str(key), keys) or hint}"
                )
        return list(self._wanted().values())

    def prepare(self, arrays: Arrays) -> Callable[[Any, Any, Any], Batch] | None:
        """Gives a function of the samples' episodes and their first and last rows."""
        view, outputs, infos = arrays.view, dict[str, Any](), dict[str, Any]()
        for (root, key), paths in self._wanted().items():
            loaded = {root: arrays.load(*paths), f"has_{root}": arrays.presence(*paths)}
            for name, rows in loaded.items():
                if rows is not None:
                    group = infos if root == INFOS else outputs
                    group[name] = rows if key is None else group.get(name, {}) | {key: rows}

        def optional_at(episodes: np.ndarray, rows: np.ndarray, lasts: np.ndarray) -> Batch:
            # An observation's info came with the step before, or with the reset.
            before = np.where(rows > view.offsets[episodes], rows - 1, view.steps + episodes)
            following = {name.replace(INFOS, "next_infos"): each for name, each in infos.items()}
            return take(outputs, rows) | take(infos, before) | take(following, lasts)

        return optional_at if outputs or infos else None
