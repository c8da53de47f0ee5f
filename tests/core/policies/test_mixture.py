import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlrec.base.errors import RlrecWarning
from rlrec.policies.mixture import place_of, whole_shares
from tests.core.policies.helpers import EXAMPLE, decide, policy_for, started, task_of

CARTPOLE = task_of("CartPole-v1")


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=8).filter(any))
def test_every_prefix_is_in_proportion(shares):
    total = sum(shares)
    sources = [place_of(number, shares)[0] for number in range(2 * total)]
    counts = np.eye(len(shares))[sources].cumsum(axis=0)
    ideal = np.outer(np.arange(1, 2 * total + 1), shares) / total
    assert np.abs(counts - ideal).max() <= np.ceil(np.log2(len(shares))) / 2 + 1e-9
    assert counts[total - 1].tolist() == shares
    assert place_of(10**15 * total + 1, shares)[0] == sources[1]


def test_weights_mean_what_was_written():
    assert whole_shares([0.3, 0.7]) == [3, 7]
    assert whole_shares([1e-3, 2]) == [1, 2000]


def test_each_episode_is_played_by_its_source_alone():
    specs = [EXAMPLE, "heuristic", "random"]
    observations = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
    mixture = policy_for(specs, CARTPOLE, weights=(2, 1, 1), epsilon=0.2)
    sources = np.array([started(mixture, None, number).source for number in range(24)])
    mixed = decide(mixture, observations)
    assert np.bincount(sources).tolist() == [12, 6, 6]
    assert [entry["weight"] for entry in mixture.describe()] == [0.5, 0.25, 0.25]
    for source, spec in enumerate(specs):
        for name, column in decide(policy_for(spec, CARTPOLE, epsilon=0.2), observations).items():
            np.testing.assert_array_equal(mixed[name][sources == source], column[sources == source])


def test_a_script_keeps_a_mixture_to_one_episode_at_a_time():
    assert policy_for([EXAMPLE, "random"], CARTPOLE).batch_size > 1
    assert policy_for([EXAMPLE, lambda observation: 0], CARTPOLE).batch_size == 1


def test_stochastic_says_which_policies_it_leaves_alone():
    with pytest.warns(RlrecWarning, match="no distribution to sample from in heuristic"):
        policy_for([EXAMPLE, "heuristic"], CARTPOLE, stochastic=True)
