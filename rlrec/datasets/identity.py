"""When two recipes count as the same."""

import hashlib
import json
import os
from pathlib import PureWindowsPath
from typing import cast

from rlrec.base.credentials import map_settings
from rlrec.base.private_paths import as_stored
from rlrec.base.types import Json, JsonObject
from rlrec.datasets.manifest import PolicyEntry, Source
from rlrec.datasets.provenance import canonical
from rlrec.options.declare import options_of
from rlrec.options.recipe import DYNAMICS, Recipe


def identity(sources: list[Source]) -> JsonObject:
    """Returns the settings that two runs must share to count as one run.

    A policy's file counts by its content, and not by its path.
    """
    sources = as_stored(sources)  # a credential can be renewed, and an older release stored it
    first, *others = map(_recipe_identity, sources)
    own: JsonObject = {
        f"source {number}": each for number, each in enumerate(others, 1) if each != first
    }
    policies = [source["policy"] for source in sources]
    own["policy"] = list(map(_policy_identity, policies))
    if experts := [each for policy in policies for each in policy.get("experts", ())]:
        own["expert"] = [_policy_identity(cast(PolicyEntry, each)) for each in experts]
    return first | own


def recipe_hash(sources: list[Source]) -> str:
    return hashlib.sha256(canonical(identity(sources)).encode()).hexdigest()


def recipe_changes(before: JsonObject, now: JsonObject) -> dict[str, str]:
    """Returns a clause for each setting in which two identities differ, by the setting's name."""

    def shown(parts: JsonObject, name: str) -> str:
        return json.dumps(parts[name], ensure_ascii=False) if name in parts else "not set"

    labels = {"vector": "vector (the batched simulator's --num-envs)"}
    return {
        name: f"{labels.get(name, name)} was {shown(before, name)} and is now {shown(now, name)}"
        for name in before | now
        if before.get(name) != now.get(name)
    }


def environment_identity(recipe: JsonObject) -> JsonObject:
    """Returns the settings that decide how an environment starts and responds to actions.

    Its time limit and its frames are not among them.
    """
    settings = _comparable(as_stored({"recipe": recipe})["recipe"])
    arguments = {k: v for k, v in settings.get("env_args", {}).items() if k != "render_mode"}
    settings["env_args"] = arguments
    return {name: settings[name] for name in DYNAMICS if settings.get(name)}


def _recipe_identity(source: Source) -> JsonObject:
    """Returns the settings and the hashes of a source that must match on a resume."""
    hashes = {
        "filter files": source.get("filter_hashes"),
        "script files": source.get("script_hashes"),
        "the digest of start_from": source["starts"]["digest"] if "starts" in source else None,
    }
    return _comparable(source["recipe"]) | {name: each for name, each in hashes.items() if each}


def _comparable(stored: JsonObject) -> JsonObject:
    """Returns the settings of a recipe that must match on a resume, without folder names."""
    recipe = dict(stored)
    for option in options_of(Recipe):
        if not option.must_match:
            recipe.pop(option.name, None)
        elif option.kind.is_path and isinstance(specs := recipe.get(option.name), str | list):
            # The same file has other paths from other folders.
            recipe[option.name] = (
                without_folder(specs) if type(specs) is str else list(map(without_folder, specs))
            )
    recipe.pop("policy", None)
    if recipe.get("squashed") is False:  # --no-squashed lifts a refusal, and changes no episode
        del recipe["squashed"]
    # A file that an argument names has other paths too. Running episodes again tells its content.
    return dict(map_settings(recipe, _as_name))


def _as_name(value: Json, keys: tuple[str, ...]) -> Json:
    """Returns the last name of a path that starts with `./` or `~/`. Other values stay."""
    is_path = isinstance(value, str) and value.startswith(("./", "~/", ".\\", "~\\"))
    return PureWindowsPath(value).name if is_path else value  # that class splits at either slash


def without_folder(spec: str) -> str:
    """Drops the folder from a `folder/file.py:name` spec. Any other spec stays as it is."""
    file, separator, name = spec.partition(".py:")
    return os.path.basename(file) + separator + name if separator else spec


def _policy_identity(policy: PolicyEntry) -> str:
    """Returns text that identifies a policy: its content's hash, or else its name."""
    if not (content := policy.get("hash")):
        return cast(str, policy["name"])
    function = (
        policy["name"].rpartition(".py:")[2] if policy["kind"] == "script" else "a checkpoint"
    )
    return f"{function} with content {content[:23]}"
