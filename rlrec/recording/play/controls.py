"""Controls: how keys, sticks and the mouse become an environment's actions."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrec.base.checks import as_tuple, check_flag, real_number
from rlrec.base.errors import UsageError, suggest
from rlrec.base.types import Json, JsonObject
from rlrec.values.spaces import ARRAY_SPACES
from rlrec.values.types import Space, Value

_PAD_BUTTONS = ("a", "b", "x", "y", "lb", "rb", "lt", "rt")
KEYS = (
    *string.ascii_lowercase, *string.digits, "left", "right", "up", "down", "space", "shift",
    "pageup", "pagedown", "click", *(f"pad-{name}" for name in _PAD_BUTTONS),
)  # fmt: skip
ANALOGS = ("mouse-x", "mouse-y", "left-x", "left-y", "right-x", "right-y")
_DEAD_ZONE = 0.15


class Hands(NamedTuple):
    """What the person holds in one step."""

    keys: Sequence[str]
    """The keys and buttons that are down, with the one pressed last at the end."""
    analogs: Mapping[str, float]
    """The positions of the sticks and the mouse, from -1 to 1, as far as they are known."""


class Button(NamedTuple):
    """A whole action, which any of some keys gives. A chord is several keys held together."""

    label: str
    chords: list[list[str]]
    action: Value


class Axis(NamedTuple):
    """One number of a continuous action."""

    label: str
    less: list[str]
    more: list[str]
    analog: str
    """The stick or mouse axis that sets it, after a minus if that is reversed. It can be empty."""
    low: float
    high: float
    rest: float
    step: float
    """If this is not 0, the number stays where it is, and the keys move it by this in each step."""

    def push(self, hands: Hands) -> float:
        """Returns how far the keys or the stick push it, from -1 to 1."""
        if self.analog and not self.follows_mouse and abs(tilt := self._analog(hands)) > _DEAD_ZONE:
            return float(np.sign(tilt) * (abs(tilt) - _DEAD_ZONE) / (1 - _DEAD_ZONE))
        return float(
            any(k in hands.keys for k in self.more) - any(k in hands.keys for k in self.less)
        )

    @property
    def follows_mouse(self) -> bool:
        return "mouse" in self.analog

    def _analog(self, hands: Hands) -> float:
        value = hands.analogs.get(self.analog.lstrip("-"), np.nan)
        return float(np.clip(-value if self.analog.startswith("-") else value, -1, 1))

    def value(self, hands: Hands, last: float | None) -> float:
        """Returns the number for this step. It is NaN while the mouse's position is unknown."""
        if self.follows_mouse:
            return self.low + (self.high - self.low) * (self._analog(hands) + 1) / 2
        push = self.push(hands)
        if self.step:
            moved = (self.rest if last is None else last) + push * self.step
            return min(max(moved, self.low), self.high)
        return self.rest + abs(push) * ((self.high if push > 0 else self.low) - self.rest)


@dataclass(frozen=True)
class Controls:
    """The controls of one environment. They have buttons for whole actions, or else axes."""

    space: Any
    buttons: list[Button]
    axes: list[Axis]
    idle: Value
    """The action without a button. If it is None, the last action is repeated."""
    is_turn_based: bool
    rate: float | None

    def action(self, hands: Hands, last: Value) -> Value:
        """Returns the action for what is held, or None if that does not yet make one."""
        if self.axes:
            lasts = [None] * len(self.axes) if last is None else last.ravel().tolist()
            values = np.array([axis.value(hands, each) for axis, each in zip(self.axes, lasts)])
            values = values.reshape(self.space.shape)
            return None if np.isnan(values).any() else values.astype(self.space.dtype)
        if button := self._pressed(hands):
            return button.action
        return None if self.is_turn_based else last if self.idle is None else self.idle

    def _pressed(self, hands: Hands) -> Button | None:
        """Returns the button with the most keys that are all held, and of those the latest."""
        held = [
            ((len(chord), max(map(hands.keys.index, chord))), button)
            for button in self.buttons
            for chord in button.chords
            if set(chord) <= set(hands.keys)
        ]
        return max(held, key=lambda each: each[0])[1] if held else None

    def are_touched(self, hands: Hands) -> bool:
        """Returns whether the person holds a control, or a key that takes over from a policy."""
        has_mouse = any(axis.follows_mouse for axis in self.axes)
        is_taking_over = "shift" in hands.keys or (has_mouse and "click" in hands.keys)
        return is_taking_over or bool(self._pressed(hands)) or any(a.push(hands) for a in self.axes)

    def for_page(self) -> list[JsonObject]:
        """Returns what the page shows of each control: its label, its keys and its analog axis."""
        shown: list[JsonObject] = [{"label": b.label, "chords": b.chords} for b in self.buttons]
        for axis in self.axes:
            chords = [[key] for key in axis.less + axis.more]
            shown.append({"label": axis.label, "chords": chords, "analog": axis.analog.lstrip("-")})
        return shown


