"""Which samples are drawn, how often, with which goals, and from where a job goes on."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest

import rlrec
from tests.support.envs import Walk, walk
from tests.support.samples import first, place_of, samples_in


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Twelve episodes of one source and two of another. Three tasks."""
    folder = tmp_path_factory.mktemp("draws")
    large = rlrec.collect(Walk, folder / "large.h5", episodes=12, task="far")
    small = rlrec.collect(Walk, folder / "small.h5", episodes=2, seed=1, task="near")
    return rlrec.transform([large, small], folder / "mixed.h5", map=with_a_warm_up)


def with_a_warm_up(episode):
    return {"tasks": ["warm up"] + [episode.task] * (len(episode) - 1)}


def places(batches):
    return [
        place
        for batch in batches
        for place in zip(batch["episode_indices"].tolist(), batch["timesteps"].tolist())
    ]


def all_places(dataset):
    return [(index, t) for index, length in enumerate(dataset.lengths) for t in range(length)]


def assert_distributed(found, expected):
    """Compares counts with probabilities. Chi-squared may exceed its mean by five deviations."""
    counts, total = Counter(found), len(found)
    assert counts.keys() <= {key for key, share in expected.items() if share}
    chi = sum((counts[k] - total * p) ** 2 / (total * p) for k, p in expected.items() if p)
    assert chi < len(expected) + 5 * (2 * len(expected)) ** 0.5


def test_every_sample_is_equally_likely_and_the_releases_seed_gives_the_same(mixed):
    found, steps = places(first(mixed.transitions(64, seed=5), 300)), all_places(mixed)
    assert_distributed(found, dict.fromkeys(steps, 1 / len(steps)))
    rows = np.random.default_rng([5]).integers(len(steps), size=16384)
    assert found[:16384] == [steps[row] for row in rows]


def test_samples_are_found_in_a_dataset_larger_than_the_table_of_episodes(mixed, monkeypatch):
    expected = places(first(mixed.transitions(64), 9))
    monkeypatch.setattr("rlrec.datasets.sampling.draws._GUIDE_SIZE", 1)
    assert places(first(mixed.transitions(64), 9)) == expected


@pytest.mark.parametrize(
    ("weights", "group_of", "shares"),
    [
        ([1, 1], lambda episode, t: episode.source, {0: 0.5, 1: 0.5}),
        ("source", lambda episode, t: episode.source, {0: 0.5, 1: 0.5}),
        ({"source": (0, 7)}, lambda episode, t: episode.source, {0: 0, 1: 1}),
        (
            {"task": {"near": 2, "warm up": 1, "far": 1}},
            lambda episode, t: episode.tasks[t],
            {"near": 0.5, "warm up": 0.25, "far": 0.25},
        ),
        (
            {"episode": np.array([3, 0, 1] + [0] * 10 + [4])},
            lambda episode, t: episode.index,
            {0: 0.375, 2: 0.125, 13: 0.5},
        ),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_weights_give_a_group_its_share_of_every_batch(weights, group_of, shares, rank, mixed):
    groups = {(e.index, t): group_of(e, t) for e in mixed for t in range(len(e))}
    sampler = mixed.transitions(32, weights=weights, rank=rank, world_size=rank + 1)
    batches, sizes = first(sampler, 600), Counter(groups.values())
    for batch in batches:
        assert Counter(map(groups.get, places([batch]))) == +Counter(
            {group: 32 * share for group, share in shares.items()}
        )
    expected = {place: shares.get(group, 0) / sizes[group] for place, group in groups.items()}
    assert_distributed(places(batches), expected)
    assert_distributed([groups[place] for place in places(batches)[::32]], shares)


def test_weights_by_task_count_only_steps_at_which_a_window_begins(mixed):
    weights = {"task": {"near": 0, "warm up": 1, "far": 1}}
    (batch,) = first(mixed.windows(400, 5, weights=weights), 1)
    assert Counter(batch["task"]) == {"warm up": 200, "far": 200} and batch["mask"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 1, 1]}, "has 2 sources"),
        ({"weights": [1, -1]}, "finite numbers from 0 up"),
        ({"weights": ["1", "1"]}, "finite numbers from 0 up"),
        ({"weights": [1, [2]]}, "finite numbers from 0 up"),
        ({"cache": __file__}, "the path of a folder"),
        ({"weights": [0, 0]}, "No source that has a sample"),
        ({"weights": {"far": 1, "near": 1}}, '{"task": '),
        ({"weights": {}}, '{"task": '),
        ({"weights": {"task": {"fat": 1}}}, "no task 'fat'. Did you mean far"),
        ({"weights": {"task": {"far": 1}}}, "lacks 'warm up', 'near'"),
        ({"weights": {"episode": [1]}}, "has 14 episodes"),
        ({"weights": [1, 1], "epochs": 1}, "Drop it, or drop weights"),
        ({"goals": {"future": 0.8}}, "add up to 0.8"),
        ({"goals": {"past": 1}}, "one of current, future, random"),
        ({"goals": "future"}, "takes shares"),
        ({"future": "geometric"}, "Add goals="),
        ({"epochs": 1, "world_size": 1000}, "cannot give 1,000 ranks equally many"),
    ],
)
def test_what_cannot_be_drawn(options, message, mixed):
    with pytest.raises(rlrec.UsageError, match=message):
        mixed.transitions(4, **options)


