import d3rlpy
import numpy as np

import rlrec
from tests.support.pages import run_page


def test_the_guide_to_offline_rl(tmp_path):
    run_page("guides/offline-rl", tmp_path)
    random, medium, expert, mixed = (
        rlrec.open(tmp_path / f"{name}.h5") for name in ("random", "medium", "expert", "mixed")
    )
    assert random.returns.mean() < medium.returns.mean() < expert.returns.mean()
    assert len(mixed.manifest["sources"]) == len(list(tmp_path.glob("logs/*.zip"))) > 10

    clone = d3rlpy.load_learnable(str(tmp_path / "clone.d3"))
    for episode in rlrec.open(tmp_path / "cloned.h5"):
        expected = 2 * clone.predict(episode.observations)
        np.testing.assert_allclose(episode.actions, expected, atol=1e-4)
