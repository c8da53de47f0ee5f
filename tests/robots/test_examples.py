"""The examples that need LeRobot."""

import runpy

import rlrec
from tests.support.shell import ROOT


def test_act_trains_from_chunks_and_then_acts(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/train_act.py"))
    assert example["main"](tmp_path, 40)
    assert rlrec.open(tmp_path / "tried.h5").manifest["sources"][0]["policy"]["kind"] == "lerobot"
