"""Whether the shards among some datasets make up whole runs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.identity import identity
from rlrec.datasets.manifest import Run
from rlrec.datasets.provenance import canonical, shard_of


class Shards:
    def __init__(self, parts: Sequence[Contents]) -> None:
        self._parts = parts
        self._runs: dict[tuple[str, int, int], list[tuple[int, int]]] = defaultdict(list)
        """For each run, the position and the index of its shards."""
        for position, part in enumerate(parts):
            if shard := shard_of(part.manifest):
                recipe = canonical(identity(part.manifest.sources))
                run = recipe, shard["count"], shard["episodes"]
                self._runs[run].append((position, shard["index"]))

    def missing_or_repeated(self) -> Iterator[str]:
        for (_, count, _), found in self._runs.items():
            first = self._parts[found[0][0]].place
            run = f"the {count:,} shards of the run that {first} belongs to"
            times = Counter(index for _, index in found)
            if len(times) < count:
                missing = (index for index in range(count) if index not in times)
                yield f"Of {run}, these are missing: {listed(missing)}."
            if repeated := [index for index in sorted(times) if times[index] > 1]:
                yield f"Of {run}, these are repeated: {listed(repeated)}."

    def misplaced(self) -> Iterator[str]:
        parts = self._parts
        for (_, count, _), found in self._runs.items():
            for (before, earlier), (position, index) in itertools.pairwise(found):
                if index < earlier or position != before + 1:
                    yield (
                        f"{parts[position].place} is misplaced: it is shard {index} of {count}, "
                        f"and comes after {parts[position - 1].place}. Only shards in order give "
                        "the digest of a single run. A shell's * puts 10 before 2."
                    )
                    break

    def whole_run(self) -> Run | None:
        """The run that they are together, if they are all of its shards and nothing else."""
        runs = [part.manifest.run for part in self._parts if part.manifest.run and part.complete]
        in_order = [(index, index) for index in range(len(self._parts))]
        if len(runs) < len(in_order) or list(self._runs.values()) != [in_order]:
            return None
        if (shard := runs[0]["shard"])["count"] != len(runs):
            return None
        failures = [failure for each in runs for failure in each.get("failures", [])]
        run = runs[0] | {"episodes": shard["episodes"], "failures": failures, "shards": len(runs)}
        del run["shard"]
        if "quotas" in shard:
            run["quotas"] = shard["quotas"]
        if run.get("searches"):
            run["searched"] = list(map(sum, zip(*(each["searched"] for each in runs))))
            run["attempts"] = sum(run["searched"])
            run["success_rate"] = sum(len(part.view) for part in self._parts) / run["attempts"]
        return run
