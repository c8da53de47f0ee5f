"""The environment of a dataset's source, built again to take the stored seeds and actions."""

import json
from typing import Any

from rlrec.base.errors import Notify, WarnOnce
from rlrec.base.plain import from_plain
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import transformed
from rlrec.envs.rebuild import Trust, usable
from rlrec.options.recipe import EnvSettings, Recipe
from rlrec.recording.setup import RunSetup
from rlrec.values.columns import ACTIONS, MINARI_OPTIONS, RESET_OPTIONS, Block


def why_not_rebuilt(source: Source) -> str | None:
    if not source["recipe"].get("env"):
        return "the dataset does not say how to make the environment"
    if source["recipe"].get("vector"):
        return "a batched simulator (--vector) seeds no episode on its own"
    if "agent" in source:
        return "it holds the actions of only one of the agents"
    if transformed(source, ACTIONS):
        return "a transform changed the actions"
    return None


def rebuild(
    source: Source,
    settings: EnvSettings,
    filters: tuple[Any, ...] = (),
    notify: Notify | None = None,
) -> RunSetup:
    """The recorder's own setup, so that the seeding and the cap are those of the recording."""
    recipe = Recipe(
        **vars(settings), policy=(_never_acts,), filters=filters, seed=source.get("seed") or 0
    )
    return RunSetup(recipe, notify or WarnOnce())


def own_reset_options(episode: Block, trust: Trust) -> Any:
    """Those stored in an episode's row of the episode columns, or None."""
    for path in (RESET_OPTIONS, MINARI_OPTIONS):
        if path in episode and episode[path].is_json and (text := episode[path].values[0]):
            return from_plain(usable({"reset_options": json.loads(text)}, trust)["reset_options"])
    return None


def _never_acts(observation: Any) -> None:
    """As a script, it has the setup seed the global generators for each episode."""
