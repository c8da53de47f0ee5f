"""Arrays of shape (episodes, steps, ...), with or without a mask. `rlrec pad` writes such."""

import math
from collections.abc import Callable

import numpy as np

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.wording import counted
from rlrec.datasets.manifest import PADDED_ATTRIBUTE
from rlrec.formats.arrays.markers import marks_long_episodes
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile, key_flag
from rlrec.formats.importing.layouts import Layout
from rlrec.formats.importing.roles import (
    FINAL_OBSERVATIONS,
    FINAL_ROWS,
    FLAGS,
    INVERTED,
    LENGTHS,
    MASK,
    SEEDS,
    Roles,
)
from rlrec.formats.importing.rows import Merged, Places, as_flags, blocks_of
from rlrec.formats.importing.source import Request, several_datasets
from rlrec.values import columns
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, is_episode_path, paths_under

_SAMPLED_ROWS = 8
_EPISODE_ARRAYS = [root.removeprefix("episodes/") for root in columns.EPISODE_ROOTS]
_EPISODE_ARRAYS.remove("returns")  # in a batch, these are the returns to go of each step


def unpad(file: ArrayFile, roles: Roles, request: Request) -> None:
    """Puts the episodes end to end without padding, if the arrays have an axis for episodes."""
    is_own, time_major = PADDED_ATTRIBUTE in file.attributes, request.time_major
    if not (is_own or _has_two_axes(file, roles, request)):
        flags = [roles.first(role) for role in FLAGS if role in roles]
        is_of_files = file.layout == layouts.EPISODE_FILES
        if is_of_files and (time_major or any(math.prod(each.shape[1:]) > 1 for each in flags)):
            raise several_datasets(
                f"Each file of {file.name} holds several environments or episodes side by side."
            )
        if time_major and file.layout != layouts.EPISODE_LIST:
            raise UsageError(
                f"--time-major is for arrays of shape (steps, environments, ...), and {file.name} "
                "has none. Drop it."
            )
        return
    if time_major is None:
        time_major = not is_own and _is_time_major(file, roles, request)
    grid = _Grid(file, roles, time_major)
    grid.check_shapes()
    file.layout = layouts.TIME_MAJOR if time_major and not grid.evidence() else layouts.PADDED
    starts, lengths = grid.spans(request.episode_length)
    rows = np.flatnonzero(lengths)
    if not len(rows):
        raise RlrecError(f"{file.name} holds no steps.")
    starts, lengths = starts[rows], lengths[rows]
    last_rows = np.arange(len(rows))
    if is_own:
        file.layout, last_rows = Layout("rlrec's padded batch"), _rename_pad_arrays(file, roles)
    per_episode = {
        name for role in (FINAL_OBSERVATIONS, SEEDS) for name in roles.under(role).values()
    }
    for name, array in file.arrays.items():
        extra_steps = None if name in per_episode or is_episode_path(name) else grid.surplus(array)
        if extra_steps is not None:
            places = grid.places(rows, starts, lengths + extra_steps, extra_steps)
            file.arrays[name] = array.merged().taken(int((lengths + extra_steps).sum()), places)
        elif array.length == grid.count:
            file.arrays[name] = array.at(rows[last_rows])
    file.cuts = np.cumsum(lengths)[last_rows]


def _has_two_axes(file: ArrayFile, roles: Roles, request: Request) -> bool:
    """Returns whether the arrays have an axis of episodes and one of steps, in either order."""
    observations, actions = roles.first(OBSERVATIONS), roles.first(ACTIONS)
    if file.cuts is not None or file.is_own or min(len(observations.shape), len(actions.shape)) < 2:
        return False
    surpluses = {_Grid(file, roles, each).surplus(observations) for each in (False, True)}
    if surpluses == {None} or roles.names.get(ACTIONS) in file.joined:
        return False
    count, width = grid = actions.shape[:2]
    shapes = {
        role: roles.first(role).shape
        for role in (MASK, REWARDS, FINAL_ROWS, *FLAGS)
        if role in roles
    }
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
        return observations.shape[1] == 2 and len(observations.shape) > 2 and len(actions.shape) > 2
    if shapes.keys() & set(FLAGS):
        return True
    may_be_steps = len(observations.shape) > 2 or observations.rows.dtype.kind in "iu"
    return may_be_steps and (request.episode_length or 0) <= width


