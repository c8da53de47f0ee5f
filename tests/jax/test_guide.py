import re

from tests.support.pages import run_page


def test_from_training_to_a_verified_dataset_of_mixed_skill(tmp_path):
    printed = run_page("guides/playground", tmp_path)
    returns = list(map(int, re.search(r"mean returns: (.*)", printed)[1].split()))
    assert len(returns) == 4 and max(returns) > min(returns) + 50
    assert "replayed  20 of 512 episodes" in printed
