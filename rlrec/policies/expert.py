"""An expert beside the policy, which labels every observation and sometimes takes over."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import USERS_ERRORS, RlrecError, describe_error
from rlrec.base.types import JsonObject
from rlrec.policies.policy import Choice, Outputs, Policy, PolicyWrapper, Task, Turn
from rlrec.policies.script import Script, ScriptPolicy
from rlrec.values.batches import batch_of, row_of
from rlrec.values.columns import EXPERT_ACTIONS, EXTRAS, IS_INTERVENTION, LOG_PROBS
from rlrec.values.numbers import show
from rlrec.values.snapshot import as_numpy, snapshot, snapshot_info
from rlrec.values.spaces import members, split_members
from rlrec.values.types import Env, Space, Value

_LABEL, _FLAG = (path.removeprefix(f"{EXTRAS}/") for path in (EXPERT_ACTIONS, IS_INTERVENTION))


class _SideTurn(Turn):
    """An episode as an onlooker sees it, with its own observation, state and random numbers."""

    __slots__ = ("_stream", "_whole")

    def __init__(self, whole: Turn, stream: int) -> None:
        self._whole, self._stream, self.rng = whole, stream, np.random.default_rng(0)

    def begin(self) -> None:
        """Follows a new episode, with a generator that is derived from the policy's."""
        whole, own = self._whole, self.rng.bit_generator
        own.state = whole.rng.bit_generator.jumped(self._stream).state  # type: ignore[attr-defined]
        # A mixture goes by the number. The episode's own would tie each expert to one source.
        self.number, self.task, self.source = int(self.rng.integers(2**31)), whole.task, 0

    def updated(self, with_frames: bool) -> "_SideTurn":
        whole = self._whole
        self.observation, self.info, self.step = snapshot(whole.observation), whole.info, whole.step
        self.pixels = whole.pixels if with_frames else None
        return self

    def environment(self) -> Env | None:
        return self._whole.environment()

    def row(self) -> tuple[int, int] | None:
        return self._whole.row()

    def seat(self) -> Hashable:
        return self._whole.seat()


class _Onlooker:
    """Runs a second policy on the same episodes. Its errors name it by `flag`."""

    def __init__(self, policy: Policy, flag: str, stream: int) -> None:
        self.policy, self._flag, self._stream = policy, flag, stream
        self._turns: dict[Turn, _SideTurn] = {}

    def start(self, turn: Turn) -> None:
        if turn not in self._turns:
            self._turns[turn] = _SideTurn(turn, self._stream)
        self._turns[turn].begin()
        with self.blamed():
            self.policy.start(self._turns[turn].updated(self.policy.sees_frames))

    def answers(self, turns: Sequence[Turn]) -> list[Any]:
        own = [self._turns[turn].updated(self.policy.sees_frames) for turn in turns]
        with self.blamed():
            return [answer for answer, _ in self.policy.act(own)]

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except USERS_ERRORS as error:
            raise RlrecError(f"in {self._flag}, {describe_error(error)}") from error


