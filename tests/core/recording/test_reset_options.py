"""Reset options that no recipe holds are stored with their episodes, and replayed."""

import gymnasium
import numpy as np
import pytest

import rlrec
from rlrec.formats.table import FORMATS
from tests.support.failed_writes import NEED_PACKAGES

NARROW = {"low": 0.1, "high": 0.15}


def record(path, all_options):
    with rlrec.Recorder(gymnasium.make("CartPole-v1"), path) as env:
        for seed, options in enumerate(all_options):
            env.reset(seed=seed, options=options)
            while not any(env.step(0)[2:4]):
                pass
    return rlrec.open(path)


def test_a_recorders_options_are_stored_and_replayed(out):
    given = [NARROW, None, {"low": -0.1, "high": np.float32(0), "unused": (1, 2)}]
    dataset = record(out, given)
    report = rlrec.verify(out, replay=True)
    assert (report["problems"], report["warnings"], report["replay"]["episodes"]) == ([], [], 3)
    assert [episode.reset_options for episode in dataset] == given


def test_without_options_there_is_no_column(out):
    assert "episodes/reset_options" not in record(out, [None, {}]).columns


def test_options_go_through_the_other_commands(tmp_path):
    dataset = record(tmp_path / "a.h5", [None, NARROW])
    joined = rlrec.concat([record(tmp_path / "b.h5", [{"low": 0.0}]), dataset], tmp_path / "c.zarr")
    chosen = rlrec.select(joined, tmp_path / "d.h5", episodes="1:", filters=["cast:float16"])
    assert [episode.reset_options for episode in chosen] == [None, NARROW]
    assert "reset_options" in rlrec.pad(dataset, tmp_path / "e.npz")["columns"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", sorted(FORMATS.keys() - NEED_PACKAGES))
def test_an_export_keeps_them_or_says_that_it_does_not(tmp_path, format):
    dataset = record(tmp_path / "a.h5", [None, NARROW])
    path = tmp_path / ("x-v0" + "".join(FORMATS[format].suffixes[:1]))
    if "episodes/reset_options" not in rlrec.export(dataset, path, format=format)["left_out"]:
        back = rlrec.import_dataset(path, tmp_path / "back.h5")
        assert [episode.reset_options for episode in back] == [None, NARROW]
        assert rlrec.verify(back.path, replay=True)["problems"] == []


def test_options_that_could_name_code_need_trust_and_objects_are_skipped(out):
    record(out, [{"file": "../a.py"}, {"thing": object()}])
    assert "--trust-code" in rlrec.verify(out, replay=True)["problems"][0]
    report = rlrec.verify(out, replay=True, trust_code=True, sample=1.0)
    assert report["ok"]
    assert report["warnings"] == [
        "1 episode cannot be replayed: the reset options could not be stored."
    ]


def test_a_vector_recorder_keeps_the_options_of_a_reset_by_call(out):
    with rlrec.Recorder(gymnasium.make_vec("CartPole-v1", 2, "sync"), out) as env:
        env.reset(seed=0, options=NARROW)
        for _ in range(15):
            env.step(np.zeros(2, int))
    assert [episode.reset_options for episode in rlrec.open(out)][:3] == [NARROW, NARROW, None]


def test_a_flag_given_as_text_is_refused(out):
    dataset = rlrec.collect("CartPole-v1", out, episodes=1)
    with pytest.raises(rlrec.UsageError, match="infos takes true or false, not 'false'"):
        rlrec.Recorder(gymnasium.make("CartPole-v1"), out, infos="false", overwrite=True)
    with pytest.raises(rlrec.UsageError, match="pad takes true or false"):
        dataset.windows(1, 1, pad="no")
    assert len(rlrec.collect("CartPole-v1", out, episodes=2, resume=True)) == 2  # it is not held


def test_options_past_the_limits_are_not_stored_and_say_so(out):
    endless = {}
    endless["self"] = endless["again"] = endless
    with pytest.warns(rlrec.RlrecWarning, match="more than 10,000 values"):
        dataset = record(out, [{"goal": np.zeros((256, 256, 3))}, endless, NARROW])
    assert "too large" in dataset[0].reset_options["%object"]
    report = rlrec.verify(out, replay=True)
    assert (report["ok"], report["replay"]["skipped"]) == (False, 2)
