"""Whether one dataset is better than another, for `inspect A B` and `verify --baseline`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rlrec.base.wording import counted, number, with_interval
from rlrec.commands.inspect.summary import interval_of
from rlrec.commands.results import Difference, EpisodePair, Gap
from rlrec.datasets.contents import Contents
from rlrec.datasets.outcomes import Outcomes
from rlrec.datasets.pairing import Matched, match_episodes, reset_groups
from rlrec.values import intervals
from rlrec.values.columns import RETURNS, SEEDS

_MOST_DIFFERENT = 5
Groups = tuple[np.ndarray, np.ndarray]
"""The `reset_groups` of the episodes of two datasets."""


class Compared(NamedTuple):
    """The difference of two datasets, and the returns that it was worked out from."""

    difference: Difference
    returns: tuple[np.ndarray, np.ndarray]


def compare_two(first: Contents, second: Contents) -> Compared:
    """Measures by how much `second` is better than `first`. Vector returns are summed."""
    matched = match_episodes(first, second)
    is_paired = matched.why_unpaired is None
    returns = _returns(first)[matched.first], _returns(second)[matched.second]
    are_finite = [np.isfinite(each) for each in returns]
    if is_paired:
        are_finite = [are_finite[0] & are_finite[1]] * 2
    returns = returns[0][are_finite[0]], returns[1][are_finite[1]]
    finite = Matched(matched.first[are_finite[0]], matched.second[are_finite[1]])
    groups = reset_groups(first), reset_groups(second)
    difference = Difference(
        first=str(first.place),
        second=str(second.place),
        paired=is_paired,
        why_unpaired=matched.why_unpaired,
        pairs=len(matched.first) if is_paired else 0,
        left_out=list(matched.left_out),
        returns=_return_gap(*returns, _of(groups, finite), is_paired)
        if all(map(len, returns))
        else None,
        success=_success_gap(first, second, matched, _of(groups, matched)),
        most_different=list(_most_different(first, finite, *returns)) if is_paired else [],
    )
    return Compared(difference, returns)


def _returns(contents: Contents) -> np.ndarray:
    returns = contents.view.column(RETURNS).values
    return np.asarray(returns.reshape(len(returns), -1).sum(axis=1))


def _of(groups: Groups, matched: Matched) -> Groups:
    return groups[0][matched.first], groups[1][matched.second]


def _return_gap(first: np.ndarray, second: np.ndarray, groups: Groups, is_paired: bool) -> Gap:
    if is_paired:
        estimate = intervals.of_paired_means(first, second, groups[0])
    else:
        estimate = intervals.of_unpaired_means(first, second, groups)
    return _gap(estimate, first, second, groups, is_paired)


def _success_gap(first: Contents, second: Contents, matched: Matched, groups: Groups) -> Gap | None:
    if not (Outcomes(first.view).success_path and Outcomes(second.view).success_path):
        return None
    before = Outcomes.of(first.view).succeeded[matched.first]
    after = Outcomes.of(second.view).succeeded[matched.second]
    if is_paired := matched.why_unpaired is None:
        wins, losses = int((after > before).sum()), int((after < before).sum())
        estimate = intervals.of_paired_rates(wins, losses, len(before), groups[0])
    else:
        rates = [
            intervals.of_rate(int(each.sum()), len(each), own)
            for each, own in zip((before, after), groups)
        ]
        estimate = intervals.of_difference(rates[0], rates[1])
    return _gap(estimate, before, after, groups, is_paired)


def _gap(
    estimate: intervals.Estimate,
    first: np.ndarray,
    second: np.ndarray,
    groups: Groups,
    is_paired: bool,
) -> Gap:
    def count(relation: np.ufunc) -> int | None:
        return int(relation(second, first).sum()) if is_paired else None

    return Gap(
        difference=estimate.value,
        interval=interval_of(estimate),
        episodes=min(len(first), len(second)),
        resets=min(len(np.unique(each)) for each in groups),
        wins=count(np.greater),
        losses=count(np.less),
        ties=count(np.equal),
    )


def _most_different(
    first: Contents, pairs: Matched, before: np.ndarray, after: np.ndarray
) -> Iterator[EpisodePair]:
    """Yields the pairs whose returns differ most, given their returns `before` and `after`."""
    sizes, seeds = np.abs(after - before), first.view.column(SEEDS).values
    for at in np.argsort(-sizes, kind="stable")[: min(_MOST_DIFFERENT, np.count_nonzero(sizes))]:
        yield EpisodePair(
            seed=int(seeds[pairs.first[at]]),
            episodes=[int(pairs.first[at]), int(pairs.second[at])],
            returns=[float(before[at]), float(after[at])],
        )


def method_text(difference: Difference) -> str:
    """Returns a sentence on how two datasets were compared."""
    against = f"{difference['second']} against {difference['first']}"
    text = f"{against}, in {counted(difference['pairs'], 'pair')} of episodes that share a start."
    if not difference["paired"]:
        text = f"{against}, unpaired, since {difference['why_unpaired']}."
    if (gap := difference["returns"] or difference["success"]) and gap["resets"] < gap["episodes"]:
        text += f" Seeds repeat, so the episodes count as only {gap['resets']:,}."
    sides = zip((difference["first"], difference["second"]), difference["left_out"])
    unpaired = [f"{count:,} of {path}" for path, count in sides if count]
    return f"{text} Left out for want of a partner: {' and '.join(unpaired)}." if unpaired else text


def signed(value: float) -> str:
    return f"{'+' if value > 0 else ''}{number(float(value))}"


def signed_percent(share: float) -> str:
    return f"{'+' if share > 0 else ''}{share:.1%}"


def gap_rows(difference: Difference) -> list[list[str]]:
    """Returns a table of the differences in return and in success, with its headings first."""
    rows = [["", "verdict", "difference (95%)", "wins", "losses", "ties"]]
    measures: list[tuple[str, Gap | None, Callable[[float], str]]] = [
        ("return", difference["returns"], signed),
        ("success", difference["success"], signed_percent),
    ]
    for name, gap, show in measures:
        if gap:
            size = with_interval(gap["difference"], gap["interval"], show)
            counts = (f"{each or 0:,}" for each in (gap["wins"], gap["losses"], gap["ties"]))
            rows.append([name, _verdict(gap), size, *counts])
    return rows if difference["paired"] else [row[:3] for row in rows]


def _verdict(gap: Gap) -> str:
    low, high = plausible_range(gap)
    if low == high == 0:
        return "the same"
    return "better" if low > 0 else "worse" if high < 0 else "cannot tell"


def plausible_range(gap: Gap) -> tuple[float, float]:
    """Returns a difference's interval, also for returns that do not vary and so have none."""
    if gap["interval"]:
        return gap["interval"][0], gap["interval"][1]
    is_sure = gap["resets"] >= intervals.FEWEST_THAT_TELL
    return (gap["difference"], gap["difference"]) if is_sure else (-np.inf, np.inf)


def pair_rows(difference: Difference) -> list[list[str]]:
    """Returns a table of the pairs that differ most, with its headings first."""
    rows = [["differ most", f"in {difference['first']}", f"in {difference['second']}", "by"]]
    for pair in difference["most_different"]:
        sides = zip(pair["returns"], pair["episodes"])
        cells = [f"{number(value)} in episode {index}" for value, index in sides]
        rows.append([f"seed {pair['seed']}", *cells, signed(np.diff(pair["returns"]).item())])
    return rows
