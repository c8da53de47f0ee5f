"""Checks that an environment is built as the Zoo's settings say that a checkpoint's was.

The settings are never applied unasked, since they name code and the recipe must hold all that
built the environment. A refusal gives the flags that apply them.
"""

import functools
import inspect
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

import gymnasium
import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.base.literals import parse_value
from rlrec.base.loading import name_of, split_arguments
from rlrec.base.types import Keywords
from rlrec.base.wording import listed
from rlrec.envs.wrapper import layers
from rlrec.policies.checkpoints.sb3.zoo import NOT_LITERAL, Settings, ZooWrapper
from rlrec.policies.checkpoints.statistics import ValueUnit
from rlrec.policies.policy import Task
from rlrec.values.types import Env

TIME_FEATURE = "TimeFeatureWrapper"
_ATARI, _TIME_LIMIT, _STEP_LIMIT = "AtariWrapper", "TimeLimit", "max_episode_steps"
_SUCCESS_WRAPPERS = ("DoneOnSuccessWrapper", "TruncatedOnSuccessWrapper")
# Wrappers that rlrec stands in for, and ones that change neither observations nor actions.
_NOT_NEEDED = {
    *("VecFrameStack", "VecTransposeImage", "VecCheckNan"),
    *("Monitor", "VecMonitor", "RecordEpisodeStatistics", "DelayedRewardWrapper"),
    *_SUCCESS_WRAPPERS,
}
# Maps a wrapper of training to the one of another name that does its work here.
_SUBSTITUTES = {
    _ATARI: "AtariPreprocessing",
    "FrameStack": "FrameStackObservation",
    "GrayScaleObservation": "GrayscaleObservation",
    "YAMLCompatResizeObservation": "ResizeObservation",
}
_PRESET_SETTINGS = {
    "noop_max": "noops",
    "frame_skip": "frame_skip",
    "screen_size": "size",
    "action_repeat_probability": "sticky",
}
_PLAIN = (bool, int, float, str, list, tuple, dict, np.ndarray, np.generic, type(None))


@dataclass(frozen=True)
class _Arguments:
    """The arguments of an environment or a wrapper, as far as they are known."""

    chosen: Keywords = field(default_factory=dict)
    """The arguments that the user set."""
    defaults: Keywords = field(default_factory=dict)

    def lacks(self, key: str, trained: object) -> bool:
        """Returns whether the user left an argument unset, and its default is not `trained`."""
        return key not in self.chosen and not (
            key in self.defaults and _are_equal(self.defaults[key], trained)
        )

    def departures(self, trained: Keywords) -> Iterator[str]:
        """Yields KEY=VALUE for each argument of training that the user has set differently."""
        for key, value in trained.items():
            is_chosen = key in self.chosen and value is not NOT_LITERAL
            if is_chosen and not _are_equal(self.chosen[key], value):
                yield _pair(key, value)


def check_environment(name: str, settings: Settings, task: Task) -> None:
    """Raises if the task lacks a wrapper or argument of training, and warns if one differs."""
    wrappers = _needed_wrappers(settings)
    missing: list[str] = []
    departures: list[str] = []
    if not task.values_only:  # the dataset is recorded already, and may have been imported
        built = _env_arguments(task)
        missing += [key for key, value in settings.env_args.items() if built.lacks(key, value)]
        departures += built.departures(settings.env_args)
    remaining = iter(reversed(list(enumerate(task.wrappers))))
    for wrapper in wrappers:
        if wrapper.name == _TIME_LIMIT:
            if not _has_time_limit(wrapper, task):
                missing.append(wrapper.full_name)
            continue
        names = (wrapper.name, _SUBSTITUTES.get(wrapper.name))
        if not set(names) & set(task.wrappers):
            missing.append(wrapper.full_name)
        elif (depth := next((i for i, each in remaining if each in names), None)) is None:
            missing.append(f"{wrapper.name} in its place among the wrappers")
        elif task.env is not None:
            built = _wrapper_arguments(layers(task.env)[depth], task)
            trained = _compared_arguments(wrapper)
            known = [key for key in trained if key in built.defaults]
            missing += [f"{wrapper.name}'s {k}" for k in known if built.lacks(k, trained[k])]
            departures += built.departures(trained)
    files = " and ".join(map(str, settings.paths))
    if missing:
        raise RlrecError(
            f"{task.name} lacks what {name} was trained with, by {files}: {listed(missing)}. "
            f"{_remedy(settings, wrappers, task)} Or, if it makes no difference here, remove it "
            "from that file."
        )
    if departures:
        warn(
            f"{name} was trained with {listed(departures)}, by {files}. Here that is set otherwise."
        )


