import rlrec
from rlrec.datasets import repeats
from rlrec.datasets.dataset import contents_of


def test_without_seeds_only_the_episodes_that_repeat_are_read(tmp_path, monkeypatch):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=300, vector=True)
    read, hashes = [], repeats.content_hashes
    monkeypatch.setattr(repeats, "content_hashes", lambda v: read.append(len(v)) or hashes(v))
    view = contents_of(dataset[[*range(300), 7]]).view
    assert repeats.repeated_episodes(view) == [(300, 7)]
    assert read == [2]
