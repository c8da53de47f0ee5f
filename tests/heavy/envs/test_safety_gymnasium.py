"""Safety-Gymnasium's own Hopper, whose step has six values."""

import importlib
import importlib.util
import sys
import types

import pytest

import rlrec


@pytest.fixture
def hopper(monkeypatch):
    """Skips the package's `__init__`, which needs Gymnasium 0.28. The task itself does not."""
    package = types.ModuleType("safety_gymnasium")
    package.__path__ = importlib.util.find_spec("safety_gymnasium").submodule_search_locations
    tasks = types.ModuleType("safety_gymnasium.tasks")
    tasks.__path__ = [f"{package.__path__[0]}/tasks"]
    for each in (package, tasks):
        monkeypatch.setitem(sys.modules, each.__name__, each)
    name = "safety_gymnasium.tasks.safe_velocity.safety_hopper_velocity_v1"
    return importlib.import_module(name).SafetyHopperVelocityEnv


def test_its_costs_are_those_of_a_plain_loop(hopper, tmp_path):
    dataset = rlrec.collect(hopper, tmp_path / "a.h5", episodes=30, action_repeat=2)
    env, total = hopper(), 0
    for episode in dataset:
        env.reset(seed=episode.seed)
        for action, stored in zip(episode.actions, episode.infos["cost"]):
            _, _, cost, has_ended, *_ = env.step(action)
            cost += 0 if has_ended else env.step(action)[2]
            assert stored == cost
            total += cost
    assert rlrec.inspect(dataset)["costs"]["mean"] == pytest.approx(total / 30) and total > 0
