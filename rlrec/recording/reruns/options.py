"""The reset options with which a dataset's episodes begin again."""

import json
from typing import cast

import numpy as np

from rlrec.base.plain import from_plain
from rlrec.datasets.view import View
from rlrec.envs.lead_in import Leg
from rlrec.envs.rebuild import Trust, trusted_settings
from rlrec.values.columns import BRANCHES, LEAD_INS, MINARI_OPTIONS, RESET_OPTIONS, paths_under
from rlrec.values.schema import present_rows
from rlrec.values.types import ResetOptions
from rlrec.writing.encoder import Branch


class StoredOptions:
    """Each episode's own reset options, and where it branched off another, if it did."""

    def __init__(self, view: View, trust: Trust) -> None:
        """Raises if any options name code that is not trusted."""
        self._view, self._trust = view, trust
        self.texts = np.full(len(view), "", object)
        """Each episode's reset options as JSON, or empty text."""
        for path in (MINARI_OPTIONS, RESET_OPTIONS):
            if path in view.schema and (column := view.column(path)).is_json:
                self.texts = np.where(column.values != "", column.values, self.texts)
        for text in filter(None, set(self.texts)):
            self._parsed(text)

    def _parsed(self, text: str) -> ResetOptions:
        trusted = trusted_settings({"reset_options": json.loads(text)}, self._trust)
        return cast(ResetOptions, from_plain(trusted["reset_options"]))

    def of(self, episode: int) -> ResetOptions | None:
        return self._parsed(text) if (text := self.texts[episode]) else None

    def branch_of(self, episode: int) -> Branch | None:
        if LEAD_INS not in self._view.schema:
            return None
        paths = paths_under(self._view.schema, BRANCHES)
        (row,) = present_rows(self._view.read_episodes(episode, episode + 1, paths), 1)
        if not row:
            return None
        origin, step, legs = (row[f"{BRANCHES}/{name}"] for name in Branch._fields)
        return Branch(int(origin), int(step), cast(list[Leg], from_plain(legs)))
