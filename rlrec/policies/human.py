"""`human` as a policy or an expert: the actions of a person who plays in the browser."""

from collections.abc import Sequence

from rlrec.base.errors import UsageError
from rlrec.base.types import JsonObject
from rlrec.options.checkpoint_series import HUMAN
from rlrec.policies.policy import NO_OUTPUTS, Choice, Policy, Task, Turn
from rlrec.values.snapshot import snapshot
from rlrec.values.types import Value


class HumanPolicy(Policy):
    """Gives the action that the step loop has heard from the person."""

    action: Value = None
    """The action for this step. It is None while a person who is the expert lets the policy act."""

    def act(self, turns: Sequence[Turn]) -> Sequence[Choice]:
        return [(snapshot(self.action), NO_OUTPUTS)]

    def describe(self) -> list[JsonObject]:
        return [{"name": HUMAN, "kind": HUMAN}]


def person_of(task: Task) -> Policy:
    if task.person is None:
        raise UsageError(
            "A person plays only in `collect`, as its one --policy or its one --expert."
        )
    return task.person
