"""The datasets that a folder, a glob or a list names, and reading them as one."""

import contextlib
import fnmatch
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rlrec.base.errors import RlrecError, warn
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents, load, load_store
from rlrec.datasets.joining import joined, with_summed_counts
from rlrec.datasets.journal.folder import PARTIAL, ShardsWork, WorkFolder
from rlrec.datasets.provenance import distinct
from rlrec.datasets.shards import Shards
from rlrec.datasets.units import Joinable, unlike_units
from rlrec.stores.kinds import STORES
from rlrec.stores.place import LocalPlace, Place

MAX_MEMBERS = 100_000
SHARD_NAME = re.compile(r"shard-\d+-of-\d+\.(h5|zarr)")
"""The pattern of the names that --shards gives its datasets."""
_REQUESTS = 32
_WILDCARD = re.compile(r"[*?[]")


def natural_order(path: object) -> list[str | int]:
    """Returns a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]{1,30})", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def datasets_in(folder: Place, pattern: str = "*") -> dict[Place, bool]:
    """Maps each dataset directly in a folder to whether it has an unfinished run."""
    listing = folder.names()
    if PARTIAL in listing and (new := ShardsWork(folder).replacements()):
        return {new[name]: False for name in fnmatch.filter(new, pattern)}
    names = {name for name in listing if not name.startswith(".")}
    stems = fnmatch.filter({name.removesuffix(PARTIAL) for name in names}, pattern)
    found = {folder / stem: stem + PARTIAL in names for stem in sorted(stems, key=natural_order)}
    return {place: found[place] for place in found if place.suffix in STORES}


def parent_of(place: Place) -> Place:
    parent, slash, _ = place.path.rpartition("/")
    return type(place)(parent or slash or ".")


def holds_shards(folder: Place) -> bool:
    """Returns whether --shards has written to a folder."""
    with contextlib.suppress(PermissionError):  # a folder can be writable and not readable
        return any(map(SHARD_NAME.fullmatch, folder.names()))
    return False


def _matches(pattern: Place) -> dict[Place, bool]:
    """Returns the datasets that a glob matches or, if none, those in the folders that it matches.

    Each maps to whether it has an unfinished run.
    """
    folders, name = _split(pattern)
    found = [datasets_in(folder, name) for folder in folders]
    found = found if any(found) else list(map(datasets_in, _folders(pattern)))
    return {place: each[place] for each in found for place in each}


def _split(pattern: Place) -> tuple[list[Place], str]:
    """Returns the folders that a glob looks in, and the pattern of its last name."""
    above, name = parent_of(pattern), pattern.path.rpartition("/")[2]
    is_pattern = _WILDCARD.search(above.path) and not above.exists()
    return _folders(above) if is_pattern else [above], name


def _folders(pattern: Place) -> list[Place]:
    """Returns the folders that a glob matches, apart from datasets and work folders."""
    folders, name = _split(pattern)
    inside = (folder / each for folder in folders for each in fnmatch.filter(folder.names(), name))
    return sorted((f for f in inside if f.suffix not in (*STORES, PARTIAL)), key=natural_order)


def load_members(place: Place) -> list[Contents] | None:
    """Opens each dataset in a folder or a glob. Returns None if `place` is one dataset."""
    if _WILDCARD.search(place.path) and not (place.exists() or place.beside(PARTIAL).exists()):
        is_partial = _matches(place)
    elif place.suffix not in (*STORES, PARTIAL) and place.is_folder():
        is_partial = datasets_in(place)
    else:
        return None
    if not is_partial:
        raise RlrecError(
            f"There is no dataset in {place}: no name there ends in {', '.join(STORES)}. If it "
            "is another tool's, convert it with `rlrec import`."
        )
    if len(is_partial) > MAX_MEMBERS:
        raise RlrecError(f"{place} has {len(is_partial):,} datasets. The limit is {MAX_MEMBERS:,}.")

    def load_member(member: Place) -> Contents | None:
        if not is_partial[member]:
            return load_store(member)
        # A job that was killed as it began leaves a work folder with nothing in it.
        return load(member.path) if has_begun(member) else None

    with ThreadPoolExecutor(1 if isinstance(place, LocalPlace) else _REQUESTS) as pool:
        return list(filter(None, pool.map(load_member, is_partial)))


def has_begun(member: Place) -> bool:
    """Returns whether a dataset exists, or its run has got as far as writing a manifest."""
    work = WorkFolder(member)
    return member.exists() or work.run.exists() or work.whole.exists()


def as_one(given: Sequence[Contents], name: Place, allow_mixed: bool = False) -> Contents:
    """Joins datasets into one, and refuses those whose values would mean different things.

    The result is incomplete if one of them is, or if shards are missing or repeated.
    """
    if not (parts := [part for part in given if len(part.view)]):
        raise RlrecError(f"{name} holds no episodes yet.")
    shards = Shards(parts)
    whole = joined(shards.kept_apart() if allow_mixed else parts)
    joinable = [Joinable(part.place, part.manifest, part.view.schema) for part in parts]
    if not allow_mixed and (unlike := unlike_units(joinable)):
        raise RlrecError(
            f"{unlike} In one column they would mean different things. Take them one at a time, "
            "make them again alike, or join them with `rlrec concat --allow-mixed`."
        )
    if not allow_mixed and (unlike := next(shards.unlike(), None)):
        raise RlrecError(
            f"{unlike} Record it again, or join the shards with `rlrec concat --allow-mixed`."
        )
    problems = list(shards.missing_or_repeated())
    for problem in shards.misplaced():
        warn(problem)
    if unfinished := [part.place for part in given if not part.complete]:
        problems.append(f"These are unfinished: {listed(unfinished)}.")
    notes = problems + distinct(part.note for part in given if part.note)[:1]
    manifest = replace(with_summed_counts(whole.manifest, parts), run=shards.whole_run())
    return Contents(
        whole.view, manifest, name, not problems, " ".join(notes) or None, tuple(parts),
        tuple(place for part in given for place in part.places),
    )  # fmt: skip
