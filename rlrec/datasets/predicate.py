"""Whether episodes meet the conditions. `collect` and `select` judge by this one rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlrec.base.errors import USERS_ERRORS, RlrecError, UsageError, describe_error
from rlrec.base.loading import load_function, name_of
from rlrec.datasets.contents import Contents
from rlrec.datasets.costs import known_costs
from rlrec.datasets.episode import Episode, episodes_of
from rlrec.datasets.outcomes import Outcomes
from rlrec.options.recipe import ENDINGS, Conditions
from rlrec.values.columns import RETURNS, REWARDS, UNFINISHED


class Predicate:
    """Tests episodes against conditions such as --min-return, --ended and --where."""

    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions
        self._functions = [(name_of(each), load_function(each)) for each in conditions.where]

    def meet_built_in(self, contents: Contents) -> np.ndarray:
        """Flags each episode that meets all the conditions apart from the user's --where."""
        asked, view = self._conditions, contents.view
        keep = np.ones(len(view), bool)
        if asked.min_return is not None:
            keep &= scalar_returns(contents, "--min-return") >= asked.min_return
        if asked.max_return is not None:
            keep &= scalar_returns(contents, "--max-return") <= asked.max_return
        if asked.max_cost is not None:
            keep &= known_costs(contents, "--max-cost") <= asked.max_cost
        if asked.min_length is not None:
            keep &= view.lengths >= asked.min_length
        if asked.max_length is not None:
            keep &= view.lengths <= asked.max_length
        if asked.ended or asked.success is not None:
            outcomes = Outcomes.of(view)
            flags = endings(contents, outcomes)
            keep &= np.any([flags[ending] for ending in asked.ended or ENDINGS], axis=0)
            keep &= asked.success is None or outcomes.succeeded == asked.success
        return keep

    def meet_functions(
        self,
        contents: Contents,
        among: np.ndarray,
        wrap: Callable[[Callable[..., object]], Callable[..., object]] = lambda each: each,
    ) -> np.ndarray:
        """Flags the episodes, of those that `among` flags, that all --where functions accept.

        Each function is first passed through `wrap`.
        """
        keep, functions = among.copy(), [(name, wrap(each)) for name, each in self._functions]
        for episode in episodes_of(contents) if functions else ():
            if keep[episode.index]:
                keep[episode.index] = all(_ask(episode, *each) for each in functions)
        return keep


def _ask(episode: Episode, name: str, function: Callable[..., Any]) -> bool:
    """Returns a --where function's answer for an episode, which must be one truth value."""
    try:
        answer = function(episode)
    except USERS_ERRORS as error:
        raise _error_on(episode, f"--where {name} raised {describe_error(error)}.") from error
    if answer is None or np.ndim(answer):
        raise _error_on(episode, f"--where {name} gave {answer!r:.60}. Return True or False.")
    return bool(answer)


def _error_on(episode: Episode, message: str) -> RlrecError:
    error, number = RlrecError(message), episode.index if episode.number is None else episode.number
    error.add_note(f"(Episode {number}, seed {episode.seed}.)")
    return error


def endings(contents: Contents, outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Flags the terminated, the truncated and the unfinished episodes, by those names.

    An episode that terminates just at its time limit counts as terminated.
    """
    unfinished = contents.view.column(UNFINISHED).values
    terminated = outcomes.terminated & ~unfinished
    return dict(zip(ENDINGS, (terminated, ~terminated & ~unfinished, unfinished)))


def scalar_returns(contents: Contents, option: str) -> np.ndarray:
    """Returns each episode's return, or refuses `option` if returns are vectors or absent."""
    returns, name = contents.view.column(RETURNS).values, contents.place or "the run"
    if contents.view.schema[REWARDS].masked and np.isnan(returns).all():
        raise UsageError(f"{option} compares returns, and {name} has no rewards. Drop it.")
    if returns.ndim > 1:
        raise UsageError(
            f"{option} compares returns, and those of {name} are vectors of {returns.shape[1]}. "
            "Make them numbers first, with `rlrec select --filter` and a filter of your own that "
            "weighs the rewards."
        )
    return returns
