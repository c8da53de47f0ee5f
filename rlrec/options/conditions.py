"""The conditions on an episode that `collect` and `select` share."""

from dataclasses import dataclass
from typing import Any

from rlrec.base.checks import as_tuple, one_of, real_number
from rlrec.options.declare import SWITCH, Kind, Options, option, options_of, specs, whole

ENDINGS = ("terminated", "truncated", "unfinished")
_RETURN = Kind("R", real_number, word_type=float)
_ENDINGS = Kind(
    "",
    lambda endings, flag: tuple(one_of(each, flag, ENDINGS) for each in as_tuple(endings)),
    toml_types=(str, list),
    choices=ENDINGS,
    repeatable=True,
)


@dataclass(frozen=True)
class Conditions(Options):
    """An episode is kept if it meets all that are set."""

    success: bool | None = option(
        SWITCH, "Keep episodes by is_success or success in their infos.", off_flag="--failure"
    )
    min_return: float | None = option(_RETURN, "Keep those with a return of at least R.")
    max_return: float | None = option(_RETURN, "Keep those with a return of at most R.")
    min_length: int | None = option(whole(1), "Keep those of at least N steps.")
    max_length: int | None = option(whole(1), "Keep those of at most N steps.")
    ended: tuple[str, ...] = option(_ENDINGS, "Keep those that ended this way.")
    where: tuple[Any, ...] = option(
        specs("FILE.py:NAME"), "Keep those for which this function of the episode is true."
    )

    @property
    def has_conditions(self) -> bool:
        return any(getattr(self, each.name) not in (None, ()) for each in options_of(Conditions))
