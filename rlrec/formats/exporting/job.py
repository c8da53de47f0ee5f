"""One export under way: what a format's `write` is given, and what it reports back."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rlrec.base.errors import RlrecError
from rlrec.base.types import JsonObject, Progress
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import Origin, Source
from rlrec.datasets.overlay import Added, with_columns
from rlrec.datasets.view import View
from rlrec.envs.rebuild import Trust
from rlrec.formats.old_versions import old_import_format
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, paths_under
from rlrec.values.spaces import leaves
from rlrec.values.types import Space
from rlrec.writing.output import Output


@dataclass(frozen=True)
class ExportOptions:
    """The options of `rlrec export` that only some formats take."""

    fps: float | None = None
    task: str | None = None
    keys: tuple[tuple[str, str], ...] = ()
    """The two sides of each --key."""
    lossless: bool = False
    validation: float | None = None
    raw_actions: bool = False
    cost_key: str | None = None


@dataclass
class Job:
    """The dataset and the options of one export, and what the format reports about it."""

    format: str
    contents: Contents
    """The dataset to export, with nothing private in its manifest."""
    sources: list[Source]
    """The sources with their private settings, to make their environments from."""
    output: Output
    options: ExportOptions
    trust: Trust
    progress: Progress
    left_out: list[str] = field(default_factory=list)
    """The dataset's columns that the export lacks."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user on what the format did to the values."""
    loader: str = ""
    """The call that loads the result. It names local folders, so no card has it."""
    front_matter: JsonObject = field(default_factory=dict)
    """The fields that the format adds to the front matter of its dataset card."""
    added: dict[str, Callable[[Contents], Added]] = field(default_factory=dict)
    """Maps the path of each column that the export derives to the function that computes it."""
    used: set[str] = field(default_factory=set)
    """The dataset's columns that are exported, which `report_left_out` must not report."""
    twin: Output | None = None
    """The second file of a format that has one. An old one is removed if none is built."""
    bounds_scaled: Space | None = None
    """The action space before this export's `--filter scale-actions`, or None without that."""
    allows_missing_finals: bool = False
    """Whether a step without its next observation may be dropped, or given zeros for it."""
    _overlaid: tuple[Contents, int, View] | None = None

    @property
    def view(self) -> View:
        """The episodes to export, with the `added` columns."""
        if self._overlaid is None or self._overlaid[:2] != (self.contents, len(self.added)):
            added = {path: make(self.contents) for path, make in self.added.items()}
            self._overlaid = self.contents, len(added), with_columns(self.contents.view, added)
        return self._overlaid[2]

    @property
    def path(self) -> str:
        """The path at which to build the file or folder."""
        return self.output.building.path

    @property
    def observations(self) -> dict[str, Any]:
        """The space of each leaf of the observations, by its path."""
        return leaves(self.contents.observation_space, OBSERVATIONS)

    @property
    def actions(self) -> dict[str, Any]:
        return leaves(self.contents.action_space, ACTIONS)

    @functools.cached_property
    def origins(self) -> list[Origin]:
        """What each import noted of its file, or [] unless all data came from this format."""
        given = [source.get("origin") for source in self.contents.manifest.sources]
        origins = [each for each in given if each and each["format"] == self.format]
        return origins if len(origins) == len(given) else []

    @functools.cached_property
    def origin(self) -> Origin | None:
        """The original names and details of a dataset that was all imported from this format.

        It is None for any other dataset. For several imports it has each column's first name, and
        the details on which they agree.
        """
        if not (origins := self.origins):
            return None
        names = dict(ChainMap(*(each["names"] for each in origins)))
        details = _agreed([each["details"] for each in origins])
        return {**origins[0], "names": names, "details": details}

    @property
    def imported_names(self) -> dict[str, str]:
        """The name that each column had in this format, if the dataset was imported from it."""
        return self.origin["names"] if self.origin else {}

    @property
    def imported_details(self) -> JsonObject:
        """What the import noted for an export back to this format, or {} if there was none."""
        return self.origin["details"] if self.origin else {}

    def unanimous(self, pick: Callable[[JsonObject], JsonObject]) -> JsonObject:
        """Returns the file-wide facts on which all imports agree, and notes the rest as left out.

        `pick` takes the details that one import noted, and returns those about its whole file.
        """
        picked = [pick(origin["details"]) for origin in self.origins]
        facts = dict(ChainMap(*picked))
        if lost := [key for key in facts if any(each.get(key) != facts[key] for each in picked)]:
            self.notes.append(f"Left out, since the joined imports differ in it: {listed(lost)}.")
        return {key: value for key, value in facts.items() if key not in lost}

    @property
    def came_from_format(self) -> bool:
        """Whether every episode was imported from this job's format, by this release or by 0.2."""
        manifest = self.contents.manifest
        inputs = [each for entry in manifest.history for each in entry["inputs"]]
        formats = {old_import_format(each) for each in inputs if "format" in each}
        are_imported = all(each["policy"]["kind"] == "imported" for each in manifest.sources)
        return bool(self.origin) or (are_imported and formats == {self.format})

    def paths(self, *roots: str) -> list[str]:
        """Returns the paths of the exported view's columns at or below these roots."""
        return paths_under(self.view.schema, *roots)

    def report_left_out(self, paths: Iterable[str] = ()) -> None:
        """Reports every column as left out, except the transitions, `used` and `paths`."""
        # Returns follow from the rewards, a sole source's index is always 0, and no trainer needs
        # the episodes' numbers.
        implied = [columns.RETURNS, columns.NUMBERS]
        if len(self.contents.manifest.sources) == 1:
            implied.append(columns.SOURCES)
        kept = {*self.paths(*columns.TRANSITION_ROOTS), *implied, *self.used, *paths}
        self.leave_out(path for path in self.contents.view.schema if path not in kept)

    def leave_out(self, paths: Iterable[str]) -> None:
        self.left_out = list(dict.fromkeys([*self.left_out, *paths]))

    def refuse(self, what: str, advice: str) -> NoReturn:
        raise RlrecError(f"The {self.format} format cannot hold {what}. {advice}")

    def report(self, steps: int) -> None:
        self.progress("steps exported", steps, self.view.steps)


def _agreed(details: list[JsonObject]) -> JsonObject:
    """Merges nested dicts, and leaves out each key whose values differ between them."""
    agreed = {}
    for key in dict.fromkeys(key for each in details for key in each):
        values = [each[key] for each in details if key in each]
        if all(isinstance(value, dict) for value in values):
            agreed[key] = _agreed(values)
        elif all(value == values[0] for value in values):
            agreed[key] = values[0]
    return agreed
