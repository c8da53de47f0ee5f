import numpy as np
import pytest

import rlrec
from tests.core.commands.helpers import COUNTER, arrays, assert_same, by_episode


@pytest.fixture(scope="module")
def facts(motley):
    columns = arrays(motley)
    lasts = np.cumsum(columns["episodes/lengths"]) - 1
    return {
        "index": np.arange(len(lasts)),
        **{
            name: columns[f"episodes/{name}"]
            for name in ("returns", "lengths", "unfinished", "seeds")
        },
        "terminated": columns["terminateds"][lasts],
        "success": columns["infos/is_success"][lasts],
    }


def best_quarter(facts):
    finished = sorted(facts["returns"][~facts["unfinished"]], reverse=True)
    return (facts["returns"] >= finished[-(-len(finished) // 4) - 1]) & ~facts["unfinished"]


CASES = [
    ({"episodes": "3:7"}, lambda f: (f["index"] >= 3) & (f["index"] < 7)),
    ({"episodes": "-1"}, lambda f: f["index"] == f["index"].max()),
    ({"episodes": slice(None, None, 2)}, lambda f: f["index"] % 2 == 0),
    ({"min_return": -1, "max_return": 2}, lambda f: (f["returns"] >= -1) & (f["returns"] <= 2)),
    ({"min_length": 3, "max_length": 6}, lambda f: (f["lengths"] >= 3) & (f["lengths"] <= 6)),
    ({"ended": "terminated"}, lambda f: f["terminated"]),
    ({"ended": ["truncated"]}, lambda f: ~f["terminated"] & ~f["unfinished"]),
    ({"ended": "unfinished", "invert": True}, lambda f: ~f["unfinished"]),
    ({"success": True}, lambda f: f["success"]),
    ({"success": False, "min_length": 4}, lambda f: ~f["success"] & (f["lengths"] >= 4)),
    ({"top": 0.25}, best_quarter),
    ({"steps": 40}, lambda f: np.cumsum(f["lengths"]) <= 40),
]


@pytest.mark.parametrize(("options", "expected"), CASES, ids=[str(case[0]) for case in CASES])
def test_conditions(motley, facts, tmp_path, options, expected):
    kept = expected(facts)
    assert 0 < kept.sum() < len(kept)
    chosen = arrays(rlrec.select(motley, tmp_path / "out.h5", **options).path)
    assert chosen["episodes/seeds"].tolist() == facts["seeds"][kept].tolist()
    rewards = by_episode(arrays(motley), "rewards")
    assert chosen["rewards"].tolist() == [r for i in np.flatnonzero(kept) for r in rewards[i]]


def test_a_sample_and_its_inverse_split_the_dataset(motley, facts, tmp_path):
    def seeds(**options):
        out = tmp_path / "out.h5"
        return rlrec.select(motley, out, sample=5, overwrite=True, **options).seeds.tolist()

    test, train = seeds(seed=3), seeds(seed=3, invert=True)
    assert len(test) == 5
    assert sorted(test + train) == sorted(facts["seeds"])
    assert test == seeds(seed=3) != seeds(seed=4)


def test_only_the_sources_of_the_episodes_remain(tmp_path):
    both = rlrec.collect(
        "CartPole-v1",
        tmp_path / "in.h5",
        episodes=6,
        max_episode_steps=40,
        policy=["random", "heuristic"],
    )
    chosen = rlrec.select(both, tmp_path / "out.h5", source=1)
    assert chosen.seeds.tolist() == [episode.seed for episode in both if episode.source == 1]
    assert [source["policy"]["name"] for source in chosen.manifest["sources"]] == ["heuristic"]
    assert not arrays(chosen.path)["episodes/sources"].any()


def test_filters_give_what_recording_with_them_gives(tmp_path):
    filters = ["stack:2", "scale-rewards:0.5"]
    raw = rlrec.collect(COUNTER, tmp_path / "raw.h5", episodes=6)
    direct = rlrec.collect(COUNTER, tmp_path / "direct.h5", episodes=4, filters=filters)
    later = rlrec.select(raw, tmp_path / "later.h5", episodes=":4", filters=filters)
    assert_same(arrays(later.path), arrays(direct.path))
    assert rlrec.verify(later, replay=True, trust_code=True)["ok"]


def test_an_empty_selection_shows_the_range(motley, facts, tmp_path):
    span = f"returns from {facts['returns'].min():g} to {facts['returns'].max():g}"
    with pytest.raises(rlrec.RlrecError, match=f"No episode is selected.*{span}"):
        rlrec.select(motley, tmp_path / "out.h5", min_return=1000)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": "a:b"}, "range as in Python"),
        ({"top": 10}, "from 0 to 1"),
        ({"top": 0}, "keeps nothing"),
        ({"min_return": float("nan")}, "takes a number"),
        ({"sample": 1000}, "more than the"),
        ({"seed": 1}, "Add --sample"),
        ({"source": 4}, "no source 4"),
        ({"ended": "won"}, "one of terminated"),
        ({"invert": True}, "--invert leaves out"),
    ],
)
def test_bad_options(motley, tmp_path, options, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.select(motley, tmp_path / "out.h5", **options)


def test_what_a_dataset_cannot_tell(tmp_path):
    vector = rlrec.collect(COUNTER, tmp_path / "v.h5", episodes=2, env_args={"trait": "vector"})
    with pytest.raises(rlrec.RlrecError, match="vectors of 2"):
        rlrec.select(vector, tmp_path / "out.h5", top=0.5)
    with pytest.raises(rlrec.RlrecError, match="does not tell success"):
        rlrec.select(vector, tmp_path / "out.h5", success=True)


def test_a_list_of_episodes(tmp_path):
    dataset = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=10)
    for given in ("7,1, 4,1", [1, 4, -3], np.array([1, 4, 7]), "1:5:3,7"):
        chosen = rlrec.select(dataset, tmp_path / "b.h5", episodes=given, overwrite=True)
        assert chosen.seeds.tolist() == dataset.seeds[[1, 4, 7]].tolist()
    for given, message in (("1,10", "no episode 10"), ("1,,2", "a list such as"), ([], "a list")):
        with pytest.raises(rlrec.UsageError, match=message):
            rlrec.select(dataset, tmp_path / "c.h5", episodes=given)
