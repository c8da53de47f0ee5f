"""The array `states` of a robomimic export, as robosuite flattens a simulator's state."""

from collections.abc import Iterator

import numpy as np

from rlrec.formats.exporting import sim_states
from rlrec.formats.exporting.aligned import reset_path
from rlrec.formats.exporting.episodes import EpisodeRows
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.sim_states import JOINTS, WHOLE_STATE, states_before
from rlrec.formats.robomimic.layout import STATES
from rlrec.values.columns import EXTRAS

_IMPORTED = f"{EXTRAS}/{STATES}"
"""The states of an import whose layout is not known any more, as one of rlrec 0.2 is not."""


class FlatStates:
    """The time, `qpos` and `qvel` before each action, or as much of them as the dataset has."""

    def __init__(self, job: Job) -> None:
        self._contents = contents = job.contents
        known = [
            path for path in sim_states.state_paths(contents) if path in (WHOLE_STATE, *JOINTS)
        ]
        whole = [path for path in known if not sim_states.lacks_some(contents, path)]
        joints, imported = (
            [path for path in JOINTS if path in known],
            contents.view.schema.get(_IMPORTED),
        )
        self._paths: list[str] = []
        self._lacks_time = False
        if joints and set(joints) <= set(whole):
            self._paths, parts = joints, joints
            if WHOLE_STATE in whole:
                self._paths, parts = [WHOLE_STATE, *joints], ["the time", *joints]
            elif all(source["recipe"].get("sim_state") for source in contents.manifest.sources):
                self._lacks_time, parts = True, ["0 for the time", *joints]
            job.notes.append(f"`states` is {' + '.join(parts)}, as they were before each action.")
            job.used |= {*joints, *map(reset_path, joints)}
        elif imported and not (imported.is_text or imported.masked):
            self._paths = [_IMPORTED]
            job.used.add(_IMPORTED)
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
        if path == _IMPORTED:
            column = self._contents.view.read_steps(start, stop, [path])[path]
        else:
            column = states_before(self._contents, path, start, stop)
        values = column.values.reshape(stop - start, -1)
        return values[:, :1] if path == WHOLE_STATE else values