def _is_time_major(file: ArrayFile, roles: Roles, request: Request) -> bool:
    """Returns whether the first axis is time, and asks the user if the values do not show it."""
    by_rows, by_columns = (_Grid(file, roles, each) for each in (False, True))
    count, width = by_rows.count, by_rows.width
    if not count * width:
        return False
    if NEXT_OBSERVATIONS in roles and min(count, width) > 1:
        shares = by_rows.share_that_follows(), by_columns.share_that_follows()
        if max(shares) >= 0.5 and not min(shares):
            return shares[1] > shares[0]
    if (lead := by_columns.evidence() - by_rows.evidence()) != 0:
        return lead > 0
    if width == (request.episode_length or request.env_limit) != count:
        return False
    return file.ask(
        f"The arrays of {file.name} begin with the axes ({count:,}, {width:,}), and nothing shows "
        "which is time.",
        {
            f"they hold {count:,} steps of {width:,} environments or agents": "--time-major",
            f"they hold {count:,} episodes or environments, of {width:,} steps": "--no-time-major",
        },
    )


def _rename_pad_arrays(file: ArrayFile, roles: Roles) -> np.ndarray:
    """Renames the arrays of `rlrec pad` as a dataset's columns. Returns each episode's last row."""
    episodes = file.arrays["episode_indices"].rows[:]
    for name in ("episode_indices", "start_steps", "valids"):
        del file.arrays[name]
    for name in paths_under(file.arrays, *_EPISODE_ARRAYS):
        if name not in roles.names.values():
            file.arrays[f"episodes/{name}"] = file.arrays.pop(name)
    return np.flatnonzero(np.diff(episodes, append=-1))