def controls_from(table: JsonObject, space: Space) -> Controls:
    """Parses the table of a file of controls, or raises if it does not fit the action space."""
    if not isinstance(space, ARRAY_SPACES):
        raise UsageError(
            f"A person can give a number or one array as an action, and not {space!s:.200}. Add a "
            "--wrapper that takes such actions."
        )
    _check_keys(table, ("actions", "axes", "idle", "turn_based", "rate"))
    if ("actions" in table) == ("axes" in table):
        raise UsageError("Give either [[actions]] or [[axes]].")
    check_flag("turn_based", is_turn_based := table.get("turn_based", False))
    buttons = [_button(each, space) for each in _tables(table, "actions")]
    _check_chords([chord for button in buttons for chord in button.chords], is_turn_based)
    axes = _axes(_tables(table, "axes"), space) if "axes" in table else []
    idle = _action(table["idle"], space) if "idle" in table else None
    rate = real_number(table["rate"], "rate", 0.1, 1000) if "rate" in table else None
    return Controls(space, buttons, axes, idle, is_turn_based, rate)


def _check_chords(chords: list[list[str]], is_turn_based: bool) -> None:
    for index, chord in enumerate(chords):
        if set(chord) in map(set, chords[:index]):
            raise UsageError(f"{'+'.join(chord)} is given twice. Keep one.")
        if is_turn_based and any(set(other) < set(chord) for other in chords):
            raise UsageError(
                f"In a turn-based game, a key of {'+'.join(chord)} would make its own move first. "
                "Choose other keys."
            )


def _tables(table: JsonObject, key: str) -> list[JsonObject]:
    found = table.get(key, [])
    if key in table and not (type(found) is list and found and all(type(e) is dict for e in found)):
        raise UsageError(f"Write each of the {key} as a table of its own, under [[{key}]].")
    return list(found)


def _check_keys(table: JsonObject, known: Sequence[str]) -> None:
    if unknown := [key for key in table if key not in known]:
        raise UsageError(
            f"There is no setting {unknown[0]!r} here.{suggest(unknown[0], known)} The settings "
            f"are {', '.join(known)}."
        )


def _key(name: Json) -> str:
    key = str(name).strip().lower().removeprefix("arrow")
    if key not in KEYS:
        raise UsageError(
            f"There is no key {name!r}.{suggest(key, KEYS)} The keys are letters, digits, "
            f"{', '.join(each for each in KEYS if len(each) > 1)}."
        )
    return key


def _action(given: Json, space: Any) -> Value:
    """Returns an action of the space from numbers in a file."""
    try:
        with np.errstate(all="ignore"):
            action = np.array(given).astype(space.dtype).reshape(space.shape)
            is_exact = space.dtype.kind == "f" or np.array_equal(action.ravel(), np.ravel(given))
    except (ValueError, TypeError, OverflowError):
        is_exact = False
    if not (is_exact and space.contains(action)):
        raise UsageError(f"The action {given!r:.60} is not in {space}.")
    return action if space.shape or isinstance(space, spaces.Box) else action[()]


def _button(table: JsonObject, space: Space) -> Button:
    _check_keys(table, ("label", "keys", "action"))
    if not (as_tuple(table.get("keys")) and "action" in table):
        raise UsageError('Each of the [[actions]] needs keys and an action, as in keys = "left".')
    chords = [list(map(_key, str(chord).split("+"))) for chord in as_tuple(table["keys"])]
    return Button(str(table.get("label", table["action"])), chords, _action(table["action"], space))


def _axes(tables: list[JsonObject], space: Space) -> list[Axis]:
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        raise UsageError(
            f"[[axes]] are for real numbers, and the action is {space}. Use [[actions]]."
        )
    if len(tables) != space.low.size:
        raise UsageError(
            f"There are {len(tables)} [[axes]] for an action of {space.low.size} numbers. Give one "
            "for each, in order. It may be empty."
        )
    return [_axis(*each) for each in zip(tables, space.low.ravel(), space.high.ravel())]


def _axis(table: JsonObject, low: float, high: float) -> Axis:
    """Parses one of the axes, whose number the space bounds by `low` and `high`."""
    _check_keys(table, Axis._fields)
    analog = str(table.get("analog", "")).lower()
    if analog and analog.removeprefix("-") not in ANALOGS:
        raise UsageError(f"analog is one of {', '.join(ANALOGS)}, not {analog!r}.")
    own_low = real_number(
        table.get("low", low if np.isfinite(low) else min(-1, high)), "low", low, high
    )
    own_high = real_number(
        table.get("high", high if np.isfinite(high) else max(1, low)), "high", own_low, high
    )
    rest = real_number(table.get("rest", min(max(0, own_low), own_high)), "rest", own_low, own_high)
    less, more = (list(map(_key, as_tuple(table.get(side)))) for side in ("less", "more"))
    step = real_number(table.get("step", 0), "step", 0)
    return Axis(str(table.get("label", "")), less, more, analog, own_low, own_high, rest, step)
