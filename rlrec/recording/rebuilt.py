"""The environment of a dataset's source, built again to take the stored seeds and actions."""

from typing import Any

from rlrec.options.recipe import EnvSettings, Recipe
from rlrec.recording.guards import Notices
from rlrec.recording.setup import RunSetup


def why_not_rebuilt(source: dict[str, Any]) -> str | None:
    if not source["recipe"].get("env"):
        return "the dataset does not say how to make the environment"
    if source["recipe"].get("vector"):
        return "a batched simulator (--vector) seeds no episode on its own"
    return None


def rebuild(
    source: dict[str, Any], settings: EnvSettings, filters: tuple[str, ...] = ()
) -> RunSetup:
    """The recorder's own setup, so that the seeding and the cap are those of the recording."""
    recipe = Recipe(
        **vars(settings), policy=(_never_acts,), filters=filters, seed=source.get("seed") or 0
    )
    return RunSetup(recipe, Notices())


def _never_acts(observation: Any) -> None:
    """As a script, it has the setup seed the global generators for each episode."""
