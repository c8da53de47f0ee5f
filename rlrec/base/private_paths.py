"""Paths as a dataset stores them, and as a card, a report or an export shows them."""

import functools
import os
import re
from pathlib import Path

from rlrec.base.credentials import HIDDEN, map_settings, without_credentials
from rlrec.base.types import Json

# rlrec notes a path under the first keys. Under the second, the contents are the user's own.
_PATH_KEYS = {"policy", "expert", "start_from", "vecnormalize", "name", "path", "value_from"}
_FREE_KEYS = {"env_args", "reset_options", "preset_args", "meta", "minari_specs"}
_START = r"(?:[A-Za-z]:|\.\.)?[\\/]"
_SCRIPT = re.compile(rf"^{_START}.*?\.py(?=:)")
_PATH = re.compile(rf"(?:^|(?<=\w=)){_START}.*?(?:\.py(?=:)|(?=, [\w*?\[\]-]+=)|$)")
_OUTSIDE = r"(?:~|\.\.|[A-Za-z]:|s3:/|file://~?)?[\\/]"
_FOLDER = r"[^\\/\s,()]{1,255}(?: [^\\/\s,()~.][^\\/\s,()]{0,255}){0,3}"
_OUTSIDE_FOLDERS = [
    re.compile(rf"^{_OUTSIDE}(?:[^(\n]*[\\/])?(?P<name>[^\\/\s:(]*)"),
    re.compile(rf"(?<=['\"]){_OUTSIDE}(?:[^'\"\n]{{0,4096}}[\\/])?(?P<name>[^\\/'\"]*)(?=['\"])"),
    re.compile(rf"(?<=[\s=(\[,]){_OUTSIDE}(?:{_FOLDER}[\\/]){{0,64}}(?P<name>[^\\/\s,():]*)"),
]
_HOME = re.compile(r"(?:[A-Za-z]:)?[\\/](?:home|Users)[\\/][^\\/]+")


def as_stored(settings: Json, known: Json = None) -> Json:
    """Returns settings as a dataset stores them: without credentials or the home folder's name.

    Paths become relative to the working folder or `~`. Credentials in `known` are hidden too.
    """
    return map_settings(without_credentials(settings, known), _with_stored_paths)


def as_published(settings: Json) -> Json:
    """Returns settings fit to share: no credentials, and only the last name of outside paths.

    An outside path is one that is not in the working folder.
    """
    return map_settings(as_stored(settings), _without_outside_folders)


def _with_stored_paths(value: Json, keys: tuple[str, ...]) -> Json:
    """Makes the paths in one setting relative to the working folder or `~`. `keys` lead to it."""
    if not isinstance(value, str) or not ("/" in value or "\\" in value):
        return value
    if not _FREE_KEYS.intersection(keys):
        pattern = _PATH if keys and keys[-1] in _PATH_KEYS else _SCRIPT
        value = pattern.sub(lambda match: _stored_path(match[0]), value)
    # Text that starts with a slash need not be a path, so only the working and home folders are
    # replaced in it.
    for pattern, short in _own_folders(os.getcwd(), os.path.expanduser("~")):
        value = pattern.sub(short, value)
    return value


@functools.cache
def _own_folders(working: str, home: str) -> list[tuple[re.Pattern[str], str]]:
    """Returns a pattern for each spelling of the working and home folders, with its `.` or `~`.

    The longest spelling comes first.
    """
    shorts = {
        spelling: short
        for folder, short in ((home, "~"), (working, "."))
        for path in (Path(folder), Path(folder).resolve())
        for spelling in (str(path), path.as_posix())
        if path.parent != path
    }
    return [
        (re.compile(rf"(?<![\w.~>-]){re.escape(spelling)}(?![\w.-])"), shorts[spelling])
        for spelling in sorted(shorts, key=len, reverse=True)
    ]


def _stored_path(given: str) -> str:
    """Returns a path relative to the working folder or to `~`, unless that would hide nothing."""
    working, home = Path.cwd(), Path(os.path.expanduser("~")).resolve()
    path = Path(os.path.abspath(given))
    if not path.is_relative_to(working):  # the file's folder may be a link, as a home often is
        path = path.parent.resolve() / path.name
    stays_in_home = working.is_relative_to(home) and (
        path.is_relative_to(working) or not os.path.isabs(given)
    )
    if path.is_relative_to(home) and home.parent != home and not stays_in_home:
        return f"~/{path.relative_to(home).as_posix()}"
    # Climbing to the root and down again would hide nothing, and hold only in this folder.
    if path.parts[:2] != working.parts[:2]:
        return given
    return Path(os.path.relpath(path, working)).as_posix()


def _without_outside_folders(value: Json, keys: tuple[str, ...]) -> Json:
    """Puts `HIDDEN` in place of the folders of each path that is outside the working folder."""

    def shortened(match: re.Match[str]) -> str:
        path, name = match[0], match["name"]
        if _HOME.fullmatch(path):
            return HIDDEN
        return f"{HIDDEN}/{name}" if _is_path(path, name) else path

    for pattern in _OUTSIDE_FOLDERS if isinstance(value, str) else ():
        value = pattern.sub(shortened, value)
    return value


def _is_path(text: str, name: str) -> bool:
    """Returns whether text is a file's path, and not just a name with a slash, as ROS has."""
    if not text.startswith(("/", "\\")):
        return True
    top = text[1:].partition("/")[0]
    is_on_disk = bool(top) and os.path.isdir(f"/{top}")
    return "/" in text[1:] and bool(is_on_disk or _HOME.match(text) or os.path.splitext(name)[1])


def with_home(settings: Json) -> Json:
    """Returns JSON with the home folder in place of each `~` that starts a path."""

    def expanded(value: Json, keys: tuple[str, ...]) -> Json:
        if not isinstance(value, str):
            return value
        home = Path(os.path.expanduser("~")).as_posix()
        return re.sub(r"(?:^|(?<=[='\"]))~(?=[\\/])", lambda _: home, value)

    return map_settings(settings, expanded)
