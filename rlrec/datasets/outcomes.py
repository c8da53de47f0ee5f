"""How each episode ended, and whether it succeeded."""

import numpy as np

from rlrec.datasets.view import View
from rlrec.values.columns import TERMINATEDS, TRUNCATEDS, UNFINISHED, Block, Column
from rlrec.values.schema import presence

# Each key as its own community reads it: at an episode's last step, and at any step.
SUCCESS_AT_END, SUCCESS_EVER = "infos/is_success", "infos/success"


class Outcomes:
    """A flag of each kind for each episode, gathered from blocks of steps."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.terminated, self.truncated, self.succeeded = np.zeros((3, len(view)), bool)
        self.success_path = next(
            (
                path
                for path in (SUCCESS_AT_END, SUCCESS_EVER)
                if path in view.schema and view.schema[path].shape in ((), (1,))
            ),
            None,
        )

    @classmethod
    def of(cls, view: View) -> "Outcomes":
        outcomes = cls(view)
        paths = [TERMINATEDS, TRUNCATEDS, *filter(None, [outcomes.success_path])]
        for first, block in view.step_blocks(paths):
            outcomes.update(first, block)
        return outcomes

    def update(self, first: int, block: Block) -> None:
        ends = self._view.offsets[1:]
        stop = first + len(block[TERMINATEDS].values)
        ending = slice(*ends.searchsorted((first, stop), "right"))
        last_rows = ends[ending] - 1 - first
        self.terminated[ending] = block[TERMINATEDS].values[last_rows]
        self.truncated[ending] = block[TRUNCATEDS].values[last_rows]
        if self.success_path == SUCCESS_AT_END:
            self.succeeded[ending] = is_true(block[SUCCESS_AT_END])[last_rows]
        elif self.success_path == SUCCESS_EVER:
            rows = first + np.flatnonzero(is_true(block[SUCCESS_EVER]))
            self.succeeded[ends.searchsorted(rows, "right")] = True

    def counts(self) -> dict[str, int | None]:
        """For the manifest. Each episode counts as one of the first four."""
        unfinished = self._view.column(UNFINISHED).values
        terminated, truncated = self.terminated & ~unfinished, self.truncated & ~unfinished
        counted = counted_episodes(unfinished)
        return {
            "terminated": int((terminated & ~truncated).sum()),
            "truncated": int((truncated & ~terminated).sum()),
            "both": int((terminated & truncated).sum()),
            "unfinished": int(unfinished.sum()),
            "succeeded": int(self.succeeded[counted].sum()) if self.success_path else None,
        }


def is_true(column: Column) -> np.ndarray:
    if column.is_json:  # as when the key is None until the last step
        return np.isin(column.values, ["true", "1", "1.0"])
    return (column.values.reshape(-1) > 0) & presence(column)


def counted_episodes(unfinished: np.ndarray) -> np.ndarray:
    """Those that statistics cover: the finished ones, unless there are none."""
    return unfinished if unfinished.all() else ~unfinished
