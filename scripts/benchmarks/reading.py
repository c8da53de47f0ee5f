"""The speed and memory of reading datasets and working on them."""

import itertools
import operator
import os

import gymnasium
import numpy as np

import rlrec
from scripts.benchmarks.measuring import Figure, Race, folder, in_a_process
from scripts.benchmarks.rivals import atari, minari_collector

_read_columns = operator.attrgetter(
    "observations", "final_observation", "actions", "rewards", "terminateds", "truncateds"
)


def episodes():
    import minari

    for name, options, target in (
        ("CartPole-v1", {"episodes": 1000}, 20),
        ("ALE/Breakout-v5", {"episodes": 16, "preset": "atari"}, 3),
    ):
        with folder() as path:
            dataset = rlrec.collect(name, path / "a.h5", infos=False, **options)
            rlrec.concat([dataset], path / "a.zarr")
            # Minari's own collector writes its copy, from the same seeds and actions.
            env = atari(name) if "preset" in options else gymnasium.make(name)
            actions = iter(dataset.column("actions"))
            theirs = minari_collector(env, dataset.seeds.tolist(), path, lambda _: next(actions))[2]  # noqa: B023
            assert theirs.total_steps == dataset.steps

            def read(file, path=path):
                with rlrec.open(path / file) as opened:
                    for episode in opened:
                        _read_columns(episode)
                    return len(opened)

            def read_theirs(theirs=theirs):
                return sum(1 for _ in minari.load_dataset(theirs.id).iterate_episodes())

            race = Race(
                cores=len(os.sched_getaffinity(0)),
                h5=lambda: read("a.h5"),
                zarr=lambda: read("a.zarr"),
                minari=read_theirs,
            )
        for store, key in (("HDF5", "h5"), ("Zarr", "zarr")):
            yield race.speed(f"reading {name}, {store} / Minari", key, "minari", target, "episode")


def imports():
    import minari

    with folder() as path:
        theirs = minari_collector(gymnasium.make("CartPole-v1"), range(2000), path)[2]

        def read():
            return sum(map(len, minari.load_dataset(theirs.id).iterate_episodes()))

        race = Race(
            ours=lambda: rlrec.import_dataset(theirs.id, path / "a.h5", overwrite=True).steps,
            minari=read,
        )
    yield race.speed("importing CartPole-v1 from Minari / Minari reading it", "ours", "minari", 1)


def minibatches():
    for title, name, options, count in (
        ("Hopper states", "Hopper-v5", {"steps": 50_000}, 5000),
        ("Breakout frames", "ALE/Breakout-v5", {"steps": 4000, "preset": "atari"}, 100),
    ):
        with folder() as path:
            dataset, rng = rlrec.collect(name, path / "a.h5", **options), np.random.default_rng(0)
            arrays = [
                dataset.column(each)
                for each in ("observations", "actions", "rewards", "terminateds", "truncateds")
            ]
            arrays.append(np.concatenate([episode.next_observations for episode in dataset]))

            def indexing(arrays=arrays, rng=rng, count=count):
                for _ in range(count):
                    rows = rng.integers(len(arrays[0]), size=256)
                    batch = [array[rows] for array in arrays]  # noqa: F841
                return count

            def sampler(serve, dataset=dataset, count=count, path=path):
                batches = iter(dataset.transitions(256, serve=serve, cache=path))
                return lambda: sum(1 for _ in itertools.islice(batches, count))

            race = Race(numpy=indexing, memory=sampler("memory"), mmap=sampler("mmap"))
        for serve in ("memory", "mmap"):
            yield race.speed(
                f"minibatches of {title}, {serve} / NumPy", serve, "numpy", 0.5, "batch"
            )


def chunks():
    yield _chunks("Hopper states", "Hopper-v5", {"steps": 50_000}, 256, 2000)
    yield _chunks("Breakout frames", "ALE/Breakout-v5", {"steps": 4000, "preset": "atari"}, 64, 200)


def _chunks(title, name, options, size, count):
    with folder() as path:
        dataset, rng = rlrec.collect(name, path / "a.h5", **options), np.random.default_rng(0)
        observations, actions = dataset.column("observations"), dataset.column("actions")
        lasts = np.repeat(dataset.lengths.cumsum() - 1, dataset.lengths)[:, None]
        firsts = lasts + 1 - np.repeat(dataset.lengths, dataset.lengths)[:, None]

        def three_lines():
            for _ in range(count):
                rows = rng.integers(len(actions), size=size)
                observations[np.maximum(rows[:, None] + np.arange(-1, 1), firsts[rows])]
                actions[np.minimum(rows[:, None] + np.arange(16), lasts[rows])]
            return count

        batches = iter(dataset.chunks(size, horizon=16, history=2))
        race = Race(
            numpy=three_lines, ours=lambda: sum(1 for _ in itertools.islice(batches, count))
        )
    return race.speed(f"chunks of {title} in memory / NumPy", "ours", "numpy", 0.7, "batch")


def streamed_states():
    with folder() as path:
        part = rlrec.collect("Hopper-v5", path / "part.h5", steps=100_000, infos=False)
        dataset = rlrec.concat([part] * 20, path / "a.h5")  # 220 MB

        def epoch(**options):
            return sum(1 for _ in dataset.transitions(256, epochs=1, **options))

        race = Race(
            cores=len(os.sched_getaffinity(0)),
            stream=lambda: epoch(memory=64 << 20),
            memory=epoch,
        )
    title = "an epoch of Hopper states, streamed through 64 MiB / loaded into memory"
    yield race.speed(title, "stream", "memory", unit="batch")


def commands():
    jobs = {
        "concat": "rlrec.concat([IN + '.0.h5', IN + '.1.h5'], OUT)",
        "select": "rlrec.select(IN, OUT, top=0.5)",
        "transform": "rlrec.transform(IN, OUT, map=lambda e: {'rewards': e.observations[:, 2]})",
        "diff": "assert not rlrec.diff(IN, OUT.replace('diff', 'transform'))['ok']",
        "pad": "rlrec.pad(IN, OUT, length=32, overlong='split')",
    }
    with folder() as path:
        for steps in (10**6, 10**7):
            halves = [path / f"{steps}.h5.{seed}.h5" for seed in (0, 1)]
            for seed, half in enumerate(halves):
                rlrec.collect("CartPole-v1", half, steps=steps // 2, seed=seed, vector=True)
            rlrec.concat(halves, path / f"{steps}.h5")
        for name, job in jobs.items():
            small, large = (
                in_a_process(f"IN, OUT = '{path}/{steps}.h5', '{path}/{name}{steps}.h5'\n{job}")
                for steps in (10**6, 10**7)
            )
            for index, (what, unit, most) in enumerate(
                (("time", "s", 12), ("peak memory", "MB", 1.5))
            ):
                detail = f"{large[index]:.3g} {unit} against {small[index]:.3g}"
                title = f"{what} of {name}, 10 million steps / 1 million"
                yield Figure(title, large[index] / small[index], most, True, detail)
