"""Reading and writing recipe files, which hold the options of `collect` as TOML."""

import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from rlrec.base.checks import as_tuple
from rlrec.base.credentials import without_credentials
from rlrec.base.errors import RlrecError, UsageError, suggest
from rlrec.base.plain import from_plain
from rlrec.base.private_paths import with_home
from rlrec.base.toml import read_toml
from rlrec.base.types import Json, JsonObject, Keywords, PathLike
from rlrec.base.windows import IS_WINDOWS
from rlrec.datasets.dataset import Input, contents_of
from rlrec.datasets.journal.series import is_past_default_bound
from rlrec.datasets.manifest import Manifest, Run, Source
from rlrec.datasets.provenance import canonical
from rlrec.options.checkpoint_series import with_hub_prefix
from rlrec.options.declare import PAIRS, Option, options_of
from rlrec.options.recipe import split_agent
from rlrec.options.run import CollectOptions
from rlrec.options.sources import SHARE_KEYS, SOURCES, SWEEP
from rlrec.options.stored import recipe_from_json

_BY_NAME = {each.name: each for each in options_of(CollectOptions)}
_BY_FLAG = {each.flag[2:].replace("-", "_"): each for each in _BY_NAME.values()}
_BY_KEY = _BY_NAME | _BY_FLAG | {"out": _BY_NAME["output"], "failure": _BY_NAME["success"]}
_TYPE_NAMES = {
    bool: "true or false", int: "a number", str: "text in quotes", list: "a list", dict: "a table",
}  # fmt: skip


def read_recipe(path: PathLike) -> Keywords:
    """Reads a TOML file of options for `collect`.

    Args:
        path: The file. Paths in it are taken relative to its folder.

    Returns:
        The keyword arguments for `rlrec.collect`.
    """
    table, folder = read_toml(path, "recipe"), Path(path).expanduser().parent
    arguments = _table_to_arguments(with_home(table), path, folder)
    return {"env": None} | arguments if arguments.get("sources") else arguments


def _table_to_arguments(table: JsonObject, path: PathLike, folder: Path) -> Keywords:
    """Converts a TOML table to arguments of `collect`. Its paths are relative to `folder`."""
    arguments: Keywords = {}
    for key, value in table.items():
        spelling = key.lstrip("-").replace("-", "_")
        if (option := _BY_KEY.get(spelling)) is None:
            keys = [each.replace("_", "-") if "-" in key else each for each in _BY_NAME]
            raise UsageError(f"{path} has the unknown key {key!r}.{suggest(key, keys)}")
        if not isinstance(value, option.kind.toml_types):
            wanted = " or ".join(map(_TYPE_NAMES.__getitem__, option.kind.toml_types))
            raise UsageError(f"In {path}, {key} takes {wanted}, not {value!r}.")
        if option.name in arguments:
            raise UsageError(f"{path} sets {option.name} twice. Keep one.")
        if spelling in (f"no_{option.name}", option.off_flag[2:]):
            value = not value
        if option.kind is SOURCES:
            arguments[option.name] = [_source_to_arguments(each, path, folder) for each in value]
        elif option.name == "expert_options" and isinstance(value, dict):
            arguments[option.name] = _table_to_arguments(value, path, folder)
        else:
            arguments[option.name] = _value_to_argument(option, value, folder)
    return arguments


def _source_to_arguments(table: object, path: PathLike, folder: Path) -> Keywords:
    """Converts one [[sources]] table to an entry of the argument `sources` of `collect`."""
    if not isinstance(table, dict) or "sources" in table:
        raise UsageError(f"In {path}, write each source as a table of options under [[sources]].")
    shares = {key: table.pop(key) for key in SHARE_KEYS if key in table}
    return _table_to_arguments(table, path, folder) | shares


def _value_to_argument(option: Option, value: Json, folder: Path) -> object:
    """Converts one option's TOML value to the value that `collect` takes."""
    kind = option.kind
    if kind in (PAIRS, SWEEP):
        if isinstance(value, list):
            return kind.parse(map(str, value), option.name)
        return from_plain(json.loads(json.dumps(value, default=str)))  # dates become text
    if kind.is_path and type(value) is not int:
        if not all(isinstance(spec, str) for spec in as_tuple(value)):
            raise UsageError(f"In a recipe, {option.name} takes text in quotes, not {value!r}.")
        located = [_resolve_path(spec, folder, option) for spec in as_tuple(value)]
        return located if kind.repeatable else located[0]
    return kind.parse(value, option.flag) if isinstance(value, str) else value