class _Grid:
    """Padded arrays read as `count` rows of `width` steps, whichever of the axes comes first.

    A row is an episode or one environment's log. `roles` says which array holds what, `flagged` is
    true at each step with an end flag, and `stops` is one past each row's last real step.
    """

    def __init__(self, file: ArrayFile, roles: Roles, time_major: bool) -> None:
        self._file, self._roles, self._time_major = file, roles, time_major
        self.count, self.width = self._sizes(roles.first(ACTIONS))

    def _sizes(self, array: Array) -> tuple[int, ...]:
        sizes = array.shape[:2]
        return sizes[::-1] if self._time_major else sizes

    def surplus(self, array: Array) -> int | None:
        """Returns 0 if an array's rows have `width` steps, 1 if one more, and else None."""
        sizes = self._sizes(array)
        return next((more for more in (0, 1) if sizes == (self.count, self.width + more)), None)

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
        """Returns a function from a step's index without padding to its index in the padded array.

        The padded array's first two axes count as one. `starts` and `lengths` give the real steps
        of each of `rows`, and `surplus` is 1 for an array that is one step wider.
        """
        stops = np.cumsum(lengths)

        def places(numbers: np.ndarray) -> np.ndarray:
            at = stops.searchsorted(numbers, "right")
            steps = starts[at] + numbers - (stops[at] - lengths[at])
            if self._time_major:
                return np.asarray(steps * self.count + rows[at])
            return np.asarray(rows[at] * (self.width + surplus) + steps)

        return places

    def evidence(self) -> int:
        """Scores from 0 to 3 how strongly the values show that each row is one episode.

        3 is for shapes that only fit that reading, 2 for one end in every row, and 1 for padding.
        """
        roles, flagged = self._roles, self._flagged()
        observations = roles.first(OBSERVATIONS)
        if (surplus := self.surplus(observations)) is None:
            return 0
        of_episodes = [roles.first(role).shape for role in (LENGTHS, *FLAGS) if role in roles]
        if surplus or (self.count,) in of_episodes:
            return 3
        stops = np.full(self.count, self.width)
        if (mask := self._padding_mask()) is not None:
            stops = _filled_lengths(mask)
            is_padded = not mask.all()
        else:
            filled = self._acted() & ~self._after_a_flag_and_constant(flagged)
            if not flagged.any(axis=1).all():  # a zero action alone is too common to be padding
                filled |= observations.rows.dtype.kind != "f" or self._filled(observations)
            stops = _filled_lengths(filled)
            is_padded = bool(stops.all() and not filled.all() and filled.sum() == stops.sum())
        if not self._end_once(flagged, stops):
            return 0
        return 2 if flagged.any(axis=1).all() else int(is_padded)

    def share_that_follows(self) -> float:
        """Returns the share of sampled steps whose next observation is the following step's."""
        seen, following = (self._roles.first(each) for each in (OBSERVATIONS, NEXT_OBSERVATIONS))
        if seen.shape != following.shape or self.surplus(seen) != 0:
            return 0
        rows, zeros = np.arange(min(self.count, _SAMPLED_ROWS)), np.zeros(self.count, np.int64)
        firsts = self.places(rows, zeros, np.ones_like(rows), 0)(rows)
        seconds = firsts + (self.count if self._time_major else 1)
        same = following.merged().at(firsts).rows[:] == seen.merged().at(seconds).rows[:]
        return float(same.reshape(len(rows), -1).all(axis=1).mean())

    def _end_once(self, flagged: np.ndarray, stops: np.ndarray) -> bool:
        """Returns whether no row goes on after its first end flag, unless that flag stays set."""
        firsts = _first_stops(flagged)
        stays = (flagged.sum(axis=1) == self.width - firsts + 1) & flagged[:, -1]
        return bool(((stops <= firsts) | stays).all())

    def spans(self, episode_length: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the real steps of each row start, and how many there are."""
        file, roles, zeros = self._file, self._roles, np.zeros(self.count, np.int64)
        if (mask := self._padding_mask()) is not None:
            name, acted = roles.names.pop(MASK), self._acted()
            is_suspect = (acted.any(axis=1) & ~(acted & mask).any(axis=1)).mean() >= 0.5
            if is_suspect and MASK not in roles.given:
                file.ask(
                    f"In many rows of {file.name}, {name} leaves out every step with a value.",
                    {
                        "it marks the padding": key_flag(MASK, INVERTED + name),
                        "it does mark the steps": key_flag(MASK, name),
                    },
                )
            file.discard(name, "it tells the steps from the padding")
            return mask.argmax(axis=1), mask.sum(axis=1)
        roles.drop(MASK, "does not mark one run of steps in each episode")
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
        if padding := int((self.width - lengths).sum()):
            file.uses["padding"] = f"left out: {counted(padding, 'row')} after the ends of episodes"
        return zeros, lengths

    def _padding_mask(self) -> np.ndarray | None:
        """Returns the mask of real steps, or None if it is missing, has gaps or is 1 - dones."""
        roles = self._roles
        if MASK not in roles or self.surplus(roles.first(MASK)) != 0:
            return None
        mask, flagged = self._flags(roles.names[MASK]), self._flagged()
        has_gaps = (np.count_nonzero(np.diff(mask, axis=1, prepend=False) & mask, axis=1) > 1).any()
        # A mask of 1 - dones leaves out each episode's last step, which has a flag or is followed
        # by zeros.
        acted, stops = self._acted(), _filled_lengths(mask)
        lacks_last = (_filled_lengths(acted) == stops + 1)[stops + 1 < self.width]
        is_not_done = ((acted & flagged).any() and not (mask & flagged).any()) or (
            lacks_last.sum() * 2 > len(lacks_last)
        )
        return None if has_gaps or (is_not_done and MASK not in roles.given) else mask

    def _unpadded_lengths(self, episode_length: int | None) -> np.ndarray:
        """Guesses each row's length, without trailing zeros, NaN, or steps after an end flag."""
        file, flagged = self._file, self._flagged()
        observations, whole = self._roles.first(OBSERVATIONS), np.full(self.count, self.width)
        if file.layout.has_lanes:
            return whole
        acted = self._acted() & ~self._after_a_flag_and_constant(flagged)
        stops, has_flag = _filled_lengths(acted), flagged.any(axis=1)
        lengths = whole
        if observations.rows.dtype.kind == "f" and (has_flag.any() or not episode_length):
            seen, surplus = self._filled(observations), self.surplus(observations) or 0
            lengths = np.maximum.reduce(
                [stops, _filled_lengths(seen) - surplus, _filled_lengths(flagged)]
            )
            lengths = np.where(lengths > 0, lengths, whole)
            first_filled = (acted | seen[:, : self.width]).argmax(axis=1)
            if first_filled.any() and MASK not in self._roles.given:
                file.ask(
                    f"Some episodes of {file.name} begin with steps that hold only zeros.",
                    {
                        "those are padding, and PATH marks the real steps": "--key mask=PATH",
                        "they are real steps": key_flag(MASK, ""),
                    },
                )
        if self._end_once(flagged, stops):
            return np.where(has_flag, _first_stops(flagged), lengths)
        return lengths

    def _after_a_flag_and_constant(self, flagged: np.ndarray) -> np.ndarray:
        """Returns for each step whether it follows an end and is filled with one number."""
        observations = self._roles.first(OBSERVATIONS)
        if self.surplus(observations) != 0 or math.prod(observations.shape[2:]) < 2:
            return np.zeros_like(flagged)
        is_constant = self._test_steps(observations, lambda rows: (rows == rows[:, :1]).all(axis=1))
        return np.asarray(is_constant & (np.arange(self.width) >= _first_stops(flagged)[:, None]))

    def _flagged(self) -> np.ndarray:
        """Returns for each step whether any end flag is set."""
        roles, flagged = self._roles, np.zeros((self.count, self.width), bool)
        for role in FLAGS:
            if role in roles and self.surplus(roles.first(role)) == 0:
                flagged |= self._flags(roles.names[role])
        return flagged

    def _acted(self) -> np.ndarray:
        """Returns for each step whether its action or reward holds anything but zeros and NaN."""
        names = [*self._roles.under(ACTIONS).values(), *self._roles.under(REWARDS).values()]
        arrays = [self._file.arrays[name] for name in names]
        filled = [self._filled(each) for each in arrays if self.surplus(each) == 0]
        return np.asarray(np.any(filled, axis=0))

    def _flags(self, name: str) -> np.ndarray:
        return self._test_steps(self._file.arrays[name], lambda rows: as_flags(rows, name))

    def _filled(self, array: Array) -> np.ndarray:
        """Returns for each step whether the array holds anything but zeros and NaN."""
        return self._test_steps(array, lambda rows: ((rows != 0) & (rows == rows)).any(axis=1))

    def _test_steps(self, array: Array, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns `test` of each step, as (count, width). It gets blocks of flattened steps."""
        blocks = (block.reshape(len(block), -1) for _, block in blocks_of(Merged(array.rows)))
        flat = np.concatenate(list(map(test, blocks)))
        return flat.reshape(-1, self.count).T if self._time_major else flat.reshape(self.count, -1)


def _filled_lengths(filled: np.ndarray) -> np.ndarray:
    """Returns the index one past the last true value of each row, or 0 for a row without one."""
    return np.where(filled.any(axis=1), filled.shape[1] - filled[:, ::-1].argmax(axis=1), 0)


def _first_stops(flagged: np.ndarray) -> np.ndarray:
    """Returns the index one past each row's first flag, or the width for a row without one."""
    stops: np.ndarray = flagged.argmax(axis=1) + 1
    return np.where(flagged.any(axis=1), stops, flagged.shape[1])
