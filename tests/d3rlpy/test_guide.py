import rlrec
from tests.support.pages import run_page


def test_the_guide_to_offline_rl(tmp_path):
    run_page("guides/offline-rl", tmp_path)
    random, medium, expert, mixed = (
        rlrec.open(tmp_path / f"{name}.h5") for name in ("random", "medium", "expert", "mixed")
    )
    assert random.returns.mean() < medium.returns.mean() < expert.returns.mean()
    assert len(mixed.manifest["sources"]) == len(list(tmp_path.glob("logs/*.zip"))) > 10
