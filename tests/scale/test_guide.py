import rlrec
from tests.support.pages import run_page


def test_the_guide_to_clusters(tmp_path):
    run_page("guides/cluster", tmp_path)
    assert len(list(tmp_path.glob("parts/*.h5"))) == len(list(tmp_path.glob("shards/*.h5"))) == 4
    assert rlrec.open(tmp_path / "whole.h5").digest == rlrec.open(tmp_path / "laptop.h5").digest
