"""A recipe: everything that decides what a run's episodes hold."""

import os
from dataclasses import MISSING, dataclass, fields
from typing import Any

from rlrec.base.loading import name_of
from rlrec.base.plain import to_plain
from rlrec.envs.settings import EnvSettings
from rlrec.policies.policy import Behaviour

_NAMED = ("env", "wrappers", "policy", "filters", "vecnormalize")
_ALWAYS = ("env", "policy", "seed")


@dataclass(frozen=True)
class Recipe:
    environment: EnvSettings
    behaviour: Behaviour
    filters: tuple[Any, ...] = ()
    infos: bool = True
    seed: int = 0
    vector: int | None = None
    """How many environments a batched simulator runs, which there decides the data."""
    autoreset_mode: str | None = None

    def to_json(self) -> dict[str, Any]:
        """As `collect` names them. Defaults are left out, so that new ones change nothing."""
        settings = {}
        for part in (self.environment, self.behaviour, self):
            for field in fields(part):
                value = getattr(part, field.name)
                default = field.default if field.default_factory is MISSING else {}
                if isinstance(value, EnvSettings | Behaviour):
                    continue
                if field.name in _NAMED:
                    named = list(map(name_of, value)) if type(value) is tuple else name_of(value)
                    if named:
                        settings[field.name] = named
                elif field.name in _ALWAYS or to_plain(value) != to_plain(default):
                    settings[field.name] = to_plain(list(value) if type(value) is tuple else value)
        return settings


def identity(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """What two runs must share to be one. A policy's file counts by its content, not its path."""
    recipe = dict(sources[0]["recipe"])
    for path_only in ("vecnormalize", "trust_checkpoint"):
        recipe.pop(path_only, None)
    # The same file has other paths from other folders.
    recipe["env"] = _without_folder(recipe["env"])
    for name in recipe.keys() & {"wrappers", "filters"}:
        recipe[name] = list(map(_without_folder, recipe[name]))
    recipe["policy"] = [_policy_identity(source["policy"]) for source in sources]
    if hashes := sources[0].get("filter_hashes"):
        recipe["filter files"] = hashes
    return recipe


def _without_folder(spec: str) -> str:
    file, separator, name = spec.partition(".py:")
    return os.path.basename(file) + separator + name if separator else spec


def _policy_identity(policy: dict[str, Any]) -> str:
    if not policy.get("hash"):
        return policy["name"]
    function = (
        policy["name"].rpartition(".py:")[2] if policy["kind"] == "script" else "a checkpoint"
    )
    return f"{function} with content {policy['hash'][:23]}"
