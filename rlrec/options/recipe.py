"""The options that change a run's episodes. Together they are its recipe."""

import functools
import math
import os
import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from rlrec.base.checks import as_tuple, one_of, real_number
from rlrec.base.errors import UsageError, suggest
from rlrec.base.literals import parse_size, parse_weights
from rlrec.base.types import Keywords, PathLike, Spec
from rlrec.base.wording import is_printable, listed
from rlrec.options.checkpoint_series import (
    BUILT_IN_POLICIES,
    HUMAN,
    MAX_POLICIES,
    series_of,
    with_hub_prefix,
)
from rlrec.options.declare import (
    PAIRS,
    SWITCH,
    Kind,
    Options,
    choice,
    option,
    options_of,
    specs,
    text,
    whole,
)

ENDINGS = ("terminated", "truncated", "unfinished")
_RETURN = Kind("R", real_number, word_type=float)
_ENDINGS = Kind(
    "",
    lambda endings, flag: tuple(one_of(each, flag, ENDINGS) for each in as_tuple(endings)),
    toml_types=(str, list),
    choices=ENDINGS,
    repeatable=True,
)

MAX_ACTION_REPEAT = MAX_ACTION_CHUNK = 10_000
RANDOM_STEP = "random"
STORED_ENV = "(as stored)"
"""Stands for the environment of --start-from, until that dataset has been read."""
AUTORESET_MODES = ("next-step", "same-step", "disabled")
ENVPOOL = "envpool/"
BATCHED_PREFIXES = (
    ENVPOOL, "gymnax/", "craftax/", "brax/", "playground/", "maniskill/", "mjlab/", "isaaclab/",
)  # fmt: skip
"""How the ids of those simulators begin that are batched even without --vector."""


def batched_prefix(env: Spec) -> str:
    """Returns the one of `BATCHED_PREFIXES` that an id begins with, or "" if there is none."""
    is_id = isinstance(env, str) and ":" not in env  # a user's folder can have such a name
    return next((each for each in BATCHED_PREFIXES if is_id and env.startswith(each)), "")


@dataclass(frozen=True)
class Conditions(Options):
    """The conditions of `collect` and `select`. An episode is kept if it meets all that are set."""

    success: bool | None = option(
        SWITCH,
        "Keep only episodes whose infos report success, or only the others.",
        off_flag="--failure",
    )
    min_return: float | None = option(_RETURN, "Keep episodes with a return of at least R.")
    max_return: float | None = option(_RETURN, "Keep episodes with a return of at most R.")
    max_cost: float | None = option(
        _RETURN._replace(metavar="C"), "Keep episodes whose costs add up to at most C."
    )
    min_length: int | None = option(whole(1), "Keep episodes of at least N steps.")
    max_length: int | None = option(whole(1), "Keep episodes of at most N steps.")
    ended: tuple[str, ...] = option(_ENDINGS, "Keep episodes that ended this way.")
    where: tuple[Spec, ...] = option(
        specs("FILE.py:NAME"), "Keep episodes for which this function of the episode is true."
    )

    @property
    def has_conditions(self) -> bool:
        return any(getattr(self, each.name) not in (None, ()) for each in options_of(Conditions))


def _check_names(names: object, flag: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, as_tuple(names))))


def _check_text(value: object, flag: str) -> str:
    if not is_printable(value) or not value.strip():
        raise UsageError(f"{flag} takes printable text, not {value!r}.")
    return value


def _check_dataset(path: object, flag: str) -> str:
    if not (isinstance(path, str | os.PathLike) and path):
        raise UsageError(f"{flag} takes the path of one dataset or folder, not {path!r:.60}.")
    return os.fspath(path)


def _check_start_step(step: Spec, flag: str) -> Spec:
    if isinstance(step, str) and re.fullmatch(r"\s*[+-]?\d{1,18}\s*", step):
        return int(step)
    if isinstance(step, Integral) and not isinstance(step, bool) and abs(int(step)) < 10**18:
        return int(step)
    if not (callable(step) or step == RANDOM_STEP or (isinstance(step, str) and ":" in step)):
        raise UsageError(f"{flag} takes a whole number, random or file.py:name, not {step!r}.")
    return step