def test_a_source_that_was_selected_away_cannot_have_a_share(mixed):
    with pytest.raises(rlrec.UsageError, match="source 1 has a weight, but no sample"):
        mixed[:3].transitions(4, weights=[1, 1])


@pytest.mark.parametrize(
    ("future", "discount"), [("uniform", 0.99), *(("geometric", each) for each in (0, 0.6, 1))]
)
def test_goals(future, discount, tmp_path):
    dataset = rlrec.collect(walk(5), tmp_path / "a.h5", episodes=3)
    expected = Counter()
    for index, t in all_places(dataset):
        expected[index, t, index, t] += 0.2 / 15
        for other in all_places(dataset):
            expected[index, t, *other] += 0.3 / 15 / 15
        for goal in range(t + 1, 6):  # a geometric goal past the end is the final observation
            geometric = discount ** (goal - t - 1) * (1 - discount if goal < 5 else 1)
            share = geometric if future == "geometric" else 1 / (5 - t)
            expected[index, t, index, goal] += 0.5 / 15 * share
    where = {
        draw: (episode.index, t)
        for episode in dataset
        for t, draw in enumerate([*episode.observations[:, 1], episode.final_observation[1]])
    }
    shares = {"current": 0.2, "future": 0.5, "random": 0.3}
    batches = first(dataset.transitions(500, goals=shares, future=future, discount=discount), 40)
    found = []
    for sample in samples_in(batches):
        (index, t), (goal_index, goal) = place_of(sample), where[sample["goals"][1]]
        found.append((index, t, goal_index, goal))
        distance = goal - t if goal_index == index and goal >= t else -1
        assert (sample["steps_to_goal"], sample["goal_reached"]) == (distance, distance == 0)
    assert_distributed(found, expected)


def test_random_goals_come_from_every_ranks_episodes_but_from_none_without_weight(mixed):
    def episodes_of_goals(**options):
        (batch,) = first(mixed.transitions(2000, goals={"random": 1}, **options), 1)
        return {e.index for e in mixed if np.isin(e.observations[:, 1], batch["goals"][:, 1]).any()}

    assert episodes_of_goals(rank=1, world_size=2) == set(range(14))
    assert episodes_of_goals(weights=[0, 1]) == {12, 13}


