"""DreamerV2's published loader, whose layout dreamerv3-torch took over."""

import ast
from importlib.metadata import distribution

import numpy as np

import rlrec
from tests.core.formats.support import IMAGE, all_observations, assert_same, record


def published_loader():
    """Its module imports TensorFlow, which this one function does not use."""
    source = distribution("dreamerv2").locate_file("dreamerv2/common/replay.py").read_text()
    body = [node for node in ast.parse(source).body if getattr(node, "name", "") == "load_episodes"]
    names = {"np": np}
    exec(compile(ast.Module(body, []), "replay.py", "exec"), names)
    return names["load_episodes"]


def test_it_loads_the_episodes_in_order_and_counts_their_rows(tmp_path):
    dataset = record(tmp_path / "in.h5", IMAGE)
    rlrec.export(dataset, tmp_path / "out", format="dreamer")
    load = published_loader()
    for loaded, episode in zip(load(tmp_path / "out").values(), dataset, strict=True):
        assert_same(loaded["image"], all_observations(episode))
        assert_same(loaded["is_terminal"][1:], episode.terminateds)
    assert len(load(tmp_path / "out", capacity=(dataset.lengths[-3:] + 1).sum())) == 3