def _resolve_path(spec: str, folder: Path, option: Option) -> str:
    """Returns `spec` with any path in it made relative to the recipe's `folder`.

    An input that exists only in the working folder keeps its path, since a printed recipe has its
    paths from there, wherever it is saved.
    """
    agent, of_agent = split_agent(spec, folder)
    if agent and option.name in ("policy", "expert"):
        return f"{agent}={_resolve_path(of_agent, folder, option)}"
    is_path = option.kind.is_path and option.kind.is_path(spec)
    file, separator, rest = spec.partition(".py:")
    if "://" in file or not (separator or is_path):
        return spec
    if re.search(r"[\x00-\x1f]", file):
        raise UsageError(f"{spec!r} holds a control character. Write paths in 'single' quotes.")
    if re.match(r"[A-Za-z]:[\\/]", file) and not IS_WINDOWS:
        raise UsageError(f"{spec} is on a Windows drive. Give a path from the recipe's folder.")
    file = os.path.expanduser(file.replace("\\", "/"))
    patterns = [f"{file}.py"] if separator else [file, f"{file}.zip"]
    here, beside = (
        any(glob.glob(each, root_dir=root) for each in patterns) for root in (".", folder)
    )
    is_only_here = here and not beside and option.name != "output"
    if not (here or beside) and option.name in ("policy", "expert"):
        is_only_here = with_hub_prefix(spec) != spec
    return (file if is_only_here else os.path.join(folder, file)) + separator + rest


def recipe_of(dataset: Input) -> str:
    """Writes out the options with which `collect` records a dataset again.

    Args:
        dataset: A path or a `Dataset`, which one run of `collect` must have made.

    Returns:
        The text of a TOML recipe file, without credentials.
    """
    contents = contents_of(dataset)
    manifest = contents.manifest.with_settings(without_credentials)
    if (run := reproducible_run(manifest)) is None:
        raise RlrecError(
            f"{contents.place} was not made by one run of collect with one recipe. "
            "`rlrec inspect --json` gives the recipe of each of its sources."
        )
    recipe, sources = _split_sources(manifest.sources, run)
    if lanes := recipe_from_json(recipe).lanes:
        recipe |= {"vector": True, "num_envs": lanes}
    shard = run.get("shard")
    if "quotas" not in run:
        episodes = shard["episodes"] if shard else run["episodes"]
        recipe |= {"steps": run["steps"]} if run["steps"] else {"episodes": episodes}
    optional = {
        "shard": shard and f"{shard['index']}/{shard['count']}",
        "shards": run.get("shards"),
        "max_failures": len(run.get("failures", [])),
        "max_attempts": max(run.get("searched", [0])) if is_past_default_bound(run) else None,
        "meta": manifest.meta,
    }
    recipe |= {key: value for key, value in optional.items() if value}
    return "\n[[sources]]\n".join(
        "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for table in (recipe, *sources)
    )


def reproducible_run(manifest: Manifest) -> Run | None:
    """Returns the run of `collect` that made a dataset, if one recipe can make it again.

    Returns None if another command made it, or if --allow-changes added sources.
    """
    return None if any("variant" in source for source in manifest.sources) else manifest.run


def _split_sources(sources: list[Source], run: Run) -> tuple[JsonObject, list[JsonObject]]:
    """Returns the options that all sources share, and a table of each source's other options.

    A source is one environment and policy of the run, and becomes a [[sources]] table.
    """
    # Whoever runs the recipe must decide for themselves to trust a checkpoint.
    recipes = [{k: v for k, v in s["recipe"].items() if k != "trust_checkpoint"} for s in sources]
    if "weights" not in run and "quotas" not in run:
        return recipes[0], []
    shared = {
        key: value
        for key, value in recipes[0].items()
        if all(key in each and canonical(each[key]) == canonical(value) for each in recipes)
    }
    shares = [{"weight": weight} for weight in run.get("weights", [])]
    shares += [
        {"episodes": count} for count in run.get("shard", {}).get("quotas") or run.get("quotas", [])
    ]
    own = ({key: value for key, value in each.items() if key not in shared} for each in recipes)
    return shared, [each | share for each, share in zip(own, shares)]


def _toml(value: Json) -> str:
    """Formats a JSON value as a TOML value on one line."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if value is None:  # TOML has no null
        return _toml({"%none": True})
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
