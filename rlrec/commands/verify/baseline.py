"""The gate of `verify --baseline`, which fails a dataset that is surely worse than another."""

import re
from collections.abc import Callable, Iterator

from rlrec.base.wording import counted, listed, with_interval
from rlrec.commands.inspect.difference import compare_two, plausible_range, signed, signed_percent
from rlrec.commands.results import Difference, Gap
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.outcomes import SUCCESS_AT_END, SUCCESS_EVER, Outcomes
from rlrec.datasets.predicate import scalar_returns
from rlrec.datasets.provenance import skipped_episodes
from rlrec.values.columns import RETURNS
from rlrec.values.intervals import FEWEST_THAT_TELL


def against_baseline(
    new: Contents, old: Contents, margin: float | None, success_margin: float | None
) -> tuple[Difference, list[str]]:
    """Returns how `new` differs from `old`, and the reasons for which it fails the gate."""
    for each in (new, old):
        if each.view.schema[RETURNS].shape:
            scalar_returns(each, "--baseline")  # which refuses vectors
    difference = compare_two(old, new).difference
    returns, success = difference["returns"], difference["success"]
    problems = [
        *_worse("mean return", returns, "--margin", margin or 0, signed),
        *_worse("success rate", success, "--success-margin", success_margin or 0, signed_percent),
    ]
    # An environment may set the key only on success, so a policy that always fails has none.
    if not success and (success_margin is not None or Outcomes(old.view).success_path):
        lacking = old if Outcomes(new.view).success_path else new
        problems.append(
            f"The success rates cannot be compared, since {lacking.place} has neither "
            f"{SUCCESS_AT_END} nor {SUCCESS_EVER}."
        )
    if not returns and (margin is not None or not success):
        problems.append("The returns cannot be compared, since a dataset has no finite ones.")
    compared = max((each["resets"] for each in (returns, success) if each), default=0)
    if 0 < compared < FEWEST_THAT_TELL and not problems:
        problems.append(
            f"With {compared} to compare, the episodes are too few to show a worse policy. Record "
            f"at least {FEWEST_THAT_TELL} with different seeds in each dataset, and better 50."
        )
    return difference, [*problems, *_unlike(new, old)]


def _unlike(new: Contents, old: Contents) -> Iterator[str]:
    """Yields the reasons for which a comparison would flatter `new`, or mean nothing."""
    known = {each["seed"] for each in skipped_episodes(old.manifest)}
    if crashed := [each for each in skipped_episodes(new.manifest) if each["seed"] not in known]:
        yield (
            f"{counted(len(crashed), 'episode')} of {new.place} raised an error, and so cannot be "
            f"compared. The first had the seed {crashed[0]['seed']}: {crashed[0]['error']}"
        )
    ours, theirs = _environments(new), _environments(old)
    if ours and theirs and ours.isdisjoint(theirs):
        yield (
            f"The baseline is of {listed(sorted(theirs))}, and {new.place} of "
            f"{listed(sorted(ours))}. Check --baseline."
        )


def _environments(contents: Contents) -> set[str]:
    """Returns the names of the environments, without their modules, namespaces and versions."""
    names = (recipe_of_source(source).env for source in contents.manifest.sources)
    return {re.sub(r"^.*[:/]|-v\d+$", "", name) for name in names if name}


def doubts_about(new: Contents, old: Contents) -> Iterator[str]:
    """Yields a warning for each setting by which more than the two policies is compared."""
    recipes = [list(map(recipe_of_source, each.manifest.sources)) for each in (new, old)]
    for contents, own in zip((new, old), recipes):
        if any(recipe.expert_share or recipe.expert_when for recipe in own):
            yield f"An expert took over in {contents.place}, so it does not show its policy alone."
    ours, theirs = ({recipe.max_episode_steps for recipe in own} for own in recipes)
    if ours != theirs:
        yield "The two were recorded with different --max-episode-steps."


def _worse(
    name: str, gap: Gap | None, flag: str, margin: float, show: Callable[[float], str]
) -> Iterator[str]:
    """Yields a problem if the whole interval of a difference is further below 0 than `margin`."""
    if gap and plausible_range(gap)[1] < -margin:
        size = with_interval(gap["difference"], gap["interval"], show)
        yield (
            f"The {name} differs from the baseline's by {size}. At 95% confidence it is worse by "
            f"more than {flag} {margin:g}."
        )
