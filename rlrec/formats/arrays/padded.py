"""Arrays of shape (episodes, steps, ...), with or without a mask. `rlrec pad` writes such."""

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, warn
from rlrec.base.wording import counted
from rlrec.datasets.manifest import PADDED_ATTRIBUTE
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.roles import FINAL_OBSERVATIONS, FLAGS, LENGTHS, MASK, SEEDS, Roles
from rlrec.formats.importing.rows import Merged, Places, Rows, as_flags, blocks_of
from rlrec.formats.importing.source import Request
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, is_episode_path, paths_under

_BY_ROW = [root.removeprefix("episodes/") for root in columns.EPISODE_ROOTS]
_BY_ROW.remove("returns")  # in a batch, these are the returns to go of each step


def unpad(file: ArrayFile, roles: Roles, request: Request) -> None:
    """Put the episodes end to end, if the arrays have an axis for them."""
    is_own = PADDED_ATTRIBUTE in file.attributes
    if not (is_own or _has_two_axes(file, roles, request.time_major)):
        if request.time_major:
            raise UsageError(
                f"--time-major is for arrays of shape (steps, environments, ...), and {file.name} "
                "has none. Drop it."
            )
        return
    grid = _Grid(file, roles, request.time_major)
    grid.check_shapes()
    starts, lengths = grid.spans(request.episode_length)
    rows = np.flatnonzero(lengths)
    if not len(rows):
        raise RlrecError(f"{file.name} holds no steps.")
    starts, lengths = starts[rows], lengths[rows]
    file.layout = "arrays of shape (episodes, steps, ...)"
    if request.time_major:
        file.layout = "arrays of shape (steps, environments, ...)"
    last_rows = np.arange(len(rows))
    if is_own:
        file.layout, last_rows = "rlrec's padded batch", _take_over_own(file, roles)
    by_row = {name for role in (FINAL_OBSERVATIONS, SEEDS) for name in roles.under(role).values()}
    for name, array in file.arrays.items():
        surplus = None if name in by_row or is_episode_path(name) else grid.surplus(array)
        if surplus is not None:
            places = grid.places(rows, starts, lengths + surplus, surplus)
            file.arrays[name] = array.merged().taken(int((lengths + surplus).sum()), places)
        elif array.length == grid.count:
            file.arrays[name] = array.taken(len(last_rows), rows[last_rows].__getitem__)
    file.cuts = np.cumsum(lengths)[last_rows]


def _has_two_axes(file: ArrayFile, roles: Roles, time_major: bool) -> bool:
    """Flat arrays with vector rewards can look the same, so the other arrays decide."""
    observations, actions = roles.first(OBSERVATIONS), roles.first(ACTIONS)
    if file.cuts is not None or file.is_own or min(len(observations.shape), len(actions.shape)) < 2:
        return False
    if _Grid(file, roles, time_major).surplus(observations) is None:
        return False
    grid = actions.shape[:2]
    shapes = {role: roles.first(role).shape for role in (MASK, REWARDS, *FLAGS) if role in roles}
    if time_major or (shapes.get(MASK) == grid and grid[1] > 1):
        return True
    if LENGTHS in roles and (lengths := roles.first(LENGTHS)).shape == grid[:1]:
        return lengths.is_numbers and bool(lengths.rows[:].sum() > grid[0])
    if any(shape[:2] != grid for role, shape in shapes.items() if role != MASK):
        return False
    if grid[1] == 1:
        return len(observations.shape) > 2 and len(actions.shape) > 2
    has_flags = bool(shapes.keys() & set(FLAGS))
    return has_flags or len(observations.shape) > 2 or observations.rows.dtype.kind in "iu"


def _take_over_own(file: ArrayFile, roles: Roles) -> np.ndarray:
    """Name the arrays as a dataset does. Returns each episode's last row, as it may be split."""
    episodes = file.arrays["episode_indices"].rows[:]
    for name in ("episode_indices", "start_steps", "valids"):
        del file.arrays[name]
    for name in paths_under(file.arrays, *_BY_ROW):
        if name not in roles.names.values():
            file.arrays[f"episodes/{name}"] = file.arrays.pop(name)
    return np.flatnonzero(np.diff(episodes, append=-1))


