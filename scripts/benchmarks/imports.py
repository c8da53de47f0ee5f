"""The peak memory of imports, as the number of episodes or the size of a record grows."""

import h5py
import numpy as np

import rlrec
from scripts.benchmarks.measuring import Figure, folder, in_a_process

EPISODES, LENGTH = 3000, 30


def _peak(source, path):
    code = f"rlrec.import_dataset('{source}', '{path}/out.h5', overwrite=True)"
    return in_a_process(code, "import rlrec.commands.import_")[1]


def _episode(rng):
    arrays = {f"obs/joint_{number}": rng.random((LENGTH, 4)) for number in range(7)}
    arrays |= {"actions": rng.random((LENGTH, 7)), "states": rng.random((LENGTH, 32))}
    return arrays | {"rewards": rng.random(LENGTH), "dones": np.arange(LENGTH) == LENGTH - 1}


def _write_robomimic(path, count, rng):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = "{}"
        for number in range(count):
            file.create_group(f"data/demo_{number}").update(_episode(rng))


def _write_files(path, count, rng):
    path.mkdir()
    for number in range(count):
        np.savez(path / f"episode_{number}.npz", **_episode(rng), timeouts=np.zeros(LENGTH))


def _write_rlds(path, steps, rng):
    """Writes an RLDS dataset of one episode with 64 kB a step, and returns its size in MB."""
    arrays = {"observations": rng.random((steps, 16_000), np.float32), "actions": np.ones(steps)}
    np.savez(flat := path.with_suffix(".npz"), **arrays, rewards=np.ones(steps))
    dataset = rlrec.import_dataset(flat, path.with_suffix(".h5"), episode_length=steps)
    rlrec.export(dataset, path, format="rlds", task="hold")
    return next(path.glob("*tfrecord*")).stat().st_size / 1e6


def memory():
    rng = np.random.default_rng(0)
    with folder() as path:
        for title, write in (
            ("robomimic demos", _write_robomimic),
            ("episode files", _write_files),
        ):
            peaks = []
            for count in (EPISODES, 3 * EPISODES):
                write(source := path / f"{write.__name__}{count}", count, rng)
                peaks.append(_peak(source, path))
            name = f"peak memory of importing {3 * EPISODES:,} {title} / {EPISODES:,}"
            detail = f"{peaks[1]:.0f} MB against {peaks[0]:.0f}"
            yield Figure(name, peaks[1] / peaks[0], 1.3, True, detail)
        _write_rlds(path / "small", 2, rng)
        size = _write_rlds(path / "large", 900, rng)
        small, large = (_peak(path / each, path) for each in ("small", "large"))
        name = f"further memory for an RLDS record of {size:.0f} MB / its size"
        yield Figure(name, (large - small) / size, 4, True, f"{large:.0f} MB against {small:.0f}")
