"""The checks of `verify` that need nothing but the dataset itself."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from rlrec.base.errors import DamagedError
from rlrec.base.types import Progress
from rlrec.base.wording import counted
from rlrec.datasets.checksums import ColumnChecksum, digest_of
from rlrec.datasets.contents import Contents
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.view import View
from rlrec.values import columns
from rlrec.values.anomalies import AnomalyFinder
from rlrec.values.columns import is_episode_path, paths_under
from rlrec.values.schema import presence
from rlrec.values.spaces import ARRAY_SPACES, space_leaves

_SCALAR_DTYPES = {
    columns.TERMINATEDS: "bool",
    columns.TRUNCATEDS: "bool",
    columns.LENGTHS: "int64",
    columns.SEEDS: "int64",
    columns.UNFINISHED: "bool",
    columns.SOURCES: "int",
    columns.LOG_PROBS: "float32",
    columns.VALUES: "float32",
    columns.FINAL_VALUES: "float32",
    columns.RESET_OPTIONS: columns.JSON,
    columns.NUMBERS: "int64",
    columns.TASKS: columns.TEXT,
    columns.STEP_TASKS: columns.TEXT,
    columns.BRANCH_EPISODES: "int64",
    columns.BRANCH_STEPS: "int64",
    columns.LEAD_INS: columns.JSON,
    columns.TRIMMED_ACTIONS: columns.JSON,
    **dict.fromkeys(columns.TRIMMED_STEPS, "int64"),
}
_OPTIONAL_COLUMNS = (
    columns.LOG_PROBS,
    columns.VALUES,
    columns.FINAL_VALUES,
    columns.RESET_OPTIONS,
    columns.NUMBERS,
    columns.TASKS,
    columns.STEP_TASKS,
    columns.BRANCH_EPISODES,
    columns.BRANCH_STEPS,
    columns.LEAD_INS,
    columns.TRIMMED_ACTIONS,
    *columns.TRIMMED_STEPS,
)
_MAY_HAVE_ABSENT_ROWS = (
    *columns.FREE_ROOTS, *_OPTIONAL_COLUMNS, columns.REWARDS, columns.SEEDS,
    columns.FINAL_OBSERVATIONS, columns.SPLITS,
)  # fmt: skip


def _describe_row(view: View, path: str, row: int) -> str:
    """Names the episode that a row of a column is in, and for a step column also the step."""
    if is_episode_path(path):
        return f"episode {row}"
    return "episode {}, step {}".format(*view.locate(row))


def layout_problems(contents: Contents) -> Iterator[str]:
    """Yields a sentence for each column that is missing, unexpected or of the wrong type."""
    schema = contents.view.schema
    leaves = space_leaves(contents.observation_space, contents.action_space)
    reward_shape = schema[columns.REWARDS].shape[:1] if columns.REWARDS in schema else ()
    expected: dict[str, tuple[str, tuple[int, ...]]]
    expected = {path: (dtype, ()) for path, dtype in _SCALAR_DTYPES.items()}
    expected[columns.REWARDS] = expected[columns.RETURNS] = "float64", reward_shape
    expected |= dict.fromkeys(paths_under(schema, columns.SPLITS), ("bool", ()))
    for path in [*leaves, *expected]:
        if path not in schema and path not in _OPTIONAL_COLUMNS:
            yield f"The column {path} is missing."
    maskable, spaceless = list(_MAY_HAVE_ABSENT_ROWS), list(columns.FREE_ROOTS)
    if contents.agents:
        maskable += [columns.OBSERVATIONS, columns.ACTIONS, columns.AGENTS]
        spaceless.append(columns.AGENTS)
    for path, found in schema.items():
        if found.masked and not paths_under([path], *maskable):
            yield f"{path} has absent rows, which the format does not allow there."
        if path in expected:
            dtype, shape = expected[path]
            if not found.dtype.startswith(dtype) or found.shape != shape:
                yield f"A row of {path} is {found.dtype} {found.shape}, not {dtype} {shape}."
        elif isinstance(leaf := leaves.get(path), ARRAY_SPACES):
            if found.is_text or found.shape != leaf.shape:
                yield f"A row of {path} is {found.dtype} {found.shape}, but its space is {leaf}."
        elif leaf is None and not paths_under([path], *spaceless):
            yield f"The column {path} belongs neither to the format nor to a space."


class ColumnScan:
    """The result of reading every column once, which happens when the scan is made.

    `damage` has a sentence for each corrupt column, and `anomalies` one for each kind of bad value.
    """

    def __init__(self, contents: Contents, progress: Progress) -> None:
        self.damage: list[str] = []
        self.anomalies: list[str] = []
        self.readable = True
        self.digest: str | None = None
        """The digest of the rows as they were read, or None if some could not be read."""
        self._view, self._progress = contents.view, progress
        self._finder = AnomalyFinder(contents.observation_space, contents.action_space)
        schema = self._view.schema
        self._done, self._total = 0, sum(map(self._rows, schema))

        checksums = {}
        for path in schema:  # one at a time, so that damage to one does not hide the next
            try:
                checksums[path] = self._scan(path)
            except DamagedError as error:
                self.damage.append(str(error))
                self.readable = False
        stated = contents.manifest
        for path in filter(stated.columns.__contains__, checksums):
            for name in checksums[path].mismatches(stated.columns[path], path):
                self.damage.append(f"{name} fails its checksum: it was changed after writing.")
        if self.readable:
            entries = {path: checksum.entry() for path, checksum in checksums.items()}
            self.digest = digest_of(entries) if stated.digest else contents.digest
            if stated.digest not in (None, self.digest):
                self.damage.append(
                    f"The transitions have the digest {self.digest}, but the manifest says "
                    f"{stated.digest}."
                )

    def _rows(self, path: str) -> int:
        """Returns a column's number of rows: one for each episode or for each step."""
        return len(self._view) if is_episode_path(path) else self._view.steps

    def _scan(self, path: str) -> ColumnChecksum:
        """Reads one column, notes its NaNs and values out of bounds, and returns its checksum."""
        checksum = ColumnChecksum(self._view.schema[path])
        counts: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        for first, block in self._view.blocks([path]):
            values = block[path].values
            checksum.update(block[path])
            for anomaly in self._finder.find(block):
                counts[anomaly.problem] += len(anomaly.rows)
                row = int(anomaly.rows[0])
                where = _describe_row(self._view, path, first + row)
                value = self._finder.describe(anomaly, block[path])
                firsts.setdefault(anomaly.problem, f"{where}: {value}")
            self._done += len(values)
            self._progress("rows checked", self._done, self._total)
        for problem, count in counts.items():
            self.anomalies.append(
                f"{path} {problem} in {counted(count, 'row')}, first at {firsts[problem]}."
            )
        return checksum