class _Grid:
    """`count` rows of `width` steps, whichever axis comes first."""

    def __init__(self, file: ArrayFile, roles: Roles, time_major: bool) -> None:
        self._file, self._roles, self._time_major = file, roles, time_major
        self.count, self.width = self._sizes(roles.first(ACTIONS))

    def _sizes(self, array: Array) -> tuple[int, ...]:
        return array.shape[:2][:: -1 if self._time_major else 1]

    def surplus(self, array: Array) -> int | None:
        """1 if it has T+1 steps in a row, 0 if it has T, and else None."""
        fitting = {(self.count, self.width + surplus): surplus for surplus in (0, 1)}
        return fitting.get(self._sizes(array))  # type: ignore[arg-type]

    def check_shapes(self) -> None:
        if not self.count * self.width:
            raise RlrecError(f"{self._file.name} holds no steps.")
        for role, allowed in ((OBSERVATIONS, (0, 1)), (ACTIONS, (0,)), (REWARDS, (0,))):
            for name in self._roles.under(role).values():
                if self.surplus(array := self._file.arrays[name]) not in allowed:
                    raise RlrecError(
                        f"{self._file.name} has {self.count:,} rows of {self.width:,} steps, but "
                        f"{name} has shape {array.shape}. Correct it."
                    )

    def places(
        self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray, surplus: int
    ) -> Places:
        stops = np.cumsum(lengths)

        def places(numbers: np.ndarray) -> np.ndarray:
            at = stops.searchsorted(numbers, "right")
            steps = starts[at] + numbers - (stops[at] - lengths[at])
            if self._time_major:
                return steps * self.count + rows[at]
            return rows[at] * (self.width + surplus) + steps

        return places

    def spans(self, episode_length: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Where the steps of each row start, and how many there are."""
        file, roles, zeros = self._file, self._roles, np.zeros(self.count, np.int64)
        if MASK in roles and (found := self._masked_spans()):
            return found
        if LENGTHS in roles and roles.first(LENGTHS).shape:
            name = roles.names.pop(LENGTHS)
            lengths = file.arrays.pop(name).rows[:]
            fits = lengths.size == self.count and lengths.dtype.kind in "iuf"
            if not fits or not np.isin(lengths, np.arange(self.width + 1)).all():
                raise RlrecError(
                    f"{name} in {file.name} must hold a length from 0 to {self.width} for each of "
                    f"the {self.count} episodes. Correct it, or leave it out with --key lengths=."
                )
            file.uses[name] = "the length of each episode"
            return zeros, lengths.reshape(-1).astype(np.int64)
        lengths = self._unpadded_lengths(episode_length)
        if short := int(np.count_nonzero(lengths < self.width)):
            warn(
                f"{file.name} has no mask. The ends of {counted(short, 'row')} look like padding, "
                "and are left out. If they are not, give a mask with --key mask=PATH, or the "
                "lengths with --key lengths=PATH."
            )
        return zeros, lengths

    def _masked_spans(self) -> tuple[np.ndarray, np.ndarray] | None:
        name = self._roles.names[MASK]
        if self.surplus(self._file.arrays[name]) != 0:
            self._roles.drop(MASK, "has no value for each step of each episode")
            return None
        mask = self._flags(name)
        if (np.count_nonzero(np.diff(mask, axis=1, prepend=False) & mask, axis=1) > 1).any():
            self._roles.drop(MASK, "has gaps within an episode")
            return None
        del self._file.arrays[name], self._roles.names[MASK]
        self._file.uses[name] = "the steps that are not padding"
        return mask.argmax(axis=1), mask.sum(axis=1)

    def _unpadded_lengths(self, episode_length: int | None) -> np.ndarray:
        """Padding is zeros or NaN after a row's last step, or what follows a flag that stays."""
        roles, arrays = self._roles, self._file.arrays
        flagged = np.zeros((self.count, self.width), bool)
        for role in FLAGS:
            if role in roles and self.surplus(roles.first(role)) == 0:
                flagged |= self._flags(roles.names[role])
        names = [*roles.under(ACTIONS).values(), *roles.under(REWARDS).values()]
        filled = np.any([self._filled(arrays[name]) for name in names], axis=0)
        firsts = np.where(flagged.any(axis=1), flagged.argmax(axis=1) + 1, self.width)
        stays = flagged.sum(axis=1) == self.width - firsts + 1
        is_padding = (_filled_lengths(filled) <= firsts) | (stays & flagged[:, -1])
        if is_padding.all() and flagged.any():
            return firsts
        if flagged.any():
            if not self._time_major:
                warn(
                    f"The rows of {self._file.name} go on after an end flag, so each is read as "
                    "several episodes. If the first axis is time, add --time-major."
                )
            return np.full(self.count, self.width)
        observations = roles.first(OBSERVATIONS)
        if episode_length or observations.rows.dtype.kind != "f":
            return np.full(self.count, self.width)
        surplus = self.surplus(observations) or 0
        lengths = np.maximum(
            _filled_lengths(filled), _filled_lengths(self._filled(observations)) - surplus
        )
        return np.where(lengths > 0, lengths, self.width)

    def _flags(self, name: str) -> np.ndarray:
        merged = Merged(self._file.arrays[name].rows)
        return self._as_rows([as_flags(block, name) for _, block in blocks_of(merged)])

    def _filled(self, array: Array) -> np.ndarray:
        """For each step, whether it holds anything but zeros and NaN."""
        merged: Rows = Merged(array.rows)
        blocks = (block.reshape(len(block), -1) for _, block in blocks_of(merged))
        return self._as_rows([((each != 0) & (each == each)).any(axis=1) for each in blocks])

    def _as_rows(self, blocks: list[np.ndarray]) -> np.ndarray:
        flat = np.concatenate(blocks)
        return flat.reshape(-1, self.count).T if self._time_major else flat.reshape(self.count, -1)


def _filled_lengths(filled: np.ndarray) -> np.ndarray:
    """One past the last step of each row that holds anything."""
    return np.where(filled.any(axis=1), filled.shape[1] - filled[:, ::-1].argmax(axis=1), 0)
