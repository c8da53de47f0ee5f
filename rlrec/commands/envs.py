"""`list_envs`, which finds the environments that can be recorded."""

import fnmatch

from rlrec.base.errors import RlrecError, describe_error, warn
from rlrec.base.optional import install_command
from rlrec.commands.results import EnvList
from rlrec.envs.batched.named import SIMULATOR_FAMILIES
from rlrec.envs.families import FAMILIES, GYMNASIUM_EXTRAS, recordable_ids
from rlrec.envs.lookup import envpool_ids
from rlrec.options.recipe import ENVPOOL, batched_prefix
from rlrec.policies.heuristic import has_heuristic


def list_envs(pattern: str = "") -> EnvList:
    """Lists the environments that can be recorded with the installed packages.

    Args:
        pattern: A glob, or a part of an id or of a family's name. It ignores case, and by default
            matches everything.

    Returns:
        A dict of the matching `envs`, and of the well-known families that are `missing`, with the
        command that installs each.
    """

    def matches(text: str) -> bool:
        is_glob = bool(set(pattern) & set("*?["))
        return fnmatch.fnmatchcase(text.lower(), (pattern if is_glob else f"*{pattern}*").lower())

    ids = set()
    for family in filter(lambda each: each.is_installed(), FAMILIES):
        try:
            family.register()
        except RlrecError as error:
            warn(f"{family.name} is installed, but left out. {error}")
        if matches(family.name):
            ids |= set(filter(family.claims, recordable_ids()))
    named = [family for family in GYMNASIUM_EXTRAS if matches(family.name)]
    ids |= {
        each for each in recordable_ids() if matches(each) or any(f.claims(each) for f in named)
    }
    if pattern.lower().startswith(ENVPOOL[:-1]):  # EnvPool has over a thousand ids
        ids |= set(filter(matches, envpool_ids()))
    for simulators in filter(lambda each: each.is_installed(), SIMULATOR_FAMILIES):
        if simulators.module == "isaaclab" and "isaac" not in pattern.lower():
            continue  # listing its tasks can launch Isaac Sim, which takes a minute
        try:
            own = simulators.ids()
        except Exception as error:
            warn(f"{simulators.name} is installed, but left out: {describe_error(error)}")
        else:
            ids |= set(own if matches(simulators.name) else filter(matches, own))
    families = (*GYMNASIUM_EXTRAS, *FAMILIES, *SIMULATOR_FAMILIES)
    missing = [each for each in families if not each.is_installed()]
    wanted = [f for f in missing if matches(f.name) or matches(f.example) or f.claims(pattern)]
    if not (wanted or ids):
        wanted = missing  # a pattern that matches nothing may belong to any missing family
    return {
        "envs": [
            {"id": each, "heuristic": has_heuristic(each.removeprefix(batched_prefix(each)))}
            for each in sorted(ids, key=str.lower)
        ],
        "missing": [
            {
                "family": each.name,
                "example": each.example,
                "install": install_command(*each.install),
            }
            for each in wanted
        ],
    }