class WithExpert(PolicyWrapper):
    """Stores an expert's action beside each of a policy's, and sends it in some steps.

    Those steps are interventions: a random `share` of all, and those for which `when` is true. A
    person as the expert gives an action only to intervene, so the other steps have no label.
    """

    def __init__(
        self, inner: Policy, expert: Policy, share: float, when: Script | None, task: Task
    ) -> None:
        super().__init__(inner)
        self._space, self._share = task.action_space, share
        self._is_person = expert is task.person
        self._expert = _Onlooker(expert, "--expert", 1)
        self._when = _Onlooker(ScriptPolicy(when, task, None), "--expert-when", 2) if when else None
        self._onlookers = [*filter(None, (self._expert, self._when))]
        self._coins: dict[Turn, _SideTurn] = {}
        self.inherit_needs(inner, *(each.policy for each in self._onlookers))
        if batched := [each for each in (inner, expert) if each.is_batched]:
            self.batch_size = batched[0].batch_size
        elif self.runs_user_code:  # its draws from the global generators repeat only one at a time
            self.batch_size = 1

    def start(self, turn: Turn) -> None:
        self._coins[turn] = _SideTurn(turn, 3)
        self._coins[turn].begin()
        for onlooker in self._onlookers:
            onlooker.start(turn)
        self.inner.start(turn)

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        # The policy comes last, since it gets the observation itself and may change it.
        advised, takes_over = self._expert.answers(turns), self._interventions(turns)
        choices = []
        for (own, outputs), advice, is_taken in zip(self.inner.act(turns), advised, takes_over):
            if self._is_person:
                is_taken = advice is not None
                own, _ = _in_one_dtype(self._space, own, np.zeros((), self._space.dtype))
            elif self._share or self._when:
                own, advice = _in_one_dtype(self._space, own, advice)
            with self._expert.blamed():
                label = (
                    None if self._is_person and not is_taken else _as_stored(self._space, advice)
                )
            choices.append((advice if is_taken else own, self._labelled(outputs, label, is_taken)))
        return choices

    def _interventions(self, turns: Sequence[Turn]) -> list[bool]:
        """Returns for each episode whether the expert acts in this step."""
        drawn = [self._coins[turn].rng.random() < self._share for turn in turns]
        if not self._when:
            return drawn
        said = self._when.answers(turns)
        for each in said:
            if np.size(each) != 1 or as_numpy(each).dtype.kind not in "biu":
                raise RlrecError(f"--expert-when gave {show(each)}, and not True or False")
        return [by_chance or bool(each) for by_chance, each in zip(drawn, said)]

    def _labelled(self, outputs: Outputs, label: Value, is_taken: bool) -> Outputs:
        if taken := outputs.get(EXTRAS, {}).keys() & {_LABEL, _FLAG}:
            raise RlrecError(
                f"the policy gave the extra {min(taken)}, which --expert fills. Rename it"
            )
        extras = {**outputs.get(EXTRAS, {}), _LABEL: label, _FLAG: is_taken}
        if label is None:
            del extras[_LABEL]
        labelled = {**outputs, EXTRAS: extras}
        if is_taken or self._share:  # the action did not come from the policy's distribution alone
            labelled.pop(LOG_PROBS, None)
        return labelled

    def describe(self) -> list[JsonObject]:
        """Returns the policy's entries, each with those of the expert under `experts`."""
        experts, entries = self._expert.policy.describe(), []
        packages = {name for each in experts for name in each.pop("packages", ())}
        keys = ("batched", "device", "gpu")
        needs = {key: each.pop(key) for each in experts for key in keys if key in each}
        for entry in self.inner.describe():
            all_packages = sorted(packages.union(entry.get("packages", ())))
            entries.append(entry | needs | {"experts": experts, "packages": all_packages})
        return entries


def _in_one_dtype(space: Space, own: Value, advice: Value) -> tuple[Value, Value]:
    """Returns two actions, in the dtypes of the space wherever their own floats differ.

    A dataset has one dtype for all actions, so a replay could not follow an episode with two.
    """
    if own is None or advice is None:  # an agent that is absent
        return own, advice
    if inside := members(space):
        parts = (split_members(space, each, 0, "actions") for each in (own, advice))
        pairs = map(_in_one_dtype, (member for _, member in inside.values()), *parts)
        first, second = (
            dict(zip(inside, each)) if isinstance(space, spaces.Dict) else each
            for each in zip(*pairs)
        )
        return first, second
    is_real = isinstance(space, spaces.Box) and space.dtype.kind == "f"
    if is_real and as_numpy(own).dtype != as_numpy(advice).dtype:
        return as_numpy(own).astype(space.dtype), as_numpy(advice).astype(space.dtype)
    return own, advice


def _as_stored(space: Space, action: Value) -> Value:
    """Returns a checked copy of an action, nested so that its columns are named like `actions`."""
    if (inside := members(space)) is None:
        return snapshot_info(row_of(space, batch_of(space, [action]), 0))
    keys = inside if isinstance(space, spaces.Dict) else map(str, inside)
    parts = zip(keys, inside.values(), split_members(space, action, 0, "actions"))
    return {key: _as_stored(member, part) for key, (_, member), part in parts if part is not None}
