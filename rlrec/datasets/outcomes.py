"""How each episode ended, and whether it succeeded."""

import numpy as np

from rlrec.datasets.view import View
from rlrec.values.columns import (
    AGENTS,
    INFOS,
    RETURNS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
    UNFINISHED,
    Block,
    Column,
    Schema,
    paths_under,
)
from rlrec.values.schema import presence

# As their communities do, `is_success` is read at an episode's last step and `success` at any.
SUCCESS_AT_END, SUCCESS_EVER = "infos/is_success", "infos/success"


class Outcomes:
    """Whether each episode terminated, was truncated and succeeded, gathered from its steps.

    Success comes from the info `is_success` or `success`. Where only each agent's own info reports
    it, `update` does not find it, and `Outcomes.of` does.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self.terminated, self.truncated, self.succeeded = np.zeros((3, len(view)), bool)
        self._common_path = _success_path(view.schema, INFOS)
        self._agents_paths = {} if self._common_path else _agents_success_paths(view.schema)
        self.agents_report_success = any(self._agents_paths.values())
        self.success_path = next(
            filter(None, [self._common_path, *self._agents_paths.values()]), None
        )
        """A column that reports success, or None if there is none."""

    @classmethod
    def of(cls, view: View) -> "Outcomes":
        """Reads a view's steps, and returns the outcomes of all its episodes."""
        outcomes = cls(view)
        paths = [TERMINATEDS, TRUNCATEDS, *filter(None, [outcomes._common_path])]
        for first, block in view.step_blocks(paths):
            outcomes.update(first, block)
        if outcomes.agents_report_success:
            outcomes.succeeded = _all_agents_succeeded(view, outcomes._agents_paths)
        return outcomes

    def update(self, first: int, block: Block) -> None:
        """Takes the outcomes from a block of steps whose first row is `first`."""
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
        """Returns how many episodes ended in each way, and how many succeeded, for the manifest.

        The count of successes is None unless the top level of the info reports success.
        """
        unfinished = self._view.column(UNFINISHED).values
        terminated, truncated = self.terminated & ~unfinished, self.truncated & ~unfinished
        is_counted = episodes_in_statistics(unfinished)
        return {
            "terminated": int((terminated & ~truncated).sum()),
            "truncated": int((truncated & ~terminated).sum()),
            "both": int((terminated & truncated).sum()),
            "unfinished": int(unfinished.sum()),
            "succeeded": int(self.succeeded[is_counted].sum()) if self._common_path else None,
        }


def _success_path(schema: Schema, root: str) -> str | None:
    """Returns the `is_success` or `success` column directly under `root`, or None."""
    paths = (root + each.removeprefix(INFOS) for each in (SUCCESS_AT_END, SUCCESS_EVER))
    return next((p for p in paths if p in schema and schema[p].shape in ((), (1,))), None)


def _agents_success_paths(schema: Schema) -> dict[str, str | None]:
    """Maps each agent's name to the column that reports its success, or to None."""
    names = dict.fromkeys(path.split("/")[1] for path in paths_under(schema, AGENTS))
    return {name: _success_path(schema, f"{INFOS}/{name}") for name in names}


def _all_agents_succeeded(view: View, paths: dict[str, str | None]) -> np.ndarray:
    """Returns for each episode whether every agent that took part in it succeeded.

    `paths` has each agent's success column. The last value of `is_success` counts, and `success`
    counts at any step.
    """
    took_part, succeeded = np.zeros((2, len(paths), len(view)), bool)
    rewards = [f"{AGENTS}/{name}/{REWARDS}" for name in paths]
    for first, block in view.step_blocks([*rewards, *filter(None, paths.values())]):
        episodes = view.episodes_at(first + np.arange(len(block[rewards[0]].values)))
        for agent, path in enumerate(paths.values()):
            took_part[agent, episodes[presence(block[rewards[agent]])]] = True
            if path and path.endswith(SUCCESS_AT_END.removeprefix(INFOS)):
                reported = np.flatnonzero(presence(block[path]))
                lasts = reported[np.diff(episodes[reported], append=-1) != 0]
                succeeded[agent, episodes[lasts]] = is_true(block[path])[lasts]
            elif path:
                succeeded[agent, episodes[is_true(block[path])]] = True
    return np.asarray((succeeded | ~took_part).all(axis=0) & took_part.any(axis=0))


def is_true(column: Column) -> np.ndarray:
    """Flags each row of a column of flags or numbers that is present and true."""
    if column.is_json:  # as when the key is None until the last step
        return np.isin(column.values, ["true", "1", "1.0"])
    return np.asarray((column.values.reshape(-1) > 0) & presence(column))


def episodes_in_statistics(unfinished: np.ndarray) -> np.ndarray:
    """Flags the episodes that statistics cover: the finished ones, or all if none is finished."""
    return unfinished if unfinished.all() else ~unfinished


def summed_returns(view: View) -> np.ndarray:
    """Returns one number for each episode: its return, or the sum of a vector return."""
    return np.asarray(view.column(RETURNS).values.reshape(len(view), -1).sum(axis=1))
