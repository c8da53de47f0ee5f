"""Checks of the arguments that the jobs on datasets share."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from rlrec.base.checks import check_flag
from rlrec.base.errors import UsageError
from rlrec.datasets.contents import Contents
from rlrec.values.columns import RETURNS


def real_number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        span = f" from {least:g} to {most:g}" if math.isfinite(least) else ""
        raise UsageError(f"{name} takes a number{span}, not {value!r}.")
    return float(value)


def check_flags(**flags: Any) -> None:
    """The text "false" is true to Python, and must not trust code or replace a file."""
    for name, value in flags.items():
        check_flag("--" + name.replace("_", "-"), value)


def one_of(value: Any, name: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is one of {', '.join(choices)}, not {value!r}.")


def scalar_returns(contents: Contents, option: str) -> np.ndarray:
    returns = contents.view.column(RETURNS).values
    if returns.ndim > 1:
        raise UsageError(
            f"{option} compares returns, and those of {contents.place} are vectors of "
            f"{returns.shape[1]}. Make them numbers first, with `rlrec select --filter` and a "
            "filter of your own that weighs the rewards."
        )
    return returns
