"""From the text of a filter, such as `resize:64x64,key=pixels`, to the filter."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.literals import Size, parse_size, parse_value, split_settings
from rlrec.base.loading import (
    file_of,
    hash_file,
    hash_source,
    load_object,
    name_of,
    split_arguments,
)
from rlrec.base.types import Spec
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.images import ChannelsFirst, Flip, Grey, Resize
from rlrec.filters.keys import Drop, DropInfos, Keep, KeepInfos, Pick
from rlrec.filters.numeric import Cast, ClipRewards, Normalize, ScaleActions, ScaleRewards
from rlrec.filters.shapes import Flatten, Stack
from rlrec.filters.user import UserFilter

# A filter's settings are the parameters of its class, read by their annotations.
FILTERS: dict[str, type[BatchFilter]] = {
    "resize": Resize,
    "grey": Grey,
    "flip": Flip,
    "channels-first": ChannelsFirst,
    "stack": Stack,
    "flatten": Flatten,
    "cast": Cast,
    "normalize": Normalize,
    "keep": Keep,
    "drop": Drop,
    "pick": Pick,
    "keep-infos": KeepInfos,
    "drop-infos": DropInfos,
    "scale-actions": ScaleActions,
    "clip-rewards": ClipRewards,
    "scale-rewards": ScaleRewards,
}
_SPEC = re.compile(r"([\w-]+)(?:[:=](.*)|\((.*)\))?", re.DOTALL)
_AGENT = re.compile(r"agent\s*=\s*(.*)", re.DOTALL)
_USERS_SPEC = re.compile(r".*\.py:.*|[\w.]+:[^\W\d][\w.<>]*(\(.*)?|\w+:<lambda>", re.DOTALL)


class ParsedFilter(NamedTuple):
    """A filter that was made from its text (spec), such as "resize:64x64"."""

    filter: BatchFilter
    spec: str
    """The filter's spec in its canonical spelling."""
    source_hash: str | None = None
    agent: str | None = None
    """The name of the one of several agents that the filter is limited to, or a pattern."""


def is_user_filter(spec: Spec) -> bool:
    """Returns whether `spec` is the user's code, or names some. It imports nothing."""
    if not isinstance(spec, str):
        return True
    return _name(spec) not in FILTERS and bool(_USERS_SPEC.fullmatch(spec.strip()))


def parse_filter(spec: Spec) -> ParsedFilter:
    """Makes a built-in filter from text such as "resize:64x64", or loads one of the user's."""
    if is_user_filter(spec):
        return _load(spec)
    name, match = _name(spec), _SPEC.fullmatch(spec.strip())
    if name not in FILTERS or not match:
        raise UsageError(
            f"There is no such filter.{suggest(name or spec, FILTERS)} The filters are "
            f"{', '.join(FILTERS)}, and your own as file.py:name or module:name."
        )
    words = split_settings(match[2] or match[3] or "")
    agents = [found for word in words if (found := _AGENT.fullmatch(word))]
    if len(agents) > 1:
        raise UsageError("Give agent= once. A pattern such as agent=red_* names several.")
    agent = agents[0][1] if agents else None
    bound = _bind(name, [word for word in words if not _AGENT.fullmatch(word)])
    made = FILTERS[name](*bound.args, **bound.kwargs)
    return ParsedFilter(made, _spell(name, bound, agent), agent=agent)


def _name(spec: str) -> str:
    """Returns the name of the filter in a spec, in the spelling that `FILTERS` has."""
    match = _SPEC.fullmatch(spec.strip())
    return (
        match[1].replace("_", "-").replace("gray", "grey").replace("lise", "lize") if match else ""
    )


def _load(spec: Spec) -> ParsedFilter:
    """Loads the user's own filter, with a hash of its source code."""
    if not isinstance(spec, str):
        if not callable(spec):
            # An instance's arguments are unknown, so the manifest could not hold them.
            raise UsageError("Pass a filter as text, a function or a class, not an instance.")
        return ParsedFilter(UserFilter(spec, {}), name_of(spec), hash_source(spec))
    location, arguments = split_arguments(spec.strip())
    try:
        target = load_object(location)
    except RlrecError as error:
        raise type(error)(f"{error}{suggest(_name(spec), FILTERS)}") from error
    file = file_of(location)
    source_hash = hash_file(file) if file else hash_source(target)
    return ParsedFilter(UserFilter(target, arguments), spec.strip(), source_hash)


def _parse_bool(text: str) -> bool:
    if not isinstance(value := parse_value(text), bool):
        raise ValueError(text)
    return value


_READERS: dict[Any, Callable[[str], Any]] = {
    int: int,
    float: float,
    bool: _parse_bool,
    Size: parse_size,
}


def _bind(name: str, words: list[str]) -> inspect.BoundArguments:
    """Binds a filter's settings to the parameters of its class, converted by their annotations."""
    signature = inspect.signature(FILTERS[name])
    pairs = [word.partition("=") for word in words if "=" in word]
    named = {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
    try:
        if len(named) < len(pairs):
            raise TypeError("a setting is given twice")
        bound = signature.bind(*(word for word in words if "=" not in word), **named)
        for key, value in bound.arguments.items():
            if read := _READERS.get(signature.parameters[key].annotation):
                bound.arguments[key] = read(value)
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        problem = error if isinstance(error, TypeError) else f"cannot read {value!r} as its {key}"
        raise UsageError(f"Write it as {usage(name)} ({problem}).") from None
    bound.apply_defaults()
    return bound


def _spell(name: str, bound: inspect.BoundArguments, agent: str | None) -> str:
    """Returns the canonical spec of a filter, which leaves out named settings at their default."""
    defaults = bound.signature.parameters
    named = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in bound.kwargs.items()
        if value != defaults[key].default
    ]
    if agent is not None:
        named.append(f"agent={agent}")
    settings = ",".join([*map(str, bound.args), *named])
    return f"{name}:{settings}" if settings else name


def usage(name: str) -> str:
    """Returns how a built-in filter is written, such as `stack:COUNT[,key=KEY]`."""
    text = name
    for index, parameter in enumerate(inspect.signature(FILTERS[name]).parameters.values()):
        word = parameter.name.upper()
        if parameter.kind is parameter.KEYWORD_ONLY:
            word = f"{parameter.name}={'true' if parameter.annotation is bool else word}"
        word = ("," if index else ":") + word
        text += word if parameter.default is parameter.empty else f"[{word}]"
    return text
