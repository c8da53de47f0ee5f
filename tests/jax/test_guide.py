import re

from tests.support.pages import run_page


def test_from_training_to_a_verified_dataset_of_mixed_skill(tmp_path):
    printed = run_page("guides/playground", tmp_path)
    returns = list(map(int, re.search(r"mean returns: (.*)", printed)[1].split()))
    assert len(returns) == 6 and min(returns) < 800 and max(returns) > 900
    assert "expert.zarr: 100 episodes" in printed and "replayed  20 of 768 episodes" in printed
