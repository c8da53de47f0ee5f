import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

from rlrec.base.errors import RlrecError, UsageError
from rlrec.filters.chain import FilterChain
from rlrec.values.batches import batch_of

SPACE = Box(-9, 9, (2,), np.float32)
ROWS = np.float32([[1, 2], [2, 4], [4, 8]])
SOURCE = """
import numpy as np
from gymnasium.spaces import Discrete
from rlrec.filters.user import Filter

def double_in_place(observation, factor=2):
    observation *= factor
    return observation

def summarise(observation):
    return {"say": observation["say"], "far": observation["at"].max() > 3}

def positive(observation):
    return observation[observation > 1.5]

def broken(observation):
    raise KeyError("goal")

class Count(Filter):
    def __init__(self, step=1):
        self.step, self.seen = step, []

    def observation(self, observation):
        self.seen.append(observation)
        return len(self.seen) * self.step

    def reward(self, reward):
        self.seen.append(reward)
        return sum(self.seen)

    def keeps_info(self, keys):
        return keys[0] != "secret"

class OneBased(Filter):
    stateful = False

    def action_space(self, space):
        return Discrete(space.n, start=1)

    def action(self, action):
        return action + 1

class Undone(OneBased):
    restores_exactly = True

    def restore_action(self, action):
        return action - 1

class Change(Filter):
    last = 0

    def action(self, action):
        change, self.last = action - self.last, action
        return change

    def restore_action(self, change):
        self.last += change
        return self.last

class Misspelt(Filter):
    def observations(self, observation):
        return observation
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def chain_of(file, name, space=SPACE):
    return FilterChain([f"{file}:{name}"], space, Discrete(3))


def test_a_function_gets_copies_and_its_space_is_worked_out(file):
    chain, rows = chain_of(file, "double_in_place(factor=3)"), ROWS.copy()
    np.testing.assert_array_equal(chain.start().observations(rows), ROWS * 3, strict=True)
    np.testing.assert_array_equal(rows, ROWS)
    assert chain.observation_space == Box(-np.inf, np.inf, (2,), np.float32)
    assert (chain.stateful, chain.changes) == (False, {"observations"})


def test_text_that_a_function_passes_on_keeps_its_space(file):
    space = Dict(at=SPACE, say=Text(5))
    chain = chain_of(file, "summarise", space)
    stored = chain.start().observations(batch_of(space, [{"at": at, "say": "go"} for at in ROWS]))
    assert chain.observation_space["say"] == Text(5)
    assert (list(stored["say"]), list(stored["far"])) == (["go"] * 3, [False, True, True])


def test_state_belongs_to_one_episode_and_one_stream(file):
    chain = chain_of(file, "Count(step=10)")
    first, second = chain.start(), chain.start()
    assert first.observations(ROWS[:2]).tolist() == [10, 20]
    assert second.observations(ROWS[:1]).tolist() == [10]
    assert first.rewards(np.array([1.0, 2.0])).tolist() == [1, 3]
    assert first.observations(ROWS[2:]).tolist() == [30]
    assert chain.stateful and chain.keeps_info(("a",)) and not chain.keeps_info(("secret", "a"))


def test_actions_are_restored_only_by_a_filter_that_says_how(file):
    chain = chain_of(file, "Undone")
    assert chain.start().actions(np.array([0, 2])).tolist() == [1, 3]
    assert (chain.start().restore_action(3), chain.actions_restore_exactly) == (2, True)
    chain = chain_of(file, "OneBased")
    assert not chain.actions_restore_exactly
    with pytest.raises(RlrecError, match="restore_action"):
        chain.start().restore_action(3)


def test_actions_are_restored_with_the_state_of_their_episode(file):
    chain = chain_of(file, "Change")
    stored = chain.start().actions(np.array([2, 0, 1]))
    assert stored.tolist() == [2, -2, 1]
    for _ in range(2):
        assert list(map(chain.start().restore_action, stored)) == [2, 0, 1]


def test_the_hash_follows_the_file(file):
    before = chain_of(file, "Count").user_file_hashes
    assert chain_of(file, "Count").user_file_hashes == before
    file.write_text(SOURCE + "# edited")
    assert chain_of(file, "Count").user_file_hashes != before


def test_faults_name_the_filter(file):
    with pytest.raises(RlrecError, match=r"mine\.py:broken: KeyError: 'goal'"):
        chain_of(file, "broken")
    with pytest.raises(RlrecError, match=r"mine\.py:positive: .*shape"):
        chain_of(file, "positive").start().observations(ROWS)
    with pytest.raises(UsageError, match="defines none of the methods"):
        chain_of(file, "Misspelt")
    with pytest.raises(RlrecError, match="Did you mean Count"):
        chain_of(file, "count")
