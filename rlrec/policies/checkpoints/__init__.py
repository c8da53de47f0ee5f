"""Trained policies read from files. Only this module is imported by a run that has none."""

import os
from dataclasses import dataclass

from rlrec.base.types import PathLike
from rlrec.options.recipe import Behaviour


@dataclass(frozen=True)
class Request:
    """A checkpoint as the user named it."""

    spec: str
    vecnormalize: str = "auto"
    """A file of statistics, `auto` to look for one, or `none`."""
    trusted: bool = False
    squashed: bool | None = None
    """Whether an exported model's actions go from -1 to 1, or None if the user has not said."""
    device: str | None = None
    """The value of --device, or None if it was not given."""

    @classmethod
    def of(cls, spec: PathLike, statistics: str, given: Behaviour) -> "Request":
        return cls(
            os.fspath(spec), statistics, given.trust_checkpoint, given.squashed, given.device
        )
