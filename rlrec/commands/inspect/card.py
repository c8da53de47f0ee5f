"""A dataset card: Markdown, with the front matter that the Hugging Face Hub reads."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

import yaml

from rlrec.base.private_paths import as_published
from rlrec.base.types import Json, JsonObject
from rlrec.base.wording import counted, listed, number
from rlrec.commands.inspect import markdown
from rlrec.commands.recipes import recipe_of, reproducible_run
from rlrec.commands.results import DatasetSummary, Statistics
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.manifest import HistoryEntry, recipe_of_source
from rlrec.datasets.privacy import published, published_summary
from rlrec.datasets.provenance import distinct
from rlrec.options.declare import options_of
from rlrec.options.run import CollectOptions

# The licences for data and code that the Hub knows. It refuses a card with any other.
_HUB_LICENCES = """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear
    bsl-1.0 c-uda cc cc0-1.0 cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-sa-3.0 cc-by-sa-4.0
    cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nd-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0
    cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cdla-permissive-1.0 cdla-permissive-2.0
    cdla-sharing-1.0 epl-1.0 epl-2.0 eupl-1.1 gfdl gpl gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0
    mit mpl-2.0 odbl odc-by openrail other pddl unknown unlicense wtfpl zlib
""".split()  # noqa: SIM905
_SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
_FLAGS = {each.name: each.flag for each in options_of(CollectOptions)}
_FLAGS |= {"keys": "--key", "sources": "--source", "tasks": "--task", "splits": "--split"}
_MAX_ROWS = 100
_MAX_NOTE_CHARACTERS = 200


class Exported(NamedTuple):
    """The description of an export, for the card that goes into its folder."""

    path: str
    options: JsonObject
    """The arguments of `export`."""
    notes: list[str]
    front_matter: JsonObject


def card(contents: Contents, summary: DatasetSummary, exported: Exported | None = None) -> bytes:
    """Returns a dataset's card as Markdown.

    For the card of an export, `contents` is the export's input, and `summary` describes its output.
    """
    contents, summary = published(contents), published_summary(summary)
    if exported:
        exported = exported._replace(
            options=as_published(exported.options), notes=as_published(exported.notes)
        )
    meta = dict(summary["meta"])
    description = _pop_note(meta, "description")
    author, licence = _pop_note(meta, "author", "authors"), _pop_note(meta, "license", "licence")
    environments = distinct(recipe_of_source(each).env for each in summary["sources"])
    title = _pop_note(meta, "title") or _file_name(exported.path if exported else summary["path"])
    what = f"{counted(summary['episodes'], 'episode')} and {counted(summary['steps'], 'step')}"
    what += f" of {listed(environments)}" if all(environments) else ""
    facts = [("author", author), ("licence", licence), *_figures(summary)]
    facts += [(key, _shortened(number(value))) for key, value in meta.items()]
    parts = [
        f"# {markdown.line(title)}",
        markdown.paragraphs(description),
        markdown.line(f"{what}, for reinforcement or imitation learning."),
        markdown.table(("", ""), [fact for fact in facts if fact[1]][:_MAX_ROWS]),
        "## What it holds",
        *_contents_section(summary, exported),
        "## How it was made",
        *_origin_section(summary),
        "## Make it again",
        *_remake_section(contents, exported),
    ]
    front = _front_matter(title, licence, summary["steps"], exported)
    text = f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n\n" + "\n\n".join(
        filter(None, parts)
    )
    return f"{text}\n".encode(errors="backslashreplace")


def _pop_note(meta: JsonObject, *names: str) -> str:
    """Removes the notes with these names from `meta`, ignoring case, and returns them as one text.

    A note is a list if `concat` joined datasets in which it differed.
    """
    values = [meta.pop(key) for key in list(meta) if key.casefold() in names]
    values = [each for value in values for each in (value if type(value) is list else [value])]
    return ", ".join(str(each) for each in values if each is not None)


def _file_name(path: str) -> str:
    """Returns a path without its folders, which a published card should not reveal."""
    return PurePath(path).name or "dataset"


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_NOTE_CHARACTERS else f"{text[:_MAX_NOTE_CHARACTERS]}…"


def _front_matter(title: str, licence: str, steps: int, exported: Exported | None) -> JsonObject:
    """Returns the card's YAML header, with the fields that the Hugging Face Hub reads."""
    front: JsonObject = {"pretty_name": title}
    if licence:
        name = re.sub(r"[^a-z0-9.]+", "-", licence.lower()).strip("-") or "other"
        is_known = name in _HUB_LICENCES
        front |= {"license": name} if is_known else {"license": "other", "license_name": name}
    bounds = min(max(0, len(str(steps)) - 3), len(_SIZES) - 1)
    front["size_categories"] = [f"{_SIZES[bounds - 1]}<n<{_SIZES[bounds]}" if bounds else "n<1K"]
    front |= {"task_categories": ["reinforcement-learning"], "tags": ["rlrec"]}
    if exported:
        for key, values in exported.front_matter.items():
            front[key] = [*values, *front.get(key, ())]
    return front


