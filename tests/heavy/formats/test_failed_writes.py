"""The writers that need other packages. tests/core tries the rest."""

import pytest

import rlrec
from tests.support.failed_writes import assert_fails_cleanly


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["export", "--format", "parquet", "-o"], "x.parquet"),
        (["export", "--format", "torchrl", "-o"], "x"),
        (["export", "--format", "lerobot", "--task", "balance", "-o"], "x"),
        (["export", "--format", "rlds", "--task", "balance", "-o"], "x"),
        (["inspect", "--html"], "x.html"),
        (["inspect", "--video"], "x.mp4"),
        (["inspect", "--video"], "x.gif"),
    ],
)
def test_each_writer_fails_with_one_message(tmp_path, arguments, name):
    import matplotlib.font_manager  # noqa: F401 (its cache is written once, and not under the limit)

    dataset = rlrec.collect(
        "CartPole-v1", tmp_path / "a.h5", episodes=4, policy="heuristic", max_episode_steps=60
    )
    command, *flags = arguments
    assert_fails_cleanly([command, dataset.path, *flags], tmp_path / "out" / name, 2000)
