import random
import time
import warnings

import gymnasium
import numpy as np
import pytest

import rlrec
from rlrec.recording.seeds import Seeds
from tests.support import plain
from tests.support.envs import Chatty, GlobalDraws, Walk, noisy_script


@pytest.mark.parametrize("extent", [{"episodes": 40}, {"steps": 200}])
def test_one_result_whatever_the_batch_store_and_compression(extent, tmp_path):
    first = rlrec.collect(Chatty, tmp_path / "first.h5", **extent)
    for name, options in {
        "a.zarr": {},
        "b.h5": {"num_envs": 7, "compression": "none"},
        "c.zarr": {"num_envs": 64, "compression": "gzip"},
    }.items():
        assert rlrec.collect(Chatty, tmp_path / name, **extent, **options).digest == first.digest
        plain.assert_same_arrays(tmp_path / name, first.path)
    assert rlrec.collect(Chatty, tmp_path / "d.h5", **extent, infos=False).digest == first.digest
    assert rlrec.collect(Chatty, tmp_path / "e.h5", **extent, seed=1).digest != first.digest


def test_the_same_command_gives_the_same_bytes(tmp_path):
    for name in ("a.h5", "b.h5"):
        time.sleep(name == "b.h5")  # so that a time stamp would show
        rlrec.collect("CartPole-v1", tmp_path / name, episodes=20)
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()


def test_the_digest_of_a_known_run_never_changes(tmp_path):
    digest = rlrec.collect("FrozenLake-v1", tmp_path / "a.h5", episodes=20).digest
    assert digest == "0dae5bdbc281dbee0854969c96669e97aec96e907280ce31760becd051940084"


def test_seeds_are_distinct_and_unrelated_between_runs():
    runs = [
        [Seeds(seed).for_reset(0), *map(Seeds(seed).for_reset, range(1, 50_000))] for seed in (0, 1)
    ]
    assert all(len(set(run)) == 50_000 and min(run) >= 0 and max(run) < 2**31 for run in runs)
    assert len(set(runs[0]) & set(runs[1])) < 10  # chance gives about one


def test_global_generators_are_seeded_for_each_episode_and_then_restored(tmp_path):
    random.seed(5), np.random.seed(5)
    expected = random.Random(5).random(), np.random.RandomState(5).random()
    options = {"policy": noisy_script, "resume": True}
    with warnings.catch_warnings(action="error", category=rlrec.RlrecWarning):
        whole = rlrec.collect(GlobalDraws, tmp_path / "a.h5", episodes=9, **options)
        assert (random.random(), np.random.random()) == expected
        for count in (4, 9):
            pieces = rlrec.collect(GlobalDraws, tmp_path / "b.h5", episodes=count, **options)
    assert pieces.digest == whole.digest
    with pytest.warns(rlrec.RlrecWarning) as caught:
        rlrec.collect(GlobalDraws, tmp_path / "c.h5", episodes=9, num_envs=3)
    assert "--num-envs 1" in str(caught[0].message)


class SeedsItselfOnce(Walk):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng(0)

    def observe(self):
        return self.own.random(2) * self.t  # the first observation gives nothing away


def test_an_environment_that_seeds_itself_once(tmp_path):
    with pytest.warns(rlrec.RlrecWarning, match="cannot be repeated"):
        rlrec.collect(SeedsItselfOnce, tmp_path / "a.h5", episodes=3)


def test_a_wrapper_that_carries_statistics(tmp_path):
    with pytest.warns(rlrec.RlrecWarning) as caught:
        rlrec.collect(
            Walk, tmp_path / "a.h5", episodes=3, wrappers=[gymnasium.wrappers.NormalizeReward]
        )
    assert "NormalizeReward carries statistics" in str(caught[0].message)


def test_episodes_that_are_all_the_same(tmp_path):
    options = {"episodes": 3, "max_episode_steps": 10}
    with pytest.warns(rlrec.RlrecWarning, match="All 3 episodes are the same"):
        rlrec.collect("CliffWalking", tmp_path / "a.h5", policy=lambda observation: 0, **options)
    with warnings.catch_warnings(action="error", category=rlrec.RlrecWarning):
        rlrec.collect("CliffWalking", tmp_path / "b.h5", **options)


@pytest.mark.parametrize("source", ["np.random", "np.random.default_rng()"])
def test_a_filter_that_draws_random_numbers(source, tmp_path):
    (tmp_path / "noise.py").write_text(
        f"import numpy as np\ndef add(o): return o + {source}.random(2)\n"
    )
    with pytest.warns(rlrec.RlrecWarning, match="filter draws random numbers"):
        rlrec.collect(Walk, tmp_path / "a.h5", episodes=2, filters=[f"{tmp_path}/noise.py:add"])
