"""Whether the shards among some datasets make up whole runs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.provenance import canonical, shard_of
from rlrec.recording.recipe import identity


def shard_problems(inputs: Sequence[Contents]) -> Iterator[str]:
    runs: dict[tuple[str, int, int], list[tuple[int, int]]] = defaultdict(list)
    for position, contents in enumerate(inputs):
        if shard := shard_of(contents.manifest):
            recipe = canonical(identity(contents.manifest.sources))
            runs[recipe, shard["count"], shard["episodes"]].append((position, shard["index"]))

    for (_, count, _), found in runs.items():
        run = f"the {count:,} shards of the run that {inputs[found[0][0]].place} belongs to"
        times = Counter(index for _, index in found)
        if len(times) < count:
            missing = (index for index in range(count) if index not in times)
            yield f"Of {run}, these are missing: {listed(missing)}."
        if repeated := [index for index in sorted(times) if times[index] > 1]:
            yield f"Of {run}, these are repeated: {listed(repeated)}."
        for (before, earlier), (position, index) in itertools.pairwise(found):
            if index < earlier or position != before + 1:
                yield (
                    f"{inputs[position].place} is misplaced: it is shard {index} of {count}, and "
                    f"comes after {inputs[position - 1].place}. Only shards in order give the "
                    "digest of a single run. A shell's * puts 10 before 2."
                )
                break
