"""The function `verify`, which runs the checks in order and applies the user's thresholds."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlrec.base.checks import as_tuple, check_flags, real_number, whole_number
from rlrec.base.errors import DamagedError, UsageError, exits_as_errors
from rlrec.base.types import Progress, silent
from rlrec.base.wording import counted, listed
from rlrec.commands.results import VerifyResult
from rlrec.commands.verify.baseline import against_baseline, doubts_about
from rlrec.commands.verify.integrity import ColumnScan, invariant_problems, layout_problems
from rlrec.commands.verify.replay import Replay
from rlrec.datasets.contents import Contents, digest_of_rows
from rlrec.datasets.costs import known_costs
from rlrec.datasets.criteria import check_sample
from rlrec.datasets.dataset import Dataset, Input, contents_of, input_contents
from rlrec.datasets.outcomes import SUCCESS_AT_END, SUCCESS_EVER, Outcomes, episodes_in_statistics
from rlrec.datasets.pairing import how_chosen
from rlrec.datasets.predicate import scalar_returns
from rlrec.datasets.privacy import trust_for
from rlrec.datasets.repeats import likely_cause, repeated_episodes
from rlrec.options.run import Scale
from rlrec.values.columns import UNFINISHED
from rlrec.values.differences import check_tolerance


@exits_as_errors()
def verify(
    dataset: Input,
    *,
    replay: bool = False,
    sample: float | None = None,
    seed: int | None = None,
    tolerance: float | None = None,
    trust_code: bool = False,
    env_args: Mapping[str, Any] | None = None,
    workers: int | str | None = None,
    allow_anomalies: bool = False,
    min_mean_return: float | None = None,
    max_mean_cost: float | None = None,
    cost_key: str | None = None,
    min_success_rate: float | None = None,
    min_episodes: int | None = None,
    baseline: Input | None = None,
    margin: float | None = None,
    success_margin: float | None = None,
    digest: str | None = None,
    progress: Progress = silent,
) -> VerifyResult:
    """Checks that a dataset is intact, and optionally that it replays and is good enough.

    A dataset that fails raises no exception, but a path that holds no dataset does.

    Args:
        dataset: A path, a folder or glob of datasets, a `Dataset`, or a list of those.
        replay: Whether to check that the environment gives the stored transitions for the stored
            seeds and actions.
        sample: Replay only this many random episodes, or this share of them if it is a float.
        seed: The seed of `sample`. By default 0.
        tolerance: How far floats may differ and still count as equal, relative to their size if
            that is above 1. By default they must be identical.
        trust_code: Whether rlrec may run the Python code that the dataset names, to rebuild its
            environment.
        env_args: The values, by name, of credentials that the environment needs and the dataset
            omits.
        workers: How many processes replay, or "auto" for one on each core.
        allow_anomalies: Whether NaNs and values out of bounds are only warnings.
        min_mean_return: Fail if the mean return is lower.
        max_mean_cost: Fail if the mean of the episodes' summed costs is higher.
        cost_key: The key of the info that has each step's cost. By default the one that the
            dataset was recorded with, or else "cost".
        min_success_rate: Fail if the share of episodes that succeeded, from 0 to 1, is lower.
        min_episodes: Fail if there are fewer episodes.
        baseline: Fail if the mean return or the success rate is below this dataset's, at 95%
            confidence.
        margin: By how much the mean return may be below the baseline's. By default 0.
        success_margin: By how much the success rate, from 0 to 1, may be below the baseline's. By
            default 0.
        digest: Fail unless the hash of the transitions is this one.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The dict that `rlrec verify --json` prints. Its `ok` is false if there are any `problems`.
    """
    check_flags(replay=replay, trust_code=trust_code, allow_anomalies=allow_anomalies)
    check_sample(sample, seed)
    if sample is not None and not replay:
        raise UsageError("--sample says how many episodes to replay. Add --replay.")
    if min_mean_return is not None:
        real_number(min_mean_return, "--min-mean-return")
    if max_mean_cost is not None:
        real_number(max_mean_cost, "--max-mean-cost")
    elif cost_key is not None:
        raise UsageError("--cost-key names the costs that --max-mean-cost compares. Add that.")
    if min_success_rate is not None:
        real_number(min_success_rate, "--min-success-rate", 0, 1)
    if min_episodes is not None:
        whole_number(min_episodes, "--min-episodes", 0)
    if margin is not None:
        real_number(margin, "--margin", 0)
    if success_margin is not None:
        real_number(success_margin, "--success-margin", 0, 1)
    if baseline == "" or (baseline is None and (margin, success_margin) != (None, None)):
        raise UsageError("Name the dataset to compare with, as in --baseline old.h5.")
    if digest == "":  # which an unset shell variable gives
        raise UsageError("--digest is empty. Give the digest that `rlrec inspect` shows.")
    if check_tolerance(tolerance) is not None and not replay:
        raise UsageError("--tolerance is for what a replay gives. Add --replay.")
    processes = Scale(workers=workers).processes
    if env_args and not replay:
        raise UsageError("--env-arg is for the environment of a replay. Add --replay.")
    if workers and not replay:
        raise UsageError("--workers share a replay. Add --replay.")
    report = VerifyResult(
        ok=False, path=listed(getattr(each, "path", each) for each in as_tuple(dataset)),
        episodes=None, steps=None, digest=None, replay=None, baseline=None, passed=[], problems=[],
        warnings=[],
    )  # fmt: skip
    try:
        contents = contents_of(dataset).with_cost_key(cost_key)
        with Dataset(contents), contents.view.unchecked():
            if _check_stored(contents, report, allow_anomalies, progress):
                thresholds = _check_thresholds(
                    contents, min_mean_return, max_mean_cost, min_success_rate, min_episodes
                )
                for name, problem in thresholds:
                    _record_check(report, name, [problem] if problem else [])
                if baseline is not None:
                    with Dataset(old := input_contents(baseline)):
                        report["baseline"], problems = against_baseline(
                            contents, old, margin, success_margin
                        )
                    report["warnings"] += doubts_about(contents, old)
                    _record_check(report, "--baseline", problems)
                gates = min_mean_return, max_mean_cost, min_success_rate, baseline
                if any(each is not None for each in gates) and (how := how_chosen(contents)):
                    report["warnings"].append(
                        f"The gates judge the episodes that were kept, and not their policy: {how}."
                    )
                if digest is not None:
                    found = report["digest"]
                    wrong = f"The digest is {found}, not the {digest} that --digest asks for."
                    _record_check(
                        report, "--digest", [] if found == digest.strip().lower() else [wrong]
                    )
                if replay and "invariants" in report["passed"]:
                    trust = trust_for(contents, trust_code, env_args)
                    replayer = Replay(contents, trust, tolerance or 0, processes, progress)
                    report["replay"] = replayer.run(sample, seed or 0)
                    _record_check(report, "replay", replayer.problems)
                    report["warnings"] += replayer.warnings
    except DamagedError as error:
        report["problems"].append(str(error))
    report["ok"] = not report["problems"]
    return report


def _record_check(report: VerifyResult, check: str, problems: list[str]) -> None:
    """Adds a check's problems to the report, or lists the check as passed if it has none."""
    report["problems"] += problems
    if not problems:
        report["passed"].append(check)


