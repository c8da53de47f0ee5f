"""Finding the passwords, keys and tokens among settings, so that none is ever stored."""

import contextlib
import itertools
import json
import re
from collections import ChainMap
from collections.abc import Callable, Container

from rlrec.base.types import Json, JsonObject

HIDDEN = "<hidden>"
"""The text that a stored setting has in place of a credential or of a private folder."""

_PASSWORD = r"pass(word|wd|phrase|code)|pwd"
_SECRET_NAME = re.compile(
    rf"""(.*_)?({_PASSWORD} | secrets? | credentials? | creds | auth | authori[sz]ation | cookies?
        | token | bearer | jwt | (api|auth|access|refresh|hf|gh)(key|token|secret)
        | (db|sql|ftp|smtp|user|admin|proxy)_pass | (openai|anthropic|gemini|wandb|aws|hf)_key
        | (api|access|secret|private|licen[cs]e|auth|account|subscription|client|ssh)_keys?(_id)?
    )""",
    re.VERBOSE,
)
# The special tokens of a language model are not secrets.
_VOCABULARY = re.compile(r"(.*_)?(bos|eos|pad|unk|sep|cls|mask|start|end|stop|special)_token")
# A run of 12 letters and digits tells a random key from words joined by dashes or underscores.
_RANDOM_RUN = r"(?=[\w+=-]{0,256}?(?=[A-Za-z]{0,11}\d)[A-Za-z0-9]{12})"
_LOOKS_RANDOM = re.compile(rf"{_RANDOM_RUN}(?=.*[A-Za-z])[A-Za-z0-9+=_-]{{24,}}")
_PLAIN_WORD = re.compile(r"true|false|none|null|[\d.+-]*", re.IGNORECASE)
# Credentials inside a longer text. The group `secret` is the part to hide.
_IN_TEXT = [
    # As in https://name:password@host and https://token@host, but not http://host:8080/a@b.
    re.compile(r"://(?P<secret>[^\s/@:]{0,256}:(?!\d+/)[^\s'\"]{1,256}|[\w.~-]{16,256})@"),
    re.compile(r"[?&](sig|signature|key|x-(amz|goog)-signature)=(?P<secret>[^\s&'\")]+)", re.I),
    re.compile(r"\b(Bearer|Authorization: (Basic|Token)) (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(
        rf"\b(?P<secret>sk-{_RANDOM_RUN}[\w-]{{20,}}"
        r"|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
        r"|glpat-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abprs]-[\w-]{10,})"
    ),
]
# As in `name=value`, `--name value`, `{"name": "value"}`, and `name: value` at the start of a line.
_ASSIGNMENT = re.compile(
    r"""(  (?<![\w-])(?P<name>[\w-]{1,64})\ ?=\ ? | (?<![\w-])--(?P<flag>[\w-]{1,64})\ (?!-)
         | ([{,]\ ?|^\ {0,32})['"]?(?P<key>[\w-]{1,64})['"]?:\ ?)
        (?=(?P<quote>['"])(?P<quoted>.{0,4096}?)(?P=quote) | (?P<bare>[^\s,&;)}'"]{1,4096}))""",
    re.VERBOSE | re.MULTILINE,
)
_SHORTEST_TO_SEARCH = 6
# Where an import keeps dicts by the names of arrays. An array called `token` is no secret.
_DICTS_OF_ARRAY_NAMES = {
    ("inputs", "arrays"),
    ("origin", "names"),
    *(("origin", "details", name) for name in ("types", "arrow_types", "constants")),
    *(("origin", "details", name) for name in ("features", "numbered", "leaves", "owners")),
}