def changed_rewards(settings: Settings | None, task: Task) -> ValueUnit | None:
    """Returns why the values' scale is unknown if training had other rewards, and else None.

    The rewards differ if a wrapper clipped or offset them in training but not here, or if only
    this environment clips them.
    """
    for wrapper in settings.wrappers if settings else ():
        if wrapper.name in task.wrappers:
            continue
        if wrapper.name == _ATARI:
            clipped = bool(wrapper.arguments.get("clip_reward", True))
            if clipped != ("RewardSign" in task.wrappers):
                return ValueUnit(
                    None,
                    f"it learnt from {'clipped' if clipped else 'unclipped'} rewards. Record with "
                    f"--preset-arg clip_rewards={str(clipped).lower()} to have those",
                )
        elif wrapper.name in _SUCCESS_WRAPPERS and wrapper.arguments.get("reward_offset"):
            return ValueUnit(
                None,
                f"it learnt from rewards with an offset. Record with {_wrapper_flags(wrapper)} to "
                "have those",
            )
    return None


def _needed_wrappers(settings: Settings) -> list[ZooWrapper]:
    """Returns the training wrappers that the environment must have, innermost first.

    Those that rlrec emulates, or that change neither observations nor actions, are left out.
    """
    needed = [each for each in settings.wrappers if each.name not in _NOT_NEEDED]
    # rlrec adds the time feature itself, but only around all the others.
    return needed[:-1] if needed and needed[-1].name == TIME_FEATURE else needed


def _compared_arguments(wrapper: ZooWrapper) -> Keywords:
    """Returns those of a wrapper's arguments that can change what a policy sees."""
    if wrapper.name == _ATARI:  # the others concern lives and rewards, which no policy sees
        return {key: value for key, value in wrapper.arguments.items() if key in _PRESET_SETTINGS}
    return wrapper.arguments


def _has_time_limit(wrapper: ZooWrapper, task: Task) -> bool:
    """Returns whether the time limit is at most that of training, or was set by the user."""
    trained_limit, time_limit = wrapper.arguments.get(_STEP_LIMIT), task.max_episode_steps
    if (
        task.values_only
        or not isinstance(trained_limit, int)
        or _STEP_LIMIT in _env_arguments(task).chosen
    ):
        return True
    return time_limit is not None and time_limit <= trained_limit


def _env_arguments(task: Task) -> _Arguments:
    """Returns the arguments that the task's environment was built with, and their defaults."""
    registered = gymnasium.registry.get(task.name)
    defaults = dict(registered.kwargs) if registered else {}
    defaults[_STEP_LIMIT] = task.max_episode_steps
    chosen = {}
    if task.env is not None:
        inner = task.env.unwrapped
        defaults = _defaults_of(inner) | defaults
        actual = inner.spec.kwargs if inner.spec else _attributes_of(inner)
        chosen = {
            k: v for k, v in actual.items() if k not in defaults or not _are_equal(v, defaults[k])
        }
    if registered and task.max_episode_steps != registered.max_episode_steps and not task.settings:
        chosen[_STEP_LIMIT] = task.max_episode_steps
    if task.settings:
        chosen |= task.settings.env_args
        if task.settings.max_episode_steps is not None:
            chosen[_STEP_LIMIT] = task.settings.max_episode_steps
    return _Arguments(chosen, defaults)


def _wrapper_arguments(layer: Env, task: Task) -> _Arguments:
    """Returns the arguments that one wrapper of the task was built with, and their defaults."""
    name, defaults, settings = type(layer).__name__, _defaults_of(layer), task.settings
    for given in settings.wrappers if settings else ():
        function, arguments = given, Keywords()
        if isinstance(given, str):
            function, arguments = split_arguments(given)
        elif isinstance(given, functools.partial):
            function, arguments = given.func, given.keywords
        if name_of(function).replace(":", ".").rpartition(".")[2] == name:
            return _Arguments(arguments, defaults)
    # The preset or the user's own code built it, so only the wrapper itself can tell.
    actual = _attributes_of(layer)
    chosen = {
        k: v for k, v in actual.items() if k not in defaults or not _are_equal(v, defaults[k])
    }
    defaults = {key: value for key, value in defaults.items() if key in actual}
    if name == _SUBSTITUTES[_ATARI]:
        defaults["action_repeat_probability"] = task.sticky_actions
        stated = settings.preset_args if settings else {}
        chosen |= {key: stated[own] for key, own in _PRESET_SETTINGS.items() if own in stated}
    return _Arguments(chosen, defaults)