def _figures(summary: DatasetSummary) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each figure in the card's first table."""

    def spread(of: Statistics) -> str:
        mean, std, low, high = (number(of.get(name)) for name in ("mean", "std", "min", "max"))
        return "" if of["mean"] is None else f"{mean} ± {std}, from {low} to {high}"

    if not summary["complete"]:
        yield "incomplete", "These are only some of the episodes of their run."
    yield "return", spread(summary["returns"])
    if summary["costs"]:
        yield "cost", spread(summary["costs"])
    yield "length", spread(summary["lengths"])
    if summary["success_rate"] is not None:
        yield "success", f"{summary['success_rate']:.1%}"
    if summary["attempts"] is not None:
        yield "attempts", f"{summary['attempts']:,}"
    if d4rl := summary["d4rl"]:
        yield "D4RL score", f"{d4rl['score']:.1f} on {d4rl['task']}. {d4rl['note']}"


def _contents_section(summary: DatasetSummary, exported: Exported | None) -> Iterator[str]:
    """Yields the paragraphs on the dataset's columns, or on the format of an export."""
    if exported:
        yield markdown.line(f"It is in the {exported.options['format']} format.")
        yield "\n".join(f"- {markdown.line(note.replace('`', ''))}" for note in exported.notes)
        return
    yield "Row t holds observation t, the action taken from it, and what that step returned."
    columns = list(summary["columns"].items())[:_MAX_ROWS]
    rows = ((path, tuple(each["shape"]), each["dtype"]) for path, each in columns)
    yield markdown.table(("column", "shape", "dtype"), rows)
    name = _file_name(summary["path"])
    yield markdown.code("python", f"import rlrec\n\ndataset = rlrec.open({name!r})")


def _origin_section(summary: DatasetSummary) -> Iterator[str]:
    """Yields the paragraphs on the dataset's environments, policies, versions and history."""
    sources = summary["sources"]
    rows = (
        (
            recipe_of_source(each).env or "unknown",
            each["policy"]["name"],
            listed(each["tasks"], 3),
            number(each["seed"]),
            f"{each['episodes']:,}",
            number(each["returns"]["mean"]),
        )
        for each in sources[:_MAX_ROWS]
    )
    yield markdown.table(("environment", "policy", "task", "seed", "episodes", "mean return"), rows)
    if more := len(sources[_MAX_ROWS:]):
        yield f"There are {more:,} more sources."
    if versions := distinct(f"{k} {v}" for each in sources for k, v in each["versions"].items()):
        yield markdown.line(f"Recorded with {', '.join(versions)}.")
    if history := summary["history"]:
        yield "These commands of rlrec led to it:"
        yield markdown.code("text", "\n".join(map(_command_of, history[-_MAX_ROWS:])))


def _remake_section(contents: Contents, exported: Exported | None) -> Iterator[str]:
    """Yields the paragraphs with the commands that make the dataset again and verify it."""
    manifest, name = contents.manifest, _as_argument(str(contents.place))
    lines = []
    if reproducible_run(manifest):
        yield "Save this as `recipe.toml`. The digest is a hash of every transition."
        yield markdown.code("toml", recipe_of(Dataset(contents)))
        lines.append(shlex.join(["rlrec", "collect", "--config", "recipe.toml", "-o", name]))
    elif manifest.history and manifest.digest:
        yield "Start from the inputs of the last command. A digest is a hash of every transition."
        last = manifest.history[-1]
        known = ((each["path"], each["digest"]) for each in last["inputs"])
        lines += [_verify_command(path, digest) for path, digest in known if digest]
        lines.append(f"{_command_of(last)} -o {shlex.quote(name)}")
    else:
        yield "No single command makes it. The digest is a hash of its rows."
    lines.append(_verify_command(name, str(contents.digest)))
    if exported:
        options = exported.options | {"allow_incomplete": not contents.complete}
        words = ["rlrec", "export", name, *_flags(options), "-o"]
        lines.append(shlex.join([*words, _as_argument(exported.path)]))
    yield markdown.code("sh", "\n".join(lines))


def _as_argument(path: str) -> str:
    """Returns a path's file name in a form that a command does not take for a flag."""
    return re.sub("^-", "./-", _file_name(path))


def _verify_command(path: str, digest: str) -> str:
    return shlex.join(["rlrec", "verify", _as_argument(path), "--digest", digest])


def _command_of(entry: HistoryEntry) -> str:
    """Returns the shell command of an entry in a dataset's history, without its output."""
    inputs = (_as_argument(each["path"]) for each in entry["inputs"])
    return shlex.join(["rlrec", entry["command"], *inputs, *_flags(entry["options"])])


def _flags(options: Mapping[str, Json]) -> Iterator[str]:
    """Yields the words of a command line that gives these options."""
    for name, value in options.items():
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if isinstance(value, dict):
            value = value.get("%tuple") or [
                f"{key}={each if name == 'keys' else json.dumps(each)}"
                for key, each in value.items()
            ]
        if value is True:
            yield flag
        elif value is False and name == "success":
            yield "--failure"
        elif value is not None and value is not False:
            for each in value if isinstance(value, list) else [value]:
                yield from (flag, str(each))
