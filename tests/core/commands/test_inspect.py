import shutil

import h5py
import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import COUNTER, PLANES, arrays, edit_manifest
from tests.support.envs import walk
from tests.support.shell import run


def test_the_summary_needs_no_step_column(motley, copy):
    with h5py.File(copy) as file:
        names = [name for name in arrays(copy) if "episodes/" not in name]
        chunks = [file[name].id.get_chunk_info(0) for name in names]
    with open(copy, "r+b") as file:
        for chunk in chunks:
            file.seek(chunk.byte_offset)
            file.write(bytes(chunk.size))
    summary, columns = rlrec.inspect(copy), arrays(motley)
    assert summary == rlrec.inspect(motley, quality=False) | {"path": copy.as_posix()}
    finished = (~columns["episodes/unfinished"]).sum()
    assert summary["success_rate"] == columns["infos/is_success"].sum() / finished
    with pytest.raises(rlrec.DamagedError):
        rlrec.inspect(copy, stats=True)


def test_stats_equal_numpys(motley, monkeypatch):
    monkeypatch.setattr("rlrec.datasets.view.MAX_BLOCK_ROWS", 7)
    stats, columns = rlrec.inspect(motley, stats=True)["stats"], arrays(motley)
    assert stats.keys() == {"observations/position", "observations/pair/0", "actions", "rewards"}
    for path, found in stats.items():
        for name in ("mean", "std", "min", "max"):
            expected = getattr(columns[path].astype(float), name)(axis=0)
            np.testing.assert_allclose(found[name], expected, rtol=1e-12)


def test_stats_leave_out_nan(tmp_path):
    with pytest.warns(rlrec.RlrecWarning):
        dataset = rlrec.collect(COUNTER, tmp_path / "n.h5", episodes=4, env_args={"trait": "nan"})
    found = rlrec.inspect(dataset, stats=True)["stats"]["observations"]
    assert (found["mean"][1], found["std"][1], found["not_finite"]) == (0, 0, [0, 4])


@pytest.mark.parametrize(("shape", "axes"), [((2, 64, 64), None), ((32, 32, 3), (0, 1, 2))])
def test_stats_of_images(tmp_path, shape, axes):
    dataset = rlrec.collect(PLANES, tmp_path / "p.h5", episodes=1, env_args={"shape": shape})
    found = rlrec.inspect(dataset, stats=True)["stats"]["observations"]
    np.testing.assert_allclose(found["std"], arrays(dataset.path)["observations"].std(axes))


@pytest.mark.parametrize(
    ("recipe", "references"),
    [
        ({"env": "Hopper-v5"}, (-20.272305, 3234.3)),
        ({"env": "halfcheetah-medium-replay-v2", "filters": ["flatten"]}, (-280.178953, 12135)),
        ({"env": "Hopper-v5", "filters": ["clip-rewards"]}, None),
        (
            {"env": "Hopper-v5", "env_args": {"width": 64}, "max_episode_steps": 1000},
            (-20.272305, 3234.3),
        ),
        ({"env": "Hopper-v5", "env_args": {"healthy_reward": 0}}, None),
        ({"env": "Hopper-v5", "max_episode_steps": 100}, None),
        ({"env": "Hopper-v5", "action_repeat": 2}, None),
        ({"env": "Hopper-v5", "wrappers": ["gymnasium.wrappers:ClipReward(max_reward=1)"]}, None),
        ({"env": "AntMaze_UMaze-v5"}, None),
        ({"env": "mo-hopper-v5"}, None),
    ],
)
def test_d4rl_score(motley, tmp_path, recipe, references):
    path = shutil.copy(motley, tmp_path / "renamed.h5")
    edit_manifest(path, lambda found: found["sources"][0].update(recipe=recipe))
    summary = rlrec.inspect(path)
    if references is None:
        assert summary["d4rl"] is None
        return
    low, high = references
    expected = 100 * (summary["returns"]["mean"] - low) / (high - low)
    assert summary["d4rl"]["score"] == pytest.approx(expected)
    assert "older versions" in summary["d4rl"]["note"]


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_returns_that_are_not_finite_are_counted_and_the_others_summarised(tmp_path):
    env = walk(reward=lambda self: np.nan if self.seed % 2 else 0.5)
    returns = rlrec.collect(env, tmp_path / "a.h5", episodes=20).returns
    summary = rlrec.inspect(tmp_path / "a.h5")
    assert summary["returns"]["mean"] == pytest.approx(np.nanmean(returns))
    assert 0 < summary["non_finite_returns"] == np.isnan(returns).sum()
    shown = run("inspect", tmp_path / "a.h5").stdout
    assert f"leave out {np.isnan(returns).sum()} episodes whose return is not finite" in shown


def test_quantiles_are_those_of_numpy_or_close_to_them_from_a_sample(tmp_path, monkeypatch):
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "a.h5", episodes=50)

    def quantiles(path):
        stats = rlrec.inspect(dataset, stats=True)["stats"][path]
        return [stats["q01"], stats["q99"]]

    for path in ("observations", "actions", "rewards"):
        exact = np.quantile(dataset.column(path).astype(float), [0.01, 0.99], axis=0)
        assert quantiles(path) == exact.tolist()
    monkeypatch.setattr("rlrec.datasets.dimensions._MAX_SAMPLED_VALUES", 20_000)
    below = (dataset.column("rewards")[:, None] < quantiles("rewards")).mean(axis=0)
    assert quantiles("rewards") != exact.tolist()
    np.testing.assert_allclose(below, [0.01, 0.99], atol=0.005)