def _parameters_of(built: object) -> list[inspect.Parameter]:
    """Returns the parameters of an object's constructor, and of those that get its `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    for base in type(built).__mro__:
        if not inspect.isfunction(constructor := vars(base).get("__init__")):
            continue
        own = inspect.signature(constructor).parameters
        found = dict(own) | found
        if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
            break
    return list(found.values())


def _defaults_of(built: object) -> Keywords:
    return {p.name: p.default for p in _parameters_of(built) if p.default is not p.empty}


def _attributes_of(built: object) -> Keywords:
    """Returns the constructor's arguments that an object has kept as attributes."""
    kept, found = getattr(built, "__dict__", {}), {}
    for parameter in _parameters_of(built):
        for key in (f"_{parameter.name}", parameter.name):
            if key in kept and isinstance(kept[key], _PLAIN):
                found[parameter.name] = kept[key]
    return found | dict(kept.get("_saved_kwargs") or {})


def _are_equal(first: object, second: object) -> bool:
    """Returns whether two values are equal, taking lists, tuples and arrays for one kind."""
    first, second = (v.tolist() if isinstance(v, np.ndarray) else v for v in (first, second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    are_scalars = np.isscalar(first) and np.isscalar(second)
    return bool(first == second) if are_scalars else first is second


def _remedy(settings: Settings, wrappers: list[ZooWrapper], task: Task) -> str:
    """Returns advice on how to build the environment as it was in training, with flags if any."""
    if of_vectors := [each.name for each in wrappers if each.wraps_vectors]:
        return (
            f"{listed(of_vectors)} wraps a VecEnv, which rlrec cannot use. Do its work in a "
            "wrapper of one environment that has the same class name."
        )
    env_args = {} if task.values_only else settings.env_args
    every = [env_args, *map(_compared_arguments, wrappers)]
    if objects := [key for each in every for key, value in each.items() if value is NOT_LITERAL]:
        return (
            f"No flag can give the value of {listed(objects)}, so build the environment as that "
            "file says in a function of your own, and record file.py:name."
        )
    flags = [
        f"--max-episode-steps {value}"
        if key == _STEP_LIMIT
        else f"--env-arg {_quoted(_pair(key, value))}"
        for key, value in env_args.items()
    ]
    words = " ".join([*flags, *map(_wrapper_flags, wrappers)])
    if task.values_only:
        return f"Use a dataset that was recorded with `{words}`."
    if task.settings is None:
        return f"Give load_policy an environment that is built as with `{words}`."
    without_vector = " and without --vector" if wrappers and task.env is None else ""
    return f"Record with `{words}`{without_vector}."


def _wrapper_flags(wrapper: ZooWrapper) -> str:
    """Returns the command-line flags that apply one of the RL Zoo's wrappers."""
    arguments = _compared_arguments(wrapper)
    if wrapper.name == _ATARI:
        settings = {"fire": True} | {_PRESET_SETTINGS[k]: v for k, v in arguments.items()}
        pairs = (_quoted(_pair(key, value)) for key, value in settings.items())
        return " ".join(["--preset atari", *(f"--preset-arg {pair}" for pair in pairs)])
    module, name = wrapper.module, wrapper.name
    if module == "utils.wrappers":  # the Zoo's, before it was a package
        module = "rl_zoo3.wrappers"
    elif module.startswith(("gym.wrappers", "gymnasium.wrappers")):  # Gymnasium 1.0 moved them
        module, name = "gymnasium.wrappers", _SUBSTITUTES.get(name, name)
        arguments = {"stack_size" if k == "num_stack" else k: v for k, v in arguments.items()}
    inside = ", ".join(_pair(key, value) for key, value in arguments.items())
    return "--wrapper " + _quoted(f"{module}:{name}({inside})" if inside else f"{module}:{name}")


def _pair(key: str, value: object) -> str:
    """Returns KEY=VALUE, written so that rlrec reads the same value back."""
    is_word = (
        isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and parse_value(value) == value
    )
    return f"{key}={value if is_word else repr(value)}"


def _quoted(word: str) -> str:
    """Returns a word quoted for a shell, in double quotes if it holds single ones."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`!\\]', word) else shlex.quote(word)
