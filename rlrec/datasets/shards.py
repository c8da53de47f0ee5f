"""Whether the shards among some datasets make up whole runs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.fingerprints import Fingerprint, as_variant, first_sources
from rlrec.datasets.identity import identity, recipe_changes, recipe_hash
from rlrec.datasets.manifest import Run
from rlrec.datasets.provenance import shard_of


class Shards:
    """The shards among some datasets, grouped by the run that each belongs to.

    A shard is one of the datasets into which --shard or --shards divides a run. `parts` are all the
    datasets, and a source is an environment and a policy in a manifest.
    """

    def __init__(self, parts: Sequence[Contents]) -> None:
        self._parts = parts
        self._runs: dict[tuple[str, int, int], list[tuple[int, int]]] = defaultdict(list)
        """For each run, each of its shards' position in `parts` and index in the run."""
        hashed, last_hash = None, ""
        for position, part in enumerate(parts):
            if shard := shard_of(part.manifest):
                if (sources := first_sources(part.manifest.sources)) != hashed:  # hashing is slow
                    hashed, last_hash = sources, recipe_hash(sources)
                recipe = shard.get("recipe") or last_hash
                run = recipe, shard["count"], shard["episodes"]
                self._runs[run].append((position, shard["index"]))

    def missing_or_repeated(self) -> Iterator[str]:
        """Yields sentences on the shards that a run lacks or has twice."""
        for (_, count, _), shards in self._runs.items():
            first = self._parts[shards[0][0]].place
            run = f"the {count:,} shards of the run that {first} belongs to"
            times = Counter(index for _, index in shards)
            if len(times) < count:
                missing = (index for index in range(count) if index not in times)
                yield f"Of {run}, these are missing: {listed(missing)}."
                yield from self._with_other_recipe(self._parts[shards[0][0]], count)
            if repeated := [index for index in sorted(times) if times[index] > 1]:
                yield f"Of {run}, these are repeated: {listed(repeated)}."

    def _with_other_recipe(self, part: Contents, count: int) -> Iterator[str]:
        """Yields a sentence on a later shard that fits `part`'s run but for its settings."""
        for (_, other_count, _), shards in self._runs.items():
            other = self._parts[shards[0][0]]
            if other_count == count > len(shards) and shards[0][0] > self._parts.index(part):
                before, now = (identity(each.manifest.sources) for each in (part, other))
                if clauses := recipe_changes(before, now).values():
                    yield f"{other.place} is of another run: {'; '.join(clauses)}."
                    return

    def unlike(self) -> Iterator[str]:
        """Yields a sentence on each shard that was recorded differently from its run's first."""
        for part, first, difference in self._unlike_the_first():
            yield f"{part.place} was not recorded as {first.place} was: {difference}."

    def kept_apart(self) -> list[Contents]:
        """Returns the datasets, with separate sources for a shard unlike its run's first."""
        unlike = {part for part, _, _ in self._unlike_the_first()}

        def marked(part: Contents) -> Contents:
            sources = as_variant(Fingerprint.of(part.manifest))
            return replace(part, manifest=replace(part.manifest, sources=sources))

        return [marked(part) if part in unlike else part for part in self._parts]

    def _unlike_the_first(self) -> Iterator[tuple[Contents, Contents, str]]:
        """Yields each shard that differs from its run's first, that first shard, and how."""
        for shards in self._runs.values():
            parts = [self._parts[position] for position, _ in shards]
            unmarked = [part for part in parts if "variant" not in part.manifest.sources[-1]]
            for part in unmarked[1:]:
                first, own = Fingerprint.of(unmarked[0].manifest), Fingerprint.of(part.manifest)
                if first != own and (difference := first.difference(own)):
                    yield part, unmarked[0], difference

    def misplaced(self) -> Iterator[str]:
        """Yields a sentence for each run whose shards are not together and in order."""
        parts = self._parts
        for (_, count, _), shards in self._runs.items():
            for (previous_position, previous_index), (position, index) in itertools.pairwise(
                shards
            ):
                if index < previous_index or position != previous_position + 1:
                    yield (
                        f"{parts[position].place} is misplaced: it is shard {index} of {count}, "
                        f"and comes after {parts[position - 1].place}. Only shards in order give "
                        "the digest of a single run. A shell's * puts 10 before 2."
                    )
                    break

    def whole_run(self) -> Run | None:
        """Returns the manifest's `run` entry for all the datasets together, or None.

        It is None unless they are all the shards of one run, finished and in order.
        """
        runs = [part.manifest.run for part in self._parts if part.manifest.run and part.complete]
        in_order = [(index, index) for index in range(len(self._parts))]
        if len(runs) < len(in_order) or list(self._runs.values()) != [in_order]:
            return None
        if (shard := runs[0]["shard"])["count"] != len(runs):
            return None
        failures = [failure for each in runs for failure in each.get("failures", [])]
        run = runs[0] | {"episodes": shard["episodes"], "failures": failures, "shards": len(runs)}
        del run["shard"]
        run.pop("traces", None)
        if "quotas" in shard:
            run["quotas"] = shard["quotas"]
        if run.get("searches"):
            run["searched"] = list(map(sum, zip(*(each["searched"] for each in runs))))
            run["attempts"] = sum(run["searched"])
            run["success_rate"] = sum(len(part.view) for part in self._parts) / run["attempts"]
        return run
