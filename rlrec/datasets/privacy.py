"""Keeping what is private out of the datasets and exports that are made of a dataset."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from rlrec.base.checks import check_flags
from rlrec.base.errors import UsageError
from rlrec.base.private_paths import as_published, as_stored
from rlrec.base.types import JsonObject
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.view import View
from rlrec.envs.rebuild import Trust, private_arguments
from rlrec.values.columns import RESET_OPTIONS
from rlrec.values.jsontext import dumps

Summary = TypeVar("Summary", bound=Mapping[str, Any])
_SETTINGS = ("path", "note", "sources", "meta", "history", "failures", "value_from")


def with_stored_options(view: View) -> View:
    """Returns the view with credentials and the home folder taken out of its reset options."""
    return replace(view, change_options=functools.partial(_changed_options, as_stored))


def published(contents: Contents) -> Contents:
    """Returns a dataset fit to share: its settings name no credentials or outside folders.

    An outside folder is one that is not in the working folder.
    """
    view = replace(contents.view, change_options=functools.partial(_changed_options, as_published))
    return replace(contents, view=view, manifest=contents.manifest.with_settings(as_published))


def published_summary(summary: Summary) -> Summary:
    """Returns a summary from `inspect` with nothing private in its settings."""
    settings = {key: summary[key] for key in _SETTINGS if key in summary}
    return cast(Summary, {**summary, **as_published(settings)})


def _changed_options(change: Callable[[JsonObject], JsonObject], text: str) -> str:
    """Returns an episode's reset options, which are JSON or empty text, after `change`."""
    options = {"reset_options": json.loads(text or "null")}
    changed = change(options)
    return text if dumps(changed) == dumps(options) else dumps(changed["reset_options"])


def trust_for(contents: Contents, trust_code: bool, env_args: Mapping[str, Any] | None) -> Trust:
    """Checks --trust-code and --env-arg, and returns them for making a dataset's environment."""
    check_flags(trust_code=trust_code)
    given = dict(env_args or {})
    if given and RESET_OPTIONS not in contents.view.schema:  # an episode's own can hold some too
        recipes = (source["recipe"] for source in contents.manifest.sources)
        private = {name for recipe in recipes for name in private_arguments(recipe)}
        if unknown := given.keys() - private:
            others = f" Those are: {listed(sorted(private))}." if private else " It has none."
            raise UsageError(
                f"Here --env-arg gives only the credentials of {contents.place}, and "
                f"{min(unknown)} is not one.{others}"
            )
    return Trust(trust_code, given)