def _check_stored(
    contents: Contents, report: VerifyResult, allow_anomalies: bool, progress: Progress
) -> bool:
    """Runs the checks that need only the dataset, and records them in `report`.

    Returns whether all columns could be read, without which further checks would mean nothing.
    """
    report.update({"episodes": len(contents.view), "steps": contents.view.steps})
    if not contents.complete:
        report["problems"].append(f"The run is incomplete. {contents.note}")
    elif contents.note:
        report["warnings"].append(contents.note)
    if not len(contents.view):
        report["problems"].append("There are no episodes.")
        return False
    problems: dict[str, list[str]] = {}
    is_readable = True
    for part in contents.parts or [contents]:
        where = f"{part.place}: " if contents.parts else ""
        found, scan = _check_part(part, allow_anomalies, progress)
        part.view.release()
        for check, check_problems in found.items():
            problems.setdefault(check, []).extend(where + each for each in check_problems)
        is_readable &= bool(scan and scan.readable)
        if scan and allow_anomalies:
            report["warnings"] += [where + each for each in scan.anomalies]
        if scan and not (part.stored or scan.damage) and part.complete:
            report["warnings"].append(
                f"{where}Checksums cover whole datasets, so none was checked for this part."
            )
        report["digest"] = scan.digest if scan and not contents.parts else None
    for check, check_problems in problems.items():
        if check_problems or is_readable or not contents.parts:
            _record_check(report, check, check_problems)
    if is_readable and contents.parts:
        report["digest"] = digest_of_rows(contents, progress)
    if is_readable and (pairs := repeated_episodes(contents.view, progress)):
        later, earlier = pairs[0]
        report["warnings"].append(
            f"{counted(len(pairs), 'episode')} of {len(contents.view):,} only repeat earlier "
            f"ones: episode {later} has the content of episode {earlier}. "
            + likely_cause(contents, pairs[0])
        )
    return is_readable


