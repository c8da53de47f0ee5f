"""robomimic's HDF5 file, with a group for each demonstration.

A dataset that was imported from such a file gets that file's arrays back, each with its own rows.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import h5py
import numpy as np

from rlrec.base.threads import in_threads
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.trims import is_edited_in_time, is_thinned
from rlrec.formats.exchange import PROVENANCE, provenance_of_meta
from rlrec.formats.exporting import aligned, demonstrations, fit
from rlrec.formats.exporting.endings import settle_if_any_final
from rlrec.formats.exporting.features import (
    ACTION,
    ARRAY,
    OBSERVATION,
    OTHER,
    Convention,
    Feature,
    features_of,
    paths_of,
)
from rlrec.formats.exporting.imported import extra_row_column, lacks_array, stored_value
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows, each_episode
from rlrec.formats.exporting.splits import splits_to_write
from rlrec.formats.exporting.tasks import episode_tasks
from rlrec.formats.robomimic import attributes
from rlrec.formats.robomimic.attributes import DemoAttributes
from rlrec.formats.robomimic.layout import (
    DEMO_NAMES,
    FLAT,
    INITIAL_STATE,
    STATES,
    SUCCESS,
    Original,
)
from rlrec.stores import codecs
from rlrec.stores.array_files import Pieces, new_hdf5, write_hdf5
from rlrec.stores.hdf5 import write_chunk
from rlrec.values import columns
from rlrec.values.columns import REWARDS, SPARE_ROW, paths_under
from rlrec.values.jsontext import from_json

_VALIDATION_SHARE = 0.1
_OBS, _NEXT_OBS, _DONES = "obs/", "next_obs/", "dones"
_FLAGS = {"terminated": columns.TERMINATEDS, "truncated": columns.TRUNCATEDS}
_CONVENTION = Convention(
    FLAT, "actions", "image", "{}_image", "{}_depth", reserved=(REWARDS, _DONES, *_FLAGS),
    skips_absent_arrays=True,
)  # fmt: skip

_IMPORTED_STATES = f"{columns.EXTRAS}/{STATES}"
"""The column of an import's `states` whose layout is unknown, as in imports of rlrec 0.2."""


class _Target(NamedTuple):
    """An HDF5 array that holds a range of a feature's T+1 rows, as `obs` and `next_obs` do."""

    name: str
    first: int = 0
    beyond_steps: int | None = 0
    """How many more rows than steps the array has. None stands for a single row."""

    def rows(self, steps: int) -> int:
        return 1 if self.beyond_steps is None else steps + self.beyond_steps


def write(job: Job) -> None:
    """Exports the dataset as robomimic's HDF5 file, with a group for each episode."""
    original = attributes.layout_to_write(job)
    features = features_of(job, _CONVENTION._replace(keeps_origin=bool(original)))
    actions = [each for each in features if each.role == ACTION]
    if any(each.name != _CONVENTION.action and not each.is_original for each in actions):
        job.refuse("the actions under another name", "Drop that --key.")
    fit.need_unit_actions(job, paths_of(actions))
    writer = _DemoWriter(job, features, original)
    names, tasks = _demo_names(job, original), episode_tasks(job)
    splits = splits_to_write(job, _VALIDATION_SHARE, "valid")
    job.report_left_out([columns.TASKS, *writer.kept])
    with new_hdf5(job.path) as file:
        file.attrs[PROVENANCE] = provenance_of_meta(demonstrations.kept_meta(job))
        data = file.create_group("data")
        for episode in each_episode(job, writer.paths):
            writer.write(data.create_group(names[episode.index]), episode, tasks[episode.index])
        for name, episodes in splits.items():
            file[f"mask/{name}"] = np.array([names[index] for index in episodes], "S")
        attributes.write_attributes(data, file, writer.file_attributes, original)


def _demo_names(job: Job, original: Original | None) -> list[str]:
    """Returns each episode's group name: as it was imported, or else demo_0, demo_1, ..."""
    if original and DEMO_NAMES in job.view.schema:
        texts = job.view.column(DEMO_NAMES).values
        if all(texts) and len(set(texts)) == len(texts):
            job.used.add(DEMO_NAMES)
            return list(map(from_json, texts))
    return [f"demo_{index}" for index in range(len(job.view))]


