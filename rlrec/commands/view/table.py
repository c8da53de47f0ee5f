"""The table of episodes: its columns, and how they are filtered, sorted and counted in bins."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.types import JsonObject
from rlrec.commands.inspect.summary import strict_json
from rlrec.datasets.contents import Contents
from rlrec.datasets.marks import DROP, KEEP, Mark, MarksFile
from rlrec.datasets.outcomes import Outcomes, summed_returns
from rlrec.datasets.predicate import endings
from rlrec.datasets.quality import Quality
from rlrec.options.recipe import ENDINGS
from rlrec.values.columns import SOURCES, TASKS

_WORDS = {"ending": ENDINGS, "success": ("no", "yes"), "verdict": ("none", KEEP, DROP)}
"""The columns that hold the index of one of these words."""
_NAMES = ("episode", "return", "length", "source", "task", *_WORDS, *Quality._fields)
_WITH_HISTOGRAM = ("return", "length", "idle", "jerk", "saturated")
_BINS = 24
_COMPARISONS: dict[str, Callable[[Any, Any], np.ndarray]] = {
    "<=": operator.le, ">=": operator.ge, "!=": operator.ne, "<": operator.lt, ">": operator.gt,
    "=": operator.eq,
}  # fmt: skip
_CONDITION = re.compile(rf"(\w+) *({'|'.join(_COMPARISONS)})=? *(\S*?),?(?= |$)")


class EpisodeTable:
    """Answers queries about a dataset's episodes. A whole column is read only once one needs it."""

    def __init__(self, contents: Contents, marks: MarksFile) -> None:
        self._contents, self._marks = contents, marks
        self.quality: Quality | None = None
        """The scores, which another thread sets once it has worked them out."""
        self._whole = _Columns(contents)
        self._bins: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._sorted: tuple[tuple[str, bool], np.ndarray] | None = None

    def _column(self, name: str) -> np.ndarray:
        """Returns a column for all episodes. NaN stands for a value that is not known."""
        if name not in _NAMES:
            raise UsageError(
                f"There is no column {name!r}.{suggest(name, _NAMES)} "
                f"The columns are {', '.join(_NAMES)}."
            )
        if name == "verdict":
            return np.asarray(self._marks.flags_of(KEEP) + 2 * self._marks.flags_of(DROP))
        if name in Quality._fields:
            unknown = np.full(len(self._contents.view), np.nan)
            return unknown if self.quality is None else getattr(self.quality, name)
        return self._whole.of(name)

    def matches(self, text: str) -> np.ndarray:
        """Flags the episodes that meet conditions such as `return<10`, and have any other words.

        Those are looked for in the episode's task.
        """
        flags = np.ones(len(self._contents.view), bool)
        for name, comparison, word in _CONDITION.findall(text):
            column = self._column(name := name.lower())
            if name == "task":
                raise UsageError("To search the tasks, type only their words.")
            flags &= _COMPARISONS[comparison](column, _value_of(name, word))
        if words := _CONDITION.sub(" ", text).casefold().split():
            tasks, indices = self._whole.distinct_tasks
            flags &= np.array([all(w in each.casefold() for w in words) for each in tasks])[indices]
        return flags

    def listed(self, flags: np.ndarray, sort: str) -> np.ndarray:
        """Returns the flagged episodes sorted by a column, downwards if its name has a minus."""
        name, key = sort.removeprefix("-") or "episode", (sort, self.quality is None)
        if self._sorted is None or self._sorted[0] != key or name == "verdict":
            values = self._whole.distinct_tasks[1] if name == "task" else self._column(name)
            self._sorted = key, np.argsort(-values if sort[:1] == "-" else values, kind="stable")
        return np.asarray(self._sorted[1][flags[self._sorted[1]]])

    def rows(self, episodes: np.ndarray) -> list[JsonObject]:
        """Returns the cells of some episodes, and reads only theirs."""
        if not len(episodes):
            return []
        own, columns = _Columns(self._contents.select(episodes)), {"episode": episodes}
        columns |= {name: own.of(name) for name in _Columns.NAMES}
        columns |= {name: self._column(name)[episodes] for name in Quality._fields}
        rows = [dict(zip(columns, row)) for row in zip(*(c.tolist() for c in columns.values()))]
        for row in (rows := strict_json(rows)):
            row["ending"] = ENDINGS[row["ending"]]
            row["mark"] = self._marks.marks.get(row["episode"], Mark()).to_json()
        return list(rows)

    def histograms(self, flags: np.ndarray) -> list[JsonObject]:
        """Returns each histogram's edges, and its counts of all and of the flagged episodes."""
        found = []
        for name in _WITH_HISTOGRAM:
            if name not in self._bins and (binned := _binned(self._column(name))):
                self._bins[name] = binned
            if name in self._bins:
                edges, bins = self._bins[name]
                counts = [
                    np.bincount(b, minlength=len(edges))[: len(edges) - 1]
                    for b in (bins, bins[flags])
                ]
                every, shown = (each.tolist() for each in counts)
                found.append({"name": name, "edges": edges.tolist(), "all": every, "shown": shown})
        return found


