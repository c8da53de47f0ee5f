"""Isaac Lab cannot run without a GPU, so these tests use a stand-in with the calls of its source.

They show that the adapter handles that contract. They cannot show that Isaac Lab keeps it.
"""

import contextlib
import signal
import sys
import time
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlrec
from rlrec.envs.tensors import libraries
from tests.support.shell import run

pytestmark = pytest.mark.filterwarnings("ignore:This run cannot be repeated")


class ManagerBasedRLEnv(gymnasium.Env):
    """Lane n counts up to n + 2 and ends. It reuses its buffers, and its noise never repeats."""

    __module__ = "isaaclab.envs"
    single_observation_space = spaces.Dict({"policy": spaces.Box(-np.inf, np.inf, (2,))})
    single_action_space = spaces.Box(-np.inf, np.inf, (1,))
    step_dt, max_episode_length = 0.02, 50

    def __init__(self, cfg, **unused):
        self.cfg, self.num_envs, self.device = cfg, cfg.scene.num_envs, cfg.sim.device
        self.seen, self.extras = torch.zeros(self.num_envs, 2), {"log": {"mean": torch.ones(1)}}

    def reset(self, seed=None, env_ids=None, options=None):
        self.episode_length_buf = torch.full((self.num_envs,), 49)  # as if by chance
        return {"policy": self.seen.zero_()}, self.extras

    def step(self, action):
        self.seen[:, 0] += 1
        self.seen[:, 1] = time.perf_counter_ns() % 997
        terminated = self.seen[:, 0] >= torch.arange(self.num_envs) + 2
        if terminated.any() and getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {"policy": self.seen.clone()}  # it stays there, stale
        self.seen[terminated] = 0
        self.episode_length_buf += 1
        truncated = self.episode_length_buf == self.cfg.time_out
        return {"policy": self.seen}, action[:, 0], terminated, truncated, self.extras


@pytest.fixture(params=[2, 3])
def major(request, monkeypatch):
    """Puts stand-ins for a major version of Isaac Lab in place, and gives its number."""
    launches = []

    def parse_env_cfg(task_name, device="cuda:0", num_envs=None):
        assert launches or request.param == 3
        own = {"compute_final_obs": False} if request.param == 3 else {}
        scene, sim = SimpleNamespace(num_envs=num_envs), SimpleNamespace(device=device, dt=0.01)
        return SimpleNamespace(scene=scene, sim=sim, decimation=2, time_out=50, **own)

    def launch(**options):
        launches.append(signal.signal(signal.SIGTERM, signal.SIG_IGN))

    @contextlib.contextmanager
    def launch_simulation(cfg, launcher_args=None):
        yield launch()

    app = {"AppLauncher": launch}
    if request.param == 3:
        app["launch_simulation"] = launch_simulation
    utils = {"parse_env_cfg": parse_env_cfg}
    modules = {
        "isaaclab": {},
        "isaaclab.app": app,
        "isaaclab_tasks": {},
        "isaaclab_tasks.utils": utils,
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(members, __spec__=SimpleNamespace(name=name))
    spec = gymnasium.envs.registration.EnvSpec(
        "Isaac-Count-v0",
        ManagerBasedRLEnv,
        disable_env_checker=True,
        kwargs={"env_cfg_entry_point": ""},
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setattr(libraries, "_ISAAC_RUNTIMES", [])
    monkeypatch.setattr(libraries.IsaacLab, "packages", ("torch",))
    yield request.param
    assert launches == [signal.getsignal(signal.SIGTERM)]


def test_it_records_and_resumes_without_repeating_and_the_dataset_says_so(tmp_path, major):
    job = {"env": "isaaclab/Isaac-Count-v0", "output": tmp_path / "a.h5", "num_envs": 3}
    with pytest.warns(rlrec.RlrecWarning, match="cannot be repeated"):
        rlrec.collect(episodes=4, **job)
    dataset = rlrec.collect(episodes=9, resume=True, **job)
    assert dataset.lengths.tolist() == [2, 3, 4] * 3 and not dataset[0].infos
    assert dataset[5].observations["policy"][:, 0].tolist() == [0, 1, 2, 3]
    finals = dataset.column("episodes/final_observations/policy")[:, 0]
    assert finals.tolist() == ([2, 3, 4] * 3 if major == 3 else [None] * 9)
    (source,) = dataset.manifest["sources"]
    assert (
        source["repeatable"] is False and "repeatable   no" in run("inspect", dataset.path).stdout
    )
    assert "does not repeat" in str(rlrec.verify(dataset, replay=True))


@pytest.mark.parametrize("computes_finals", [False, True])
def test_recorder_takes_final_observations_only_of_the_step_that_they_belong_to(
    out, computes_finals
):
    scene, sim = SimpleNamespace(num_envs=2), SimpleNamespace(device="cpu")
    config = SimpleNamespace(scene=scene, sim=sim, time_out=99, compute_final_obs=computes_finals)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries.IsaacLab, "packages", ("torch",))
        with rlrec.Recorder(ManagerBasedRLEnv(config), out) as env:
            env.reset()
            for _ in range(6):
                env.step(torch.ones(2, 1))
    dataset = rlrec.open(out)
    assert [each.observations["policy"][:, 0].tolist() for each in dataset] == [
        list(range(length)) for length in (2, 3, 2, 3, 2)
    ]
    finals = dataset.column("episodes/final_observations/policy")[:, 0].tolist()
    assert finals == ([2, 3, 2, 3, 2] if computes_finals else [None] * 5)