class _DemoWriter:
    """Writes an episode's arrays and attributes into its group of a robomimic file.

    `original` is the layout of the file that the dataset was imported from, if any. With
    `is_after`, as in LIBERO, each array has T+1 rows, and a row's observation follows its action.
    """

    def __init__(self, job: Job, features: list[Feature], original: Original | None) -> None:
        self._job, self._original = job, original
        self.is_after = bool(original and original.is_after)
        self._has_finals = settle_if_any_final(job)
        rows = job.view.steps + (len(job.view) if self.is_after else 0)
        self.file_attributes = attributes.file_attributes(job, original, rows)
        self._attributes = DemoAttributes(job, original, self.file_attributes)
        if rewards := demonstrations.reward_feature(job, REWARDS):
            features = [*features, rewards]
        self._has_new_ends = not original or is_edited_in_time(job.contents)
        """Whether the end flags are rlrec's. Imported ones do not fit episodes that were cut."""
        if self._has_new_ends:
            features = [each for each in features if each.name not in (_DONES, *_FLAGS)]
        made = {t.name for each in features for t in self._targets(each) if t.name != each.name}
        features = [
            each
            for each in features
            if each.role != OTHER or not each.is_original or each.name not in made
        ]
        self._features = [(each, self._targets(each)) for each in features]
        self._spares = {each.name: extra_row_column(job, each.paths) for each in features}
        written = {target.name for _, targets in self._features for target in targets}
        self._flags = [
            name
            for name in (_DONES, *_FLAGS)
            if self._has_new_ends or (name not in written and original and name in original.types)
        ]
        has_states = original or paths_under(written, STATES)
        self._states = None if has_states else _FlatStates(job)
        names = job.imported_names if original else {}
        self._single_values = {
            name: path
            for path, name in names.items()
            if original
            and name in original.once
            and columns.is_episode_path(path)
            and name not in written
        }
        surplus_states = f"{SPARE_ROW}/{STATES}"
        self._surplus_states = surplus_states if original and surplus_states not in names else None
        """The column of the rows that `states` had after those of its steps."""
        self.paths = [*paths_of(features), *_FLAGS.values()]
        kept = [
            *self._attributes.columns.values(),
            *self._single_values.values(),
            *self._spares.values(),
        ]
        self.kept = list(filter(None, [*kept, self._surplus_states]))
        self._add_notes()

    def _add_notes(self) -> None:
        notes = self._job.notes
        if self.is_after:
            notes.append(
                "As in the file that was imported, row t has the observation after action t."
            )
        if self._has_new_ends:
            notes.append(
                "`dones` marks truncations too. `terminated` and `truncated` tell them apart."
            )
        if self._original is None and not self._has_finals:
            notes.append("No episode has its final observation, so next_obs is left out.")
        if is_thinned(self._job.contents):
            notes.append("After --every, the steps are further apart than the environment's.")

    def _targets(self, feature: Feature) -> list[_Target]:
        """Returns the arrays that hold a feature, as under `obs` and under `next_obs`."""
        name, original = feature.name, self._original
        if feature.role == OBSERVATION and not feature.is_original:
            name = _OBS + name.removeprefix(_OBS)
        has_final = self._has_final_row(feature)
        initial = INITIAL_STATE + name.removeprefix(STATES)
        if original and has_final and feature.role == OBSERVATION and initial in original.once:
            return [_Target(initial, 0, None), _Target(name, 1)]
        if original and (self.is_after or (name in original.long and has_final)):
            return [_Target(name, 0, 1)]
        following = _NEXT_OBS + name.removeprefix(_OBS)
        has_next = has_final and name.startswith(_OBS)
        return [_Target(name), _Target(following, 1)] if has_next else [_Target(name)]

    def _has_final_row(self, feature: Feature) -> bool:
        """Returns whether a feature has a value that goes with each final observation."""
        are_stored = all(path == aligned.own_path(path) for path in feature.paths)
        if feature.role == OBSERVATION and are_stored:
            return self._has_finals
        return all(
            aligned.final_of_shifted_info(path) in self._job.view.schema for path in feature.paths
        )

    def write(self, demo: h5py.Group, episode: EpisodeRows, task: str) -> None:
        original = self._original
        for feature, targets in self._features:
            if not (feature.is_original and lacks_array(self._job, episode, feature.paths)):
                self._write_feature(demo, feature, targets, episode)
        rows = episode.length + self.is_after
        for name in self._flags:
            write_hdf5(demo, name, rows, self._flag_rows(name, episode))
        if self._states:
            write_hdf5(demo, STATES, rows, self._states.of(episode))
        for name, (dtype, shape) in original.types.items() if original else ():
            if original and name in self._single_values:
                if (value := stored_value(episode.row, self._single_values[name])) is not None:
                    demo[name] = np.array([value] if original.once[name] else value, dtype)
            elif 0 in shape and name not in demo:
                demo[name] = np.zeros((rows, *shape), dtype)
        attributes.write_attributes(demo, demo, self._attributes.of(episode, task), original)

    def _rows(self, feature: Feature, episode: EpisodeRows) -> Iterator[np.ndarray]:
        """Returns a feature's T+1 rows in blocks: one for each step, and one more.

        The extra row comes last, or first for actions and the like in a file with `is_after`.
        """
        extra_row = feature.final_row(episode.row, self._spares[feature.name])
        steps = map(feature.rows, episode.blocks(feature.paths))
        comes_first = self.is_after and not self._has_final_row(feature)
        return (
            itertools.chain([extra_row], steps)
            if comes_first
            else itertools.chain(steps, [extra_row])
        )

    def _write_feature(
        self, demo: h5py.Group, feature: Feature, targets: list[_Target], episode: EpisodeRows
    ) -> None:
        """Writes a feature's arrays. One that was imported is written as its file had it."""
        if feature.kind not in (ARRAY, columns.TEXT):
            _write_frames(demo, feature, targets, episode.length, self._rows(feature, episode))
            return
        original = self._original if feature.is_original else None
        is_json = self._job.view.schema[feature.paths[0]].dtype == columns.JSON
        for target in targets:
            name, count = target.name, target.rows(episode.length)
            pieces = _span(self._rows(feature, episode), target.first, count)
            if original and name == SUCCESS and name in original.attributes.keys() - original.types:
                demo.attrs[name] = list(pieces)[-1][-1]
                continue
            # The import made JSON of an array whose width differs among the demonstrations.
            if original and is_json and name in original.types:
                spare = stored_value(episode.row, f"{SPARE_ROW}/{name}")
                pieces = _as_numbers(pieces, original.types[name][0], spare)
            if original and name == STATES and self._surplus_states:
                pieces, count = _with_appended(
                    pieces, count, stored_value(episode.row, self._surplus_states)
                )
            write_hdf5(demo, name, count, pieces)

    def _flag_rows(self, name: str, episode: EpisodeRows) -> Iterator[np.ndarray]:
        """Yields the rows of `dones`, `terminated` or `truncated`, in their imported dtype."""
        original = None if self._has_new_ends else self._original
        dtype, shape = original.types[name] if original else ("i8" if name == _DONES else bool, ())
        paths = [_FLAGS.get(name, columns.TERMINATEDS)]
        if name == _DONES and (
            original is None or original.are_all_done or _FLAGS.keys() <= original.types.keys()
        ):
            paths.append(columns.TRUNCATEDS)
        if self.is_after:
            yield np.zeros((1, *shape), dtype)
        for block in episode.blocks(paths):
            flags = np.any([block[path].values for path in paths], axis=0)
            yield flags.astype(dtype).reshape(-1, *shape)