def _check_part(
    part: Contents, allow_anomalies: bool, progress: Progress
) -> tuple[dict[str, list[str]], ColumnScan | None]:
    """Checks one stored dataset, which may be a file of a folder.

    Returns the problems of each check that could be made, and the scan of the columns, which is
    None if the layout is wrong.
    """
    try:
        problems = {"layout": list(layout_problems(part))}
    except (KeyError, TypeError, ValueError, AssertionError):
        problems = {"layout": ["The spaces in the manifest are damaged. Copy the dataset again."]}
    if problems["layout"]:
        return problems, None
    scan = ColumnScan(part, progress)
    if part.stored or scan.damage:
        problems["checksums"] = scan.damage
    are_excused = allow_anomalies and scan.anomalies
    if not are_excused and (scan.readable or scan.anomalies):
        problems["spaces"] = [f"{each} --allow-anomalies accepts this." for each in scan.anomalies]
    if scan.readable:
        problems["invariants"] = list(invariant_problems(part))
    return problems, scan


def _check_thresholds(
    contents: Contents,
    min_mean_return: float | None,
    max_mean_cost: float | None,
    min_success_rate: float | None,
    min_episodes: int | None,
) -> Iterator[tuple[str, str | None]]:
    """Yields the flag of each threshold that was given, with its problem or None if it is met."""
    view = contents.view
    among = episodes_in_statistics(view.column(UNFINISHED).values)
    if min_episodes is not None:
        problem = f"It has {counted(len(view), 'episode')}, below --min-episodes {min_episodes}."
        yield "--min-episodes", problem if len(view) < min_episodes else None
    if min_mean_return is not None:
        with np.errstate(all="ignore"):
            mean = scalar_returns(contents, "--min-mean-return")[among].mean()
        problem = f"The mean return is {mean:.8g}, below --min-mean-return {min_mean_return:.8g}."
        yield "--min-mean-return", None if mean >= min_mean_return else problem
    if max_mean_cost is not None:
        mean = known_costs(contents, "--max-mean-cost")[among].mean()
        problem = f"The mean cost is {mean:.8g}, above --max-mean-cost {max_mean_cost:.8g}."
        yield "--max-mean-cost", None if mean <= max_mean_cost else problem
    if min_success_rate is not None:
        outcomes = Outcomes.of(view)
        rate = outcomes.succeeded[among].mean()
        problem = f"The success rate is {rate:.6g}, below --min-success-rate {min_success_rate:g}."
        if outcomes.success_path is None:
            problem = f"There is no success rate, for want of {SUCCESS_AT_END} or {SUCCESS_EVER}."
        met = outcomes.success_path and rate >= min_success_rate
        yield "--min-success-rate", None if met else problem