class _Columns:
    """The columns that a dataset's own values give, each read when it is first needed."""

    NAMES = ("return", "length", "ending", "success", "source", "task")

    def __init__(self, contents: Contents) -> None:
        self._contents, self._view = contents, contents.view
        self.of = functools.cache(self._read)

    def _read(self, name: str) -> np.ndarray:
        view = self._view
        if name == "return":
            return summed_returns(view)
        if name == "ending":
            return np.asarray(
                np.argmax([*endings(self._contents, self._outcomes).values()], axis=0)
            )
        if name == "success":
            return self._outcomes.succeeded * (1.0 if self._outcomes.success_path else np.nan)
        if name == "task":
            return view.column(TASKS).values if TASKS in view.schema else np.full(len(view), "")
        if name == "source":
            return view.column(SOURCES).values
        return view.lengths if name == "length" else np.arange(len(view))

    @functools.cached_property
    def _outcomes(self) -> Outcomes:
        return Outcomes.of(self._view)

    @functools.cached_property
    def distinct_tasks(self) -> tuple[np.ndarray, np.ndarray]:
        """The different tasks in order, and each episode's index among them."""
        return np.unique(self.of("task"), return_inverse=True)


def _value_of(name: str, word: str) -> float:
    """Parses the value that a condition compares a column with."""
    if words := _WORDS.get(name):
        if word.lower() not in words:
            raise UsageError(f"{name} is one of {', '.join(words)}.")
        return words.index(word.lower())
    try:
        value = float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        raise UsageError(f"Compare {name} with a number, as in {name}>10.") from None
    if name in ("idle", "saturated") and value > 2:
        raise UsageError(f"{name} is a share. Write {word}%, or a number from 0 to 1.")
    return value


def _binned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns round edges of bins and each value's bin, or None unless the values differ.

    A bin holds its lower edge and not its upper one. A value in none gets the index after the last.
    """
    is_known = np.abs(values) < 1e300
    if not (is_known.any() and np.ptp(values[is_known])):
        return None
    low, high = float(values[is_known].min()), float(values[is_known].max())
    least = 1 if (values[is_known] == values[is_known].round()).all() else 1e-9
    wanted = max((high - low) / _BINS, least, 1e-9 * max(-low, high))
    power = math.floor(math.log10(wanted))
    width = next(each for each in (1, 2, 5, 10) if each * 10.0**power >= wanted)
    first, last = (math.floor(each / (width * 10.0**power)) for each in (low, high))
    edges = np.array([float(f"{each * width}e{power}") for each in range(first - 1, last + 3)])
    edges = edges[edges.searchsorted(low, "right") - 1 : edges.searchsorted(high, "right") + 1]
    return edges, np.where(is_known, edges.searchsorted(values, "right"), len(edges)) - 1
