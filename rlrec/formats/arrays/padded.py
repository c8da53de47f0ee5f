"""Arrays of shape (episodes, steps, ...), with or without a mask. `rlrec pad` writes such."""

import numpy as np

from rlrec.base.errors import RlrecError, UsageError, warn
from rlrec.base.wording import counted
from rlrec.datasets.manifest import PADDED_ATTRIBUTE
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.markers import marks_long_episodes
from rlrec.formats.arrays.roles import (
    FINAL_OBSERVATIONS,
    FLAGS,
    INVERTED,
    LENGTHS,
    MASK,
    SEEDS,
    Roles,
)
from rlrec.formats.importing.rows import Merged, Places, Rows, as_flags, blocks_of
from rlrec.formats.importing.source import Request
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, is_episode_path, paths_under

_BY_ROW = [root.removeprefix("episodes/") for root in columns.EPISODE_ROOTS]
_BY_ROW.remove("returns")  # in a batch, these are the returns to go of each step


def unpad(file: ArrayFile, roles: Roles, request: Request) -> None:
    """Put the episodes end to end, if the arrays have an axis for them."""
    is_own = PADDED_ATTRIBUTE in file.attributes
    if not (is_own or _has_two_axes(file, roles, request)):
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


def _has_two_axes(file: ArrayFile, roles: Roles, request: Request) -> bool:
    """Flat arrays of vectors or images can look the same, so the other arrays decide."""
    observations, actions = roles.first(OBSERVATIONS), roles.first(ACTIONS)
    if file.cuts is not None or file.is_own or min(len(observations.shape), len(actions.shape)) < 2:
        return False
    surplus = _Grid(file, roles, request.time_major).surplus(observations)
    if surplus is None or roles.names.get(ACTIONS) in file.joined:
        return False
    count, width = grid = actions.shape[:2]
    shapes = {role: roles.first(role).shape for role in (MASK, REWARDS, *FLAGS) if role in roles}
    if request.time_major or (shapes.get(MASK) == grid and width > 1):
        return True
    if marks_long_episodes(roles, count) or shapes.get(REWARDS, grid)[:2] != grid:
        return False
    if LENGTHS in roles and (lengths := roles.first(LENGTHS)).shape == (count,):
        return lengths.is_numbers and (
            len(observations.shape) > 2 or np.isin(lengths.rows[:], range(width + 1)).all().item()
        )
    if any(shape[:2] != grid for role, shape in shapes.items() if role != MASK):
        return False
    if width == 1:  # as a vector environment of one logs its steps
        return bool(surplus) and len(observations.shape) > 2 and len(actions.shape) > 2
    if shapes.keys() & set(FLAGS):
        return True
    may_be_steps = len(observations.shape) > 2 or observations.rows.dtype.kind in "iu"
    return may_be_steps and (request.episode_length or 0) <= width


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
        flagged, filled = self._flagged(), self._acted()
        if MASK not in self._roles.given and (mask != flagged).all() and (filled & flagged).any():
            self._roles.drop(MASK, "is 1 - dones")
            return None
        is_suspect = (filled.any(axis=1) & ~(filled & mask).any(axis=1)).mean() >= 0.5
        if is_suspect and MASK not in self._roles.given:
            warn(
                f"In many rows of {self._file.name}, {name} leaves out every step that holds "
                f"anything. If it marks the padding, add --key mask={INVERTED}{name}."
            )
        del self._file.arrays[name], self._roles.names[MASK]
        self._file.uses[name] = "the steps that are not padding"
        return mask.argmax(axis=1), mask.sum(axis=1)

    def _unpadded_lengths(self, episode_length: int | None) -> np.ndarray:
        """Padding is zeros or NaN after a row's last step, or what follows a flag that stays."""
        roles, flagged, filled = self._roles, self._flagged(), self._acted()
        firsts = np.where(flagged.any(axis=1), flagged.argmax(axis=1) + 1, self.width)
        stays = flagged.sum(axis=1) == self.width - firsts + 1
        is_padding = (_filled_lengths(filled) <= firsts) | (stays & flagged[:, -1])
        doubt, has_flags = None, any(role in roles for role in FLAGS)
        if flagged.any() and not is_padding.all():
            doubt = "go on after an end flag, so each is read as several episodes"
        elif has_flags and self.count > self.width and flagged.any(axis=1).mean() < 0.5:
            doubt = "mostly have no end flag, and each is an episode"
        if doubt and not self._time_major:
            warn(
                f"The rows of {self._file.name} {doubt}. If the first axis is time, add "
                "--time-major."
            )
        if flagged.any():
            return firsts if is_padding.all() else np.full(self.count, self.width)
        observations = roles.first(OBSERVATIONS)
        if episode_length or observations.rows.dtype.kind != "f":
            return np.full(self.count, self.width)
        surplus = self.surplus(observations) or 0
        lengths = np.maximum(
            _filled_lengths(filled), _filled_lengths(self._filled(observations)) - surplus
        )
        return np.where(lengths > 0, lengths, self.width)

    def _flagged(self) -> np.ndarray:
        roles, flagged = self._roles, np.zeros((self.count, self.width), bool)
        for role in FLAGS:
            if role in roles and self.surplus(roles.first(role)) == 0:
                flagged |= self._flags(roles.names[role])
        return flagged

    def _acted(self) -> np.ndarray:
        """For each step, whether its action or reward holds anything."""
        names = [*self._roles.under(ACTIONS).values(), *self._roles.under(REWARDS).values()]
        return np.any([self._filled(self._file.arrays[name]) for name in names], axis=0)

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
