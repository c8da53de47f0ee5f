"""What a dataset says of its environment: its rate, and how to start an episode again."""

import json
import random

import gymnasium
import h5py
import numpy as np
import pytest

import rlrec
from rlrec.datasets.provenance import stored_frame_rate
from rlrec.envs.rebuild import Trust
from tests.core.commands.helpers import edit_manifest
from tests.support import plain
from tests.support.envs import Walk

pytestmark = pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")
SKIPPING = "gymnasium.wrappers:MaxAndSkipObservation(skip=4)"


def rate_of(path):
    return plain.manifest(path)["sources"][0].get("fps")


def test_the_rate_of_pendulum_is_that_of_its_motion(tmp_path):
    (episode,) = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", steps=1)
    before, after = episode.observations[0], episode.next_observations[0]
    turned = np.angle(complex(*after[:2]) / complex(*before[:2]))
    assert rate_of(tmp_path / "a.h5") == pytest.approx(after[2] / turned, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "rate"),
    [
        ("Acrobot-v1", {}, 5),
        ("CartPole-v1", {"vector": True, "num_envs": 2}, 50),
        ("Pendulum-v1", {"action_repeat": 2, "wrappers": [SKIPPING]}, 2.5),
        ("FrozenLake-v1", {}, 4),
    ],
)
def test_rates(name, options, rate, tmp_path):
    rlrec.collect(name, tmp_path / "a.h5", steps=2, **options)
    assert rate_of(tmp_path / "a.h5") == rate


def test_the_rate_of_environments_side_by_side(tmp_path):
    env = rlrec.Recorder(gymnasium.make_vec("Pendulum-v1", 2, "sync"), tmp_path / "a.h5")
    env.reset(seed=0)
    env.step(env.action_space.sample())
    env.close()
    assert rate_of(tmp_path / "a.h5") == 20


class Timed(Walk):
    metadata = {"render_fps": 30}  # noqa: RUF012

    def __init__(self, dt=None):
        super().__init__()
        self.dt = dt


@pytest.mark.parametrize(("dt", "rate"), [(None, 30), (0.033, 1 / 0.033), (0.05, None)])
def test_a_rate_that_the_environment_contradicts_is_not_stored(dt, rate, tmp_path):
    rlrec.collect(Timed, tmp_path / "a.h5", steps=2, env_args={"dt": dt})
    assert rate_of(tmp_path / "a.h5") == pytest.approx(rate)


def as_of_release_2(name, path, **recipe):
    def change(manifest):
        (source,) = manifest["sources"]
        source["versions"]["rlrec"], source["fps"] = "0.2.0", 30.0
        source["recipe"] |= recipe

    rlrec.collect(name, path, steps=3, task="go").close()
    edit_manifest(path, change)
    return path


def exported_rate(path, **options):
    rlrec.export(
        path, out := path.with_suffix(".hdf5"), format="robomimic", raw_actions=True, **options
    )
    return rlrec.import_dataset(out, path.with_suffix(".zarr")).meta.get("fps")


def test_an_older_dataset_is_exported_with_the_right_rate(tmp_path):
    assert exported_rate(as_of_release_2("Pendulum-v1", tmp_path / "a.h5")) == 20


def test_an_older_rate_is_kept_where_it_was_right_and_else_never_guessed(tmp_path):
    absent = as_of_release_2("Pendulum-v1", tmp_path / "a.h5", env="ALE/NotInstalled-v5")
    assert exported_rate(absent) == 30
    own = as_of_release_2(f"{__file__}:Timed", tmp_path / "b.h5")
    assert exported_rate(own) is None
    assert stored_frame_rate(plain.manifest(own)["sources"][0], Trust(code=True)) == 30
    with pytest.raises(rlrec.RlrecError, match="older rlrec.*--trust-code.*--fps N"):
        rlrec.export(own, tmp_path / "out", format="lerobot")


class SeededWhenBuilt(Walk):
    def __init__(self, seed=0):
        super().__init__(length=4)
        self.rng = np.random.default_rng(seed)

    def observe(self):
        return self.rng.random(2)


class SeededGlobally(Walk):
    def __init__(self, seed=None):
        super().__init__(length=4)
        self.layout = random.random()

    def observe(self):
        return np.array([self.layout, np.random.random()])


@pytest.mark.parametrize("name", ["SeededWhenBuilt", "SeededGlobally"])
@pytest.mark.parametrize("arguments", [{}, {"seed": 5}])
def test_an_episodes_seed_gives_its_start(name, arguments, tmp_path):
    options = {"episodes": 3, "seed": 9, "env_args": arguments, "filters": ["cast:float32"]}
    dataset = rlrec.collect(f"{__file__}:{name}", tmp_path / "a.h5", **options)
    callers = random.getstate(), np.random.get_state()
    env = dataset.make_env(trust_code=True)
    for episode in reversed(dataset):
        np.testing.assert_array_equal(env.reset(seed=episode.seed)[0], episode.observations[0])
    np.testing.assert_equal((random.getstate(), np.random.get_state()), callers)
    assert len({env.reset()[0].tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize(
    ("options", "name", "cause"),
    [
        ({"env_args": {"g": 5}, "filters": ["drop-infos:x"]}, "Pendulum-v1", None),
        ({"sweep": {"g": [5, 10]}}, "", "has 2"),
        ({"filters": ["scale-actions"], "action_repeat": 2}, "", "scale-actions"),
    ],
)
def test_robomimic_is_not_sent_to_another_environment(options, name, cause, tmp_path):
    options = {"episodes": 2, "max_episode_steps": 3} | options
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", **options)
    notes = rlrec.export(dataset, tmp_path / "b.hdf5", format="robomimic", raw_actions=True)[
        "notes"
    ]
    with h5py.File(tmp_path / "b.hdf5") as file:
        described = json.loads(file["data"].attrs["env_args"])
    assert (described["env_name"], described["env_kwargs"]) == (name, {"g": 5} if name else {})
    assert not cause or cause in " ".join(notes)