def _span(pieces: Pieces, first: int, count: int) -> Iterator[np.ndarray]:
    """Yields `count` rows from blocks, beginning with the row numbered `first`."""
    done = 0
    for piece in pieces:
        if len(own := piece[max(0, first - done) : max(0, first + count - done)]):
            yield own
        done += len(piece)


def _as_numbers(pieces: Pieces, dtype: str, spare: object) -> Iterator[np.ndarray]:
    """Yields rows of JSON as one array. An empty row becomes `spare`, or zeros if that is None."""
    rows = [from_json(text) if text else spare for piece in pieces for text in piece]
    zeros = np.zeros_like(next(row for row in rows if row is not None))
    yield np.array([zeros if row is None else row for row in rows], dtype)


def _with_appended(pieces: Pieces, count: int, rest: object) -> tuple[Iterator[np.ndarray], int]:
    """Returns the blocks and their number of rows, with the rows of `rest` appended."""
    pieces = iter(pieces)
    first = next(pieces)
    more = first[:0] if rest is None else np.array(rest, first.dtype)
    more = more if more.shape[1:] == first.shape[1:] else first[:0]
    return itertools.chain([first], pieces, [more]), count + len(more)


def _write_frames(
    demo: h5py.Group, feature: Feature, targets: list[_Target], steps: int, pieces: Pieces
) -> None:
    """Writes a camera with a chunk for each frame, which is compressed once for all `targets`."""
    layout = {"chunks": (1, *feature.shape), "compression": codecs.GZIP_LEVEL}
    arrays = [
        demo.create_dataset(each.name, (each.rows(steps), *feature.shape), feature.dtype, **layout)
        for each in targets
    ]
    count = max(each.first + each.rows(steps) for each in targets)
    frames = itertools.chain.from_iterable(_span(pieces, 0, count))
    for number, chunk in enumerate(in_threads(codecs.deflate_array, frames)):
        for array, target in zip(arrays, targets):
            if 0 <= (row := number - target.first) < target.rows(steps):
                write_chunk(array, (row, 0, 0, 0), chunk)


