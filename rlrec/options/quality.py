"""The options of `select` that limit an episode's quality scores."""

from dataclasses import dataclass

from rlrec.base.checks import real_number
from rlrec.options.declare import SWITCH, Kind, Options, option

_SHARE = Kind("SHARE", lambda value, flag: real_number(value, flag, 0, 1), word_type=float)
_MULTIPLE = Kind("X", lambda value, flag: real_number(value, flag, 0), word_type=float)


@dataclass(frozen=True)
class QualityLimits(Options):
    """The conditions of `select` on quality scores. One that is None does not apply."""

    max_idle: float | None = option(
        _SHARE, "Keep episodes that are idle in at most this share of their steps, from 0 to 1."
    )
    max_jerk: float | None = option(
        _MULTIPLE, "Keep episodes at most X times as jerky as the median one."
    )
    max_saturated: float | None = option(
        _SHARE, "Keep episodes with at most this share of their actions at a bound."
    )
    max_unusual: float | None = option(
        _MULTIPLE._replace(metavar="Z"),
        "Keep episodes whose length and return are within Z robust standard deviations.",
    )
    drop_duplicates: bool = option(
        SWITCH, "Drop episodes that are nearly the same as an earlier one.", False
    )

    @property
    def are_set(self) -> bool:
        return self != QualityLimits()