@pytest.mark.parametrize(
    ("steps", "size", "world_size"),
    [(1, 4, 1), (50, 8, 1), (50, 8, 2), (49, 8, 3), (48, 8, 3), (9, 1, 3)],
)
def test_an_epoch_has_each_sample_once_in_equally_many_batches(steps, size, world_size, tmp_path):
    dataset = rlrec.collect(Walk, tmp_path / "a.h5", steps=steps)
    count = -(-steps // (size * world_size))
    samplers = [
        dataset.transitions(size, epochs=3, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    ranks = [list(each) for each in samplers]
    assert {*map(len, ranks), *map(len, samplers)} == {3 * count}
    epochs = [[each[epoch * count :][:count] for each in ranks] for epoch in range(3)]
    orders = [[place for batches in epoch for place in places(batches)] for epoch in epochs]
    assert all(sorted(order) == all_places(dataset) for order in orders)
    assert steps == 1 or orders[0] != orders[1] != orders[2]
    for batches in epochs[0]:
        *others, last = (len(batch["rewards"]) for batch in batches)
        # With 49 steps, two ranks have 16, which make three batches only as 8, 7 and 1.
        assert 0 < last <= size and (set(others) <= {size} or (steps, others) == (49, [8, 7]))


def test_an_epochs_order_is_uniformly_random(tmp_path):
    dataset = rlrec.collect(walk(4), tmp_path / "a.h5", episodes=1)
    orders = [tuple(batch["timesteps"]) for batch in dataset.transitions(4, epochs=240)]
    assert_distributed(orders, dict.fromkeys(orders, 1 / 24))
    assert len(set(orders)) == 24
    long = rlrec.collect(walk(5000), tmp_path / "b.h5", episodes=1)
    order = np.concatenate([batch["timesteps"] for batch in long.transitions(64, epochs=1)])
    for other in (np.arange(5000), np.roll(order, 1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.05


KINDS = [{}, {"weights": [1, 1]}, {"epochs": 400}]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("done", [0, 3, 300])
def test_a_restarted_job_goes_on_with_the_next_batch_however_it_is_served(kind, done, mixed):
    options = {"goals": {"future": 0.5, "random": 0.5}, "rank": 1, "world_size": 2} | kind
    sampler = mixed.transitions(64, **options)
    first(sampler, 2)
    batches = iter(sampler)
    first(batches, done)
    state = json.loads(json.dumps(sampler.state_dict()))
    restarted = mixed.transitions(64, serve="stream", memory=200_000, **options)
    restarted.load_state_dict(state)
    assert restarted.state_dict() == state
    np.testing.assert_equal(first(pickle.loads(pickle.dumps(restarted)), 20), first(batches, 20))
    first(restarted, 1)
    np.testing.assert_equal(first(restarted, 2), first(sampler, 2))


def test_the_state_at_the_end_of_a_pass(mixed):
    sampler, restarted = (mixed.transitions(64, epochs=1) for _ in range(2))
    for _ in sampler:
        state = sampler.state_dict()
    restarted.load_state_dict(state)
    assert list(restarted) == []
    restarted.load_state_dict(sampler.state_dict())
    assert places(restarted) == places(sampler) != []


def test_the_state_of_another_sampler_is_refused(mixed):
    state = mixed.transitions(4).state_dict()
    for other, name in (
        (mixed.transitions(8), "batch_size"),
        (mixed.transitions(4, seed=1), "seed"),
        (mixed[1:].transitions(4), "episodes"),
        (mixed.windows(4, 2), "samples"),
        (mixed.chunks(4, 2), "kind"),
    ):
        with pytest.raises(rlrec.UsageError, match=f"whose {name} is"):
            other.load_state_dict(state)
    with pytest.raises(rlrec.UsageError, match="Give what a sampler's state_dict returned"):
        other.load_state_dict({"step": 5})


def test_each_pass_gives_new_batches_and_the_seed_fixes_them_all(mixed):
    for kind in KINDS:
        one, other = (mixed.transitions(8, seed=3, **kind) for _ in range(2))
        passes = [places(first(one, 1)) for _ in range(3)]
        assert passes[0] != passes[1] != passes[2] != passes[0]
        assert passes == [places(first(other, 1)) for _ in range(3)]
        assert passes[0] != places(first(mixed.transitions(8, **kind), 1))


@pytest.mark.parametrize(("experts", "world_size"), [(12, 2), (12, 4), (1, 4)])
def test_each_rank_draws_from_the_whole_mixture(experts, world_size, tmp_path):
    random = rlrec.collect("CartPole-v1", tmp_path / "a.h5", episodes=60, task="random")
    expert = rlrec.collect(
        "CartPole-v1", tmp_path / "b.h5", episodes=experts, policy="heuristic", task="expert",
        max_episode_steps=100,
    )  # fmt: skip
    joined = rlrec.open([random, expert])
    observations, firsts = joined.column("observations"), joined.lengths.cumsum() - joined.lengths
    for rank in range(world_size):
        batch = next(iter(joined.transitions(20_000, rank=rank, world_size=world_size)))
        share = np.mean(batch["task"] == "expert")
        assert share == pytest.approx(expert.steps / joined.steps, abs=0.06)
        rows = firsts[batch["episode_indices"]] + batch["timesteps"]
        np.testing.assert_equal(batch["observations"], observations[rows])


@pytest.mark.parametrize(
    ("lengths", "are_split"), [([100, 10], False), ([12, 3, 3], False), ([12, 12, 3, 3], True)]
)
def test_ranks_split_the_episodes_only_if_that_keeps_the_draws_uniform(
    lengths, are_split, tmp_path
):
    env = Walk()
    with rlrec.Recorder(env, tmp_path / "a.h5") as recorder:
        for env.fixed_length in lengths:
            recorder.reset()
            while not recorder.step(0)[2]:
                pass
    dataset = rlrec.open(tmp_path / "a.h5")
    ranks = [places(first(dataset.windows(999, 5, rank=r, world_size=2), 4)) for r in range(2)]
    ranks = [[(index, steps[0]) for index, steps in each] for each in ranks]
    starts = [(index, t) for index, length in enumerate(lengths) for t in range(length - 4)]
    assert_distributed(ranks[0] + ranks[1], dict.fromkeys(starts, 1 / len(starts)))
    assert set(ranks[0]).isdisjoint(ranks[1]) == are_split