class _FlatStates:
    """The array `states`: the time, `qpos` and `qvel` before each action, as far as known."""

    def __init__(self, job: Job) -> None:
        self._contents = contents = job.contents
        known = {aligned.WHOLE_STATE, *aligned.JOINTS}.intersection(aligned.state_paths(contents))
        whole = [path for path in known if not aligned.lacks_some(contents, path)]
        joints = [path for path in aligned.JOINTS if path in known]
        imported = contents.view.schema.get(_IMPORTED_STATES)
        self._paths: list[str] = []
        self._lacks_time = False
        if joints and set(joints) <= set(whole):
            self._paths, parts = joints, joints
            if aligned.WHOLE_STATE in whole:
                self._paths, parts = [aligned.WHOLE_STATE, *joints], ["the time", *joints]
            elif all(recipe_of_source(each).sim_state for each in contents.manifest.sources):
                self._lacks_time, parts = True, ["0 for the time", *joints]
            job.notes.append(f"`states` is {' + '.join(parts)}, as they were before each action.")
            job.used |= {*joints, *map(aligned.reset_path, joints)}
        elif imported and not (imported.is_text or imported.masked):
            self._paths = [_IMPORTED_STATES]
            job.used.add(_IMPORTED_STATES)
        else:
            job.notes.append(
                "`states` is empty, since some steps lack the simulator's state. For MuJoCo, "
                "`rlrec replay --sim-state` adds it."
            )

    def of(self, episode: EpisodeRows) -> Iterator[np.ndarray]:
        view = self._contents.view
        first, size = int(view.offsets[episode.index]), view.block_rows(self._paths)
        for start in range(first, first + episode.length, size):
            stop = min(start + size, first + episode.length)
            parts = [self._part(path, start, stop) for path in self._paths]
            if self._lacks_time or not parts:
                parts.insert(0, np.zeros((stop - start, int(self._lacks_time))))
            yield np.hstack(parts)

    def _part(self, path: str, start: int, stop: int) -> np.ndarray:
        """Returns the columns of `states` that the info `path` gives, for these steps."""
        if path == _IMPORTED_STATES:
            column = self._contents.view.read_steps(start, stop, [path])[path]
        else:
            column = aligned.states_before(self._contents, path, start, stop)
        values = column.values.reshape(stop - start, -1)
        return values[:, :1] if path == aligned.WHOLE_STATE else values