def map_settings(value: Json, change: Callable[[Json, tuple[str, ...]], Json]) -> Json:
    """Returns JSON with each leaf replaced by `change(leaf, the keys that lead to it)`.

    Text that is itself JSON, as other tools keep their settings, is searched for leaves too. A key
    that may be a path or a URL is changed like a leaf.
    """

    def renamed(key: Json, keys: tuple[str, ...], taken: Container[Json]) -> Json:
        if not isinstance(key, str) or not ("/" in key or "\\" in key):
            return key
        new = change(key, keys)
        numbered = itertools.chain([new], (f"{new} ({count})" for count in itertools.count(2)))
        return key if new == key else next(each for each in numbered if each not in taken)

    def changed(value: Json, keys: tuple[str, ...]) -> Json:
        if isinstance(value, dict):
            made: JsonObject = {}
            for key, each in value.items():
                path = (*keys, "" if keys[1:] in _DICTS_OF_ARRAY_NAMES else str(key))
                made[renamed(key, keys, ChainMap(made, value))] = changed(each, path)
            return made
        if isinstance(value, list):
            is_pair = keys[-1:] == ("%items",) and len(value) == 2
            named = zip(["", *value], value)  # a command line has a value after its flag
            return [
                changed(each, (*keys, name) if _names_the_next(name, is_pair) else keys)
                for name, each in named
            ]
        if isinstance(value, str) and value.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                new = changed(inner := json.loads(value), keys)
                return value if new == inner else json.dumps(new)
        return change(value, keys)

    return changed(value, ())


def _names_the_next(item: Json, is_pair: bool) -> bool:
    """Returns whether a list's item is the name of the item after it, as a flag or a key is."""
    return isinstance(item, str) and (is_pair or item.startswith("--"))


def without_credentials(settings: Json, known: Json = None) -> Json:
    """Returns JSON with `HIDDEN` in place of each credential.

    Credentials are recognised by their names, by their place in a URL, and by well-known prefixes.
    Those in `settings` and in the `known` settings are also hidden wherever else they are quoted.
    """
    secrets: set[str] = set()
    map_settings(known, lambda value, keys: _hidden(value, keys, secrets))
    hidden = map_settings(settings, lambda value, keys: _hidden(value, keys, secrets))
    # A password of letters alone may also be part of a name, so it is replaced only in errors.
    quotable = [each for each in secrets if len(each) >= _SHORTEST_TO_SEARCH and each != HIDDEN]

    def hide_quoted(value: Json, keys: tuple[str, ...]) -> Json:
        if not isinstance(value, str):
            return value
        for secret in sorted(quotable, key=len, reverse=True):
            if not secret.isalpha() or keys[-1:] == ("error",):
                value = value.replace(secret, HIDDEN)
        return value

    return map_settings(hidden, hide_quoted) if quotable else hidden


def _hidden(value: Json, keys: tuple[str, ...], found: set[str]) -> Json:
    """Returns a JSON value with `HIDDEN` in place of its credentials, and adds those to `found`.

    `keys` lead to the value in the settings.
    """
    if value is None or isinstance(value, bool) or value == "":
        return value
    if any(_is_secret(key, value) for key in keys):
        found.add(str(value))
        return HIDDEN
    if not isinstance(value, str):
        return value
    spans = [match.span("secret") for pattern in _IN_TEXT for match in pattern.finditer(value)]
    for match in _ASSIGNMENT.finditer(value):
        group = "bare" if match["quoted"] is None else "quoted"
        given = int(match[group]) if match[group].isdecimal() else match[group]
        is_word = isinstance(given, str) and _PLAIN_WORD.fullmatch(given)
        if not is_word and _is_secret(match["name"] or match["flag"] or match["key"], given):
            spans.append(match.span(group))
    pieces, done = list[str](), 0
    for start, stop in sorted(spans):
        if start >= done:
            pieces += value[done:start], HIDDEN
            found.update({value[start:stop], value[start:stop].partition(":")[2]})
        done = max(done, stop)
    return "".join([*pieces, value[done:]])


def _is_secret(name: str, value: Json) -> bool:
    """Returns whether a setting with this name and value is a credential."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    if not isinstance(value, str):  # a number called `secret` or `token` is part of a game
        return bool(re.fullmatch(rf"(.*_)?({_PASSWORD}|api_?key)", words))
    if _SECRET_NAME.fullmatch(words):
        return not _VOCABULARY.fullmatch(words)
    return words.endswith("key") and bool(_LOOKS_RANDOM.fullmatch(value))