@dataclass(frozen=True)
class EnvSettings(Options):
    """The options that make the environment. A replay builds it again from these alone."""

    env: Spec = option(
        text("ENV", is_path=lambda spec: False),
        "A registered id, a simulator's such as brax/hopper, module:id, or file.py:name for a "
        "class or factory.",
    )
    env_args: Keywords = option(
        PAIRS, "Pass an argument to the environment's constructor.", flag="--env-arg"
    )
    reset_options: Keywords = option(PAIRS, "Pass an option to every reset.", flag="--reset-option")
    wrappers: tuple[Spec, ...] = option(
        specs("MODULE:NAME"), "Wrap the environment.", flag="--wrapper"
    )
    max_episode_steps: int | None = option(
        whole(0, 10**15), "Set the time limit of an episode. 0 means none."
    )
    action_repeat: int = option(
        whole(1, MAX_ACTION_REPEAT), "Take each action N times, and sum the rewards and costs.", 1
    )
    cost_key: str | None = option(
        text("KEY", check=_check_text), "The info that has each step's cost. By default cost."
    )
    preset: str | None = option(
        text("NAME"), "Apply a standard preprocessing. `atari` is that of DQN."
    )
    preset_args: Keywords = option(PAIRS, "Change a setting of the preset.", flag="--preset-arg")
    pixels: bool = option(SWITCH, "Store rendered frames beside the state.", False)
    cameras: tuple[str, ...] = option(
        Kind("NAME", _check_names, toml_types=(str, list), repeatable=True),
        "Store the frames of this MuJoCo camera beside the state.",
        flag="--camera",
    )
    depth: bool = option(SWITCH, "Store each camera's depth too.", False)
    fast_frames: bool = option(
        SWITCH, "Draw the cameras without shadows, reflections and anti-aliasing.", False
    )
    # One spelling, so that a resume takes 64 and 64x64 for the same recipe.
    pixel_size: str | None = option(
        Kind("WxH", lambda size, flag: str(parse_size(size))),
        "The size of the frames of --pixels or --camera.",
    )
    sim_state: bool = option(SWITCH, "Add MuJoCo's state to the infos.", False)
    end_on_success: int | None = option(
        whole(0)._replace(metavar="K"),
        "Truncate each episode K steps after it first reports success.",
    )
    # A resume compares the dataset by its digest. A replay never opens it.
    start_from: str | None = option(
        text("DATASET", check=_check_dataset, is_path=lambda path: True),
        "Begin each episode in the middle of one of this dataset's, taking those in turn.",
        must_match=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_env_settings()

    def _check_env_settings(self) -> None:
        if self.pixel_size is not None and not self.renders:
            raise UsageError("--pixel-size is the size of frames. Add --pixels or --camera.")
        if (self.depth or self.fast_frames) and not self.cameras:
            raise UsageError("--depth and --fast-frames are for named cameras. Add --camera NAME.")
        if self.preset_args and self.preset is None:
            raise UsageError("--preset-arg changes a preset. Add --preset atari.")

    @property
    def renders(self) -> bool:
        """Whether observations hold frames, and the environment's own under the key `state`."""
        return bool(self.pixels or self.cameras)


NOT_RENDERED: Keywords = {
    "pixels": False, "cameras": (), "depth": False, "fast_frames": False, "pixel_size": None,
}  # fmt: skip
"""The values of the options with which no frames are drawn."""
DYNAMICS = (
    "env", "env_args", "reset_options", "wrappers", "action_repeat", "preset", "preset_args",
)  # fmt: skip
"""The options that decide how an environment starts, and how it responds to actions."""
REPLAY_CHANGES = (*NOT_RENDERED, "wrappers", "sim_state")
"""The options that `rlrec replay` can change."""


def _is_within(value: object, limit: float) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= limit


def _number(metavar: str, wanted: str, limit: float) -> Kind:
    """Returns the kind of an option that takes a number from 0 to `limit`."""

    def check(value: object, flag: str) -> object:
        if not _is_within(value, limit):
            raise UsageError(f"{flag} is {wanted}, not {value!r}.")
        return value

    return Kind(metavar, check, word_type=float)


def _check_weights(weights: Any, flag: str) -> tuple[float, ...]:
    given = tuple(weights)
    if not all(_is_within(weight, math.inf) for weight in given) or not any(given):
        raise UsageError(f"{flag} are numbers from 0 up, not all of them 0. Got {given}.")
    return given


def as_written(weight: float | Fraction) -> Fraction:
    """Returns a weight as the exact fraction that was typed, so that 0.3 is three tenths."""
    return weight if isinstance(weight, Fraction) else Fraction(str(float(weight)))


def split_agent(spec: Spec, folder: PathLike = "") -> tuple[str, Spec]:
    """Splits AGENT=SPEC into its two parts, and returns ("", spec) for any other policy.

    A path that exists in `folder`, such as lr=1/a.zip, is not split.
    """
    match = re.fullmatch(r"([\w*?\[\]-]+)=(.+)", spec) if isinstance(spec, str) else None
    if not match:
        return "", spec
    as_paths = re.split(r"(?<=\.py):|/", spec)[0], f"{spec}.zip"
    if any(os.path.exists(os.path.join(folder, path)) for path in as_paths):
        return "", spec
    return match[1], match[2]


_POLICIES = specs("SPEC", paths_except=BUILT_IN_POLICIES)._replace(
    check=lambda given, flag: tuple(map(with_hub_prefix, as_tuple(given)))
)
EXPERT_OPTIONS = (
    "weights", "stochastic", "squashed", "action_chunk", "policy_keys", "vecnormalize",
)  # fmt: skip
"""The options of a policy that --expert-option can give to the expert."""


@dataclass(frozen=True)
class Behaviour(Options):
    """The options that choose the actions."""

    policy: tuple[Spec, ...] = option(
        _POLICIES,
        "random (default), heuristic, human, file.py:name, a checkpoint, or a folder or glob of "
        "them. AGENT=SPEC sets the policy of one of several agents.",
        ("random",),
    )
    weights: tuple[float, ...] | None = option(
        Kind("A,B", _check_weights, parse_weights, toml_types=(list, str)),
        "The share of episodes for each policy.",
    )
    stochastic: bool = option(
        SWITCH, "Sample a checkpoint's actions, in place of taking its best one.", False
    )
    squashed: bool | None = option(
        SWITCH,
        "Whether a script or an exported model acts from -1 to 1, and is scaled to the bounds.",
        off_flag="--no-squashed",
    )
    epsilon: float = option(
        _number("P", "a probability from 0 to 1", 1),
        "Take a random action with probability P.",
        0.0,
    )
    action_noise: float = option(
        _number("STD", "a number from 0 up", math.inf),
        "Add Gaussian noise to the actions. STD is a share of half their range.",
        0.0,
    )
    action_chunk: int | None = option(
        whole(1, MAX_ACTION_CHUNK)._replace(metavar="K"),
        "The policy gives at least K actions at once, and is asked again after K steps.",
    )
    policy_keys: Keywords = option(
        PAIRS,
        "Feed an input of a LeRobot policy from this part of the observation, as in "
        "observation.images.top=pixels/corner.",
        flag="--policy-key",
    )
    # A resume compares the statistics by their content, which is part of the policy's hash.
    vecnormalize: tuple[str, ...] = option(
        specs("FILE", paths_except=("auto", "none")),
        "The file of a checkpoint's VecNormalize statistics, or none. By default rlrec looks "
        "beside the checkpoint.",
        must_match=False,
    )
    trust_checkpoint: bool = option(
        SWITCH, "Allow a checkpoint to run code when it loads.", False, must_match=False
    )
    device: str | None = option(
        choice("cpu", "cuda", "auto"),
        "Where a checkpoint, a script, or a JAX or PyTorch simulator runs. By default cpu, and "
        "auto for such a simulator.",
    )
    # A resume compares the expert by its content, as it does the policy.
    expert: tuple[Spec, ...] = option(
        _POLICIES,
        "Store what this policy would do in each step. It can be anything that --policy takes. "
        "With human, you take over while you hold a key.",
        must_match=False,
    )
    expert_share: float = option(
        _number("P", "a probability from 0 to 1", 1),
        "Let the expert act in each step with probability P.",
        0.0,
    )
    expert_when: Spec = option(
        text("FILE.py:NAME", is_path=lambda spec: False),
        "Let the expert act whenever this function of the observation is true.",
    )
    expert_options: Keywords = option(
        PAIRS,
        "Give the expert one of a policy's options, as in squashed=true.",
        flag="--expert-option",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_person:
            self._check_person()
        self._check_expert()
        if not 1 <= len(self.policy) <= MAX_POLICIES:
            raise UsageError(f"Give from 1 to {MAX_POLICIES:,} policies, not {len(self.policy):,}.")
        count = len(self.policies_by_agent()[0])
        if self.weights is not None and len(self.weights) != count:
            raise UsageError(
                f"--weights has {len(self.weights)} number(s) for {count} --policy option(s). "
                "Give one for each."
            )

    @property
    def has_person(self) -> bool:
        """Whether a person plays, as the policy or as the expert."""
        return any(isinstance(spec, str) and spec == HUMAN for spec in self.policy + self.expert)

    def _check_person(self) -> None:
        own, others = (
            (self.expert, self.policy) if HUMAN in self.expert else (self.policy, self.expert)
        )
        if len(own) > 1 or HUMAN in others:
            raise UsageError(
                "A person is either the only --policy or the only --expert. Record other policies "
                "apart, and join them with `rlrec concat`."
            )
        if own is self.expert and (self.expert_share or self.expert_when or self.expert_options):
            raise UsageError(
                "With --expert human, you take over by holding a key. Drop --expert-share, "
                "--expert-when and --expert-option."
            )

    def _check_expert(self) -> None:
        if not self.expert and (self.expert_share or self.expert_when or self.expert_options):
            raise UsageError("--expert-share, --expert-when and --expert-option need an --expert.")
        if self.expert_share == 1 and (self.action_noise or self.epsilon):
            raise UsageError(
                "Noise goes on the policy's actions, and with --expert-share 1 none is sent. For a "
                "noisy expert with clean labels, name it as both --policy and --expert, and drop "
                "--expert-share."
            )
        if self.expert:
            self.of_expert  # noqa: B018 (it checks the expert's options)

    @functools.cached_property
    def of_expert(self) -> "Behaviour":
        """The options that make the expert. It has the policy's device and trust."""
        own = {name.replace("-", "_"): value for name, value in self.expert_options.items()}
        if unknown := [name for name in own if name not in EXPERT_OPTIONS]:
            raise UsageError(
                f"--expert-option takes {listed(EXPERT_OPTIONS)}, not {unknown[0]!r}."
                f"{suggest(unknown[0], EXPERT_OPTIONS)}"
            )
        own |= {"trust_checkpoint": self.trust_checkpoint, "device": self.device}
        try:
            if isinstance(own.get("weights"), str):
                own["weights"] = parse_weights(own["weights"], "--weights")
            return Behaviour(self.expert, **own)
        except UsageError as error:
            raise UsageError(f"For the expert, from --expert-option: {error}") from None

    @functools.cached_property
    def series(self) -> list[list[Spec]]:
        """The policies that each --policy names: several for a folder or glob of checkpoints.

        It is cached, since a training run may still be adding files.
        """
        split = map(split_agent, self.policy)
        return [[spec] if agent else series_of(spec) for agent, spec in split]

    def mixture(self) -> list[tuple[int | None, Spec, Fraction]]:
        """Returns the policies that share the episodes: each one's index, spec and fraction.

        The index is that of its --policy. Policies given as AGENT=SPEC are left out, and without
        any others the result is the random policy.
        """
        places = [place for place, spec in enumerate(self.policy) if not split_agent(spec)[0]]
        weights = list(map(as_written, self.weights or [1] * len(places)))
        return [
            (place, spec, weight / sum(weights) / len(self.series[place]))
            for place, weight in zip(places, weights)
            for spec in self.series[place]
        ] or [(None, "random", Fraction(1))]

    def policies_by_agent(self) -> tuple[list[Spec], list[Spec]]:
        """Returns the policies that take turns over episodes, and those given as AGENT=SPEC."""
        of_agents = [spec for spec in self.policy if split_agent(spec)[0]]
        return [spec for spec in self.policy if not split_agent(spec)[0]] or ["random"], of_agents


@dataclass(frozen=True)
class SourceSettings(Behaviour, EnvSettings):
    """The options in which the sources of one run can differ."""

    reset_options_from: Spec = option(
        text("FILE.py:NAME", is_path=lambda spec: False),
        "A function of `number` or `rng` that gives each episode's reset options.",
    )
    start_step: Spec = option(
        Kind("N", _check_start_step, toml_types=(int, str), is_path=lambda spec: False),
        "The step to begin at, by default 0. A negative one counts from the end. It can also be "
        "random, or file.py:name for a function of the episode.",
    )
    task: str | None = option(
        text("TEXT", check=_check_text), "Store this instruction with each episode."
    )
    task_from: str | None = option(
        text("KEY", check=_check_text),
        "Take each episode's instruction from this key of its first observation or info.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task and self.task_from:
            raise UsageError("Give either --task or --task-from.")
        if self.start_from and self.reset_options_from:
            raise UsageError(
                "With --start-from, an episode has the stored one's reset options. Drop "
                "--reset-options-from."
            )


@dataclass(frozen=True)
class Recipe(Conditions, SourceSettings):
    """Everything that decides what a source's episodes hold. The manifest keeps it."""

    filters: tuple[Spec, ...] = option(
        specs("SPEC"), "Change what is stored, with a filter such as resize:64.", flag="--filter"
    )
    infos: bool = option(SWITCH, "Store no infos.", True)
    seed: int = option(whole(0, 2**64 - 1), "The run's seed. By default 0.", 0)
    vector: bool = option(SWITCH, "Use the environment's own batched simulator.", False)
    autoreset_mode: str | None = option(
        choice(*AUTORESET_MODES), "How a batched simulator resets, if it does not declare that."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if batched_prefix(self.env):
            object.__setattr__(self, "vector", True)
        if self.vector and self.start_from:
            raise UsageError(
                "--start-from replays one episode at a time, and a batched simulator steps many "
                "together. Record single environments."
            )
        if self.autoreset_mode and not self.vector:
            raise UsageError("--autoreset-mode describes a batched simulator. Add --vector.")
        if self.success is not None and not self.infos:
            raise UsageError("--success and --failure go by the stored infos. Drop --no-infos.")
        if (self.max_cost is not None or self.cost_key) and not self.infos:
            raise UsageError("--max-cost and --cost-key go by the stored infos. Drop --no-infos.")
