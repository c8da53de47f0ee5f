"""The gate of `verify --baseline`, which fails a dataset that is surely worse than another."""

from collections.abc import Callable, Iterator

from rlrec.base.wording import with_interval
from rlrec.commands.inspect.difference import compare_two, plausible_range, signed, signed_percent
from rlrec.commands.results import Difference, Gap
from rlrec.datasets.contents import Contents
from rlrec.datasets.outcomes import SUCCESS_AT_END, SUCCESS_EVER, Outcomes
from rlrec.datasets.predicate import scalar_returns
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
    compared = max((each["episodes"] for each in (returns, success) if each), default=0)
    if 0 < compared < FEWEST_THAT_TELL and not problems:
        problems.append(
            f"With {compared} to compare, the episodes are too few to show a worse policy. Record "
            f"at least {FEWEST_THAT_TELL} in each dataset, and better 50."
        )
    return difference, problems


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
