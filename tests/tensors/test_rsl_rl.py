"""Checkpoints that several releases of rsl_rl trained, against those releases' own inference."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from rsl_rl.utils import resolve_nn_activation
from scipy import stats

import rlrec
from rlrec.policies.checkpoints.layers import ACTIVATIONS
from rlrec.policies.checkpoints.rsl_rl import _ACTIVATIONS


def trained(folder, release, variant):
    variables = os.environ | {"PYTHONPATH": str(Path(sys.prefix, f"rsl_rl-{release}"))}
    assert Path(variables["PYTHONPATH"]).is_dir(), "`.ci/run tensors` installs it"
    script = Path(__file__).with_name("training.py")
    subprocess.run([sys.executable, script, folder, variant], env=variables, check=True)
    return folder / "model_2.pt", np.load(folder / "answers.npz")


class Shown(gymnasium.Env):
    """Shows the given observations in turn, in two groups or else as one array."""

    action_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, seen, has_groups=True):
        self.rows = [{"policy": row[:3], "extra": row[3:]} if has_groups else row for row in seen]
        sizes = {"extra": 2, "policy": 3}
        parts = {key: spaces.Box(-99, 99, (size,), np.float32) for key, size in sizes.items()}
        self.observation_space = spaces.Dict(parts) if has_groups else spaces.Box(-99, 99, (5,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.rows[0], {}

    def step(self, action):
        self.time += 1
        return self.rows[self.time % len(self.rows)], 0.0, self.time == len(self.rows), False, {}


@pytest.mark.parametrize(
    ("release", "variant"),
    [("2.3.3", "plain"), ("3.1.3", "plain"), ("6.1.0", "plain"), ("6.1.0", "by state")],
)
def test_actions_and_log_probabilities_are_the_trainers(tmp_path, release, variant):
    file, answers = trained(tmp_path / "run", release, variant)

    def collect(name, **options):
        env = lambda: Shown(answers["seen"], has_groups=release != "2.3.3")  # noqa: E731
        return rlrec.collect(env, tmp_path / name, policy=file, episodes=1, **options)[0]

    np.testing.assert_allclose(collect("a.h5").actions, answers["actions"], 0, 1e-5)
    sampled = collect("b.h5", stochastic=True)
    wanted = stats.norm(answers["actions"], answers["std"]).logpdf(sampled.actions).sum(axis=1)
    np.testing.assert_allclose(sampled.log_probs, wanted, 0, 1e-5)


@pytest.mark.parametrize(("release", "variant"), [("3.1.3", "recurrent"), ("6.1.0", "beta")])
def test_another_kind_of_actor_is_refused_and_so_is_one_without_its_settings(
    tmp_path, release, variant
):
    file, answers = trained(tmp_path / "run", release, variant)
    with pytest.raises(rlrec.RlrecError, match="not a plain MLP .* play script exports"):
        rlrec.load_policy(file, Shown(answers["seen"]))
    (settings := tmp_path / "run/params/agent.yaml").write_text("seed: 1")
    with pytest.raises(rlrec.RlrecError, match="does not give the actor's activation"):
        rlrec.load_policy(file, Shown(answers["seen"]))
    settings.unlink()
    with pytest.raises(rlrec.RlrecError, match="Copy the run's params/agent.yaml"):
        rlrec.load_policy(file, Shown(answers["seen"]))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_no_code_of_a_checkpoint_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("params").mkdir()
    Path("params/agent.yaml").write_text(
        "actor: {activation: elu}\nother: !!python/object/apply:os.mkdir [sprung]"
    )
    state = {"mlp.0.weight": torch.eye(2, 5), "mlp.0.bias": torch.zeros(2), "std": torch.ones(2)}
    torch.save({"actor_state_dict": state, "iter": 0, "infos": Trap()}, "model_0.pt")
    seen = np.arange(5, dtype=np.float32)
    assert rlrec.load_policy("model_0.pt", Shown([seen], has_groups=False))(seen).tolist() == [0, 1]
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_each_activation_is_rsl_rls(name):
    inputs = torch.linspace(-8, 8, 101)
    wanted = resolve_nn_activation(name)(inputs)
    np.testing.assert_allclose(ACTIVATIONS[_ACTIVATIONS[name]](inputs.numpy()), wanted, 0, 1e-5)
    assert type(resolve_nn_activation(name)).__name__ == _ACTIVATIONS[name]