def invariant_problems(contents: Contents) -> Iterator[str]:
    """Yields a sentence for each way in which the columns contradict each other or the manifest."""
    view, manifest = contents.view, contents.manifest
    outcomes, early = Outcomes(view), None
    sums = np.zeros((len(view), *view.schema[columns.REWARDS].shape))
    flags = (columns.TERMINATEDS, columns.TRUNCATEDS)
    paths = [columns.REWARDS, *flags, *filter(None, [outcomes.success_path])]
    for first, block in view.step_blocks(paths):
        outcomes.update(first, block)
        rewards = block[columns.REWARDS].values
        rows = first + np.arange(len(rewards))
        episodes = view.episodes_at(rows)
        with np.errstate(all="ignore"):
            np.add.at(sums, episodes, rewards)
        for path in flags:
            misplaced = rows[block[path].values & (rows + 1 != view.offsets[episodes + 1])]
            if len(misplaced) and early is None:
                early = f"{path} is set at {_describe_row(view, path, int(misplaced[0]))}"
    if early:
        yield f"{early}, before the episode's last step."

    returns, sources = view.column(columns.RETURNS).values, view.column(columns.SOURCES).values
    is_close = np.isclose(returns, sums, rtol=1e-12, atol=0, equal_nan=True)
    right_sums = is_close.reshape(len(view), -1).all(axis=1)
    ended = outcomes.terminated | outcomes.truncated
    wrong = {
        "The last step has neither terminateds nor truncateds set": ~ended,
        f"{columns.RETURNS} is not the sum of the rewards": ~right_sums,
        f"{columns.SOURCES} names no source": (sources < 0) | (sources >= len(manifest.sources)),
        f"{columns.UNFINISHED} is set without a truncation": (
            view.column(columns.UNFINISHED).values & ~outcomes.truncated
        ),
    }
    if manifest.run is not None and columns.LEAD_INS not in view.schema:  # branches share seeds
        wrong[f"{columns.SEEDS} repeats an earlier seed of the run"] = _repeated_seeds(view)
    for problem, where in wrong.items():
        if where.any():
            count = counted(int(where.sum()), "episode")
            yield f"{problem} in {count}, first in episode {where.argmax()}."
    if manifest.outcomes and manifest.outcomes != (found := outcomes.counts()):
        yield f"The manifest counts the outcomes {manifest.outcomes}, but the steps give {found}."


def _repeated_seeds(view: View) -> np.ndarray:
    """Returns for each episode whether an earlier episode has the same seed."""
    seeds = view.column(columns.SEEDS)
    repeated = presence(seeds).copy()
    seeded = np.flatnonzero(repeated)
    repeated[seeded[np.unique(seeds.values[seeded], return_index=True)[1]]] = False
    return repeated
