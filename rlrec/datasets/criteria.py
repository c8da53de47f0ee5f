"""Which episodes `select` keeps, and seeded samples of episodes."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from rlrec.base.checks import real_number, whole_number
from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.loading import name_of
from rlrec.base.types import Keywords, Progress
from rlrec.base.wording import counted, listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.costs import known_costs
from rlrec.datasets.labels import splits_of, tasks_by_episode
from rlrec.datasets.outcomes import SUCCESS_AT_END, SUCCESS_EVER, Outcomes, episodes_in_statistics
from rlrec.datasets.predicate import Predicate, endings, scalar_returns
from rlrec.datasets.quality import within_limits
from rlrec.options.quality import QualityLimits
from rlrec.options.recipe import Conditions
from rlrec.values.columns import RETURNS, SOURCES, STEP_TASKS, TASKS, UNFINISHED


@dataclass(frozen=True)
class Criteria:
    """The options of `select` that choose episodes. One that is None does not apply."""

    conditions: Conditions
    quality: QualityLimits
    episodes: str | None
    sources: list[int] | None
    tasks: list[str] | None
    splits: list[str] | None
    top: float | None
    sample: float | None
    seed: int | None
    steps: int | None
    invert: bool | None

    def __post_init__(self) -> None:
        if self.steps is not None:
            whole_number(self.steps, "--steps", 1)
        if self.top is not None and not real_number(self.top, "--top", 0, 1):
            raise UsageError("--top 0 keeps nothing. It is a fraction: 0.1 keeps the best tenth.")
        check_sample(self.sample, self.seed)
        for source in self.sources or ():
            whole_number(source, "--source", 0)
        _spans(self.episodes)

    def as_options(self) -> Keywords:
        """Returns the criteria by their options' names, for a dataset's history."""
        asked = self.conditions
        lists = {"ended": list(asked.ended) or None, "where": [*map(name_of, asked.where)] or None}
        others = {k: value for k, value in vars(self).items() if k not in ("conditions", "quality")}
        quality = vars(self.quality) | {"drop_duplicates": self.quality.drop_duplicates or None}
        return others | vars(asked) | quality | lists

    def choose(self, contents: Contents, allowed: np.ndarray, progress: Progress) -> np.ndarray:
        """Returns the indices of the episodes to keep, in order. Raises if there is none.

        Only an episode that `allowed` flags can be among them, also with `invert`.
        """
        view, meets = contents.view, self._meet_conditions(contents, allowed)
        chosen = np.flatnonzero(meets & within_limits(self.quality, contents, progress))
        if self.top is not None and len(chosen):
            chosen = chosen[episodes_in_statistics(view.column(UNFINISHED).values[chosen])]
            ranks = np.argsort(-scalar_returns(contents, "--top")[chosen], kind="stable")
            count = max(1, math.ceil(round(self.top * len(chosen), 6)))  # 0.07 * 100 is above 7
            chosen = chosen[np.sort(ranks[:count])]
        if self.sample is not None and len(chosen):
            if self.sample > len(chosen):
                raise RlrecError(
                    f"--sample {self.sample} asks for more than the "
                    f"{counted(len(chosen), 'episode')} that there are to choose from. Lower it."
                )
            chosen = sample_of(chosen, self.sample, self.seed or 0)
        if self.steps is not None:
            chosen = chosen[np.cumsum(view.lengths[chosen]) <= self.steps]
        if self.invert:
            chosen = np.setdiff1d(np.flatnonzero(allowed), chosen)
        if not len(chosen):
            why = ", since --invert leaves out all that match" if self.invert else ""
            raise RlrecError(f"No episode is selected{why}. {self._what_there_is(contents)}")
        return chosen

    def _meet_conditions(self, contents: Contents, allowed: np.ndarray) -> np.ndarray:
        """Flags the episodes that match the range, sources, tasks, splits and conditions."""
        view = contents.view
        keep = np.zeros(len(view), bool)
        for span in (spans := _spans(self.episodes)):
            if isinstance(span, slice) or -len(view) <= span < len(view):
                keep[span] = True
            elif len(spans) > 1:  # or the others would hide that it is missing
                raise UsageError(f"There is no episode {span}. {self._what_there_is(contents)}")
        if self.sources:
            if max(self.sources) >= (count := len(contents.manifest.sources)):
                raise UsageError(
                    f"There is no source {max(self.sources)}: {contents.place} has sources "
                    f"0 to {count - 1}, which `rlrec inspect` lists."
                )
            keep &= np.isin(view.column(SOURCES).values, self.sources)
        if self.tasks:
            if not view.schema.keys() & {TASKS, STEP_TASKS}:
                raise RlrecError(
                    f"{contents.place} has no tasks. Record with --task or --task-from."
                )
            having = {index for index, task in tasks_by_episode(view) if task in self.tasks}
            keep &= np.isin(np.arange(len(view)), list(having))
        if self.splits:
            splits = splits_of(contents)
            if unknown := [name for name in self.splits if name not in splits]:
                raise UsageError(
                    f"{contents.place} has no split {unknown[0]!r}. It has "
                    f"{listed(splits) or 'none'}. Check --split."
                )
            keep &= np.any([splits[name] for name in self.splits], axis=0)
        if self.conditions.success is not None and Outcomes(view).success_path is None:
            raise RlrecError(
                f"{contents.place} does not tell success: it has neither {SUCCESS_AT_END} nor "
                f"{SUCCESS_EVER}{', nor has any agent' if contents.agents else ''}. Select by "
                "--min-return or --ended instead."
            )
        predicate = Predicate(self.conditions)
        return predicate.meet_functions(
            contents, allowed & keep & predicate.meet_built_in(contents)
        )

    def _what_there_is(self, contents: Contents) -> str:
        """Returns a sentence on the ranges of returns, lengths and so on that the dataset has."""
        view = contents.view
        ranges = [f"episodes 0 to {len(view) - 1}"]
        if not view.schema[RETURNS].shape:
            returns = view.column(RETURNS).values
            ranges.append(
                f"returns from {np.fmin.reduce(returns):g} to {np.fmax.reduce(returns):g}"
            )
        if self.conditions.max_cost is not None:
            costs = known_costs(contents, "--max-cost")
            ranges.append(f"costs from {costs.min():g} to {costs.max():g}")
        ranges.append(f"lengths from {view.lengths.min()} to {view.lengths.max()}")
        if self.tasks:
            tasks = dict.fromkeys(task for _, task in tasks_by_episode(view))
            ranges.append(f"the tasks {listed(map(repr, tasks))}")
        if self.conditions.ended or self.conditions.success is not None:
            outcomes = Outcomes.of(view)
            flags = endings(contents, outcomes)
            flags |= {"succeeded": outcomes.succeeded} if outcomes.success_path else {}
            ranges += [f"{each.sum():,} {name}" for name, each in flags.items()]
        scores = " `rlrec inspect --quality` shows its scores." if self.quality.are_set else ""
        return f"{contents.place} has {', '.join(ranges)}.{scores}"


def span_text(episodes: object) -> str | None:
    """Returns a slice, a range, an index or a list as --episodes takes it, such as "0:100"."""
    if isinstance(episodes, list | tuple | np.ndarray) and np.size(episodes):
        return ",".join(str(span_text(each)) for each in np.ravel(episodes))
    if isinstance(episodes, slice | range):
        parts = episodes.start, episodes.stop, episodes.step
        return ":".join("" if part is None else str(part) for part in parts)
    return None if episodes is None else str(episodes)


def _spans(text: str | None) -> list[int | slice]:
    """Parses the text of --episodes. None means all episodes."""
    spans: list[int | slice] = []
    for part in map(str.strip, (":" if text is None else text).split(",")):
        if re.fullmatch(r"-?\d+", part):
            spans.append(int(part))
        elif match := re.fullmatch(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*)?)?", part):
            spans.append(slice(*(None if each is None else int(each) for each in match.groups())))
        else:
            raise UsageError(
                "--episodes is a list such as 1,4,7, or a range as in Python, such as 0:100, 100: "
                f"or ::2, not {text!r:.60}."
            )
    return spans


def check_sample(sample: float | None, seed: int | None) -> None:
    if isinstance(sample, Real) and not isinstance(sample, Integral):
        if not 0 < sample <= 1:
            raise UsageError(
                f"--sample takes a whole number from 1 up, or a fraction such as 0.1, not {sample}."
            )
    elif sample is not None:
        whole_number(sample, "--sample", 1)
    if seed is not None:
        whole_number(seed, "--seed", 0, 2**64 - 1)
        if sample is None:
            raise UsageError("--seed is the seed of a sample. Add --sample N.")


def sample_of(episodes: np.ndarray, size: float, seed: int) -> np.ndarray:
    """Returns a random number or fraction of `episodes`, in their order.

    With the same seed, a larger sample contains a smaller one.
    """
    count = size if isinstance(size, Integral) else max(1, round(size * len(episodes)))
    # NumPy keeps a bit generator's stream from release to release, but not that of `choice`.
    keys = np.random.PCG64(seed).random_raw(len(episodes))
    return episodes[np.sort(np.argsort(keys, kind="stable")[:count])]
