"""Scripts that look at frames and read their task, and models that several sources share."""

import numpy as np
import pytest

import rlrec
from tests.support import plain, simulators
from tests.support.envs import Chatty, Goal

BUILT = []


def look(observation, pixels, task):
    seen = pixels.copy()
    pixels[:] = 0  # which must not reach the dataset
    return rlrec.Decision(int(seen.sum()) % 3, extras={"seen": seen, "task": task})


@rlrec.batched
def look_at_all(observations, pixels, tasks):
    actions = pixels.reshape(len(pixels), -1).sum(axis=1) % 3
    return rlrec.Decision(actions, extras={"seen": pixels, "task": tasks})


SCRIPTS = [{"policy": look}, {"policy": look_at_all, "num_envs": 3}]


@pytest.mark.parametrize("options", SCRIPTS)
@pytest.mark.parametrize("filters", [[], ["resize:2", "stack:2"], ["pick:pixels", "gray"]])
def test_a_script_gets_the_frames_that_are_stored(options, filters, tmp_path):
    dataset = rlrec.collect(
        Goal, tmp_path / "a.h5", episodes=5, pixels=True, task="Go", filters=filters, **options
    )
    stored = dataset.column("observations" if "pick:pixels" in filters else "observations/pixels")
    np.testing.assert_array_equal(dataset.column("extras/seen"), stored)
    assert stored.any() and set(dataset.column("extras/task")) == {"Go"}


@pytest.mark.parametrize("options", SCRIPTS)
def test_frames_are_drawn_for_every_attempt_and_need_not_be_stored(options, tmp_path):
    options = options | {"pixels": True}
    whole = rlrec.collect(Goal, tmp_path / "a.h5", episodes=20, **options)
    good = rlrec.select(whole, tmp_path / "b.h5", where=lambda e: e.actions[0] == 0 and len(e) > 4)
    search = {"where": lambda e: e.actions[0] == 0, "min_length": 5, "episodes": len(good)}
    assert rlrec.collect(Goal, tmp_path / "c.h5", **search, **options).digest == good.digest
    light = rlrec.collect(Goal, tmp_path / "d.h5", episodes=20, filters=["drop:pixels"], **options)
    np.testing.assert_array_equal(light.column("extras/seen"), whole.column("extras/seen"))


def test_a_script_that_needs_frames_is_told_how_to_get_them(tmp_path):
    with pytest.raises(rlrec.RlrecError, match="asks for pixels. Add --pixels or --camera"):
        rlrec.collect(Goal, tmp_path / "a.h5", episodes=1, policy=look)


def test_defaults_stay_where_the_run_has_nothing_to_give(tmp_path):
    def own(observation, pixels=1, task=1):
        return pixels + task

    dataset = rlrec.collect(Goal, tmp_path / "a.h5", episodes=1, policy=own)
    assert set(dataset.column("actions")) == {2}


def test_a_task_from_the_environment(tmp_path):
    def echo(observation, task):
        return rlrec.Decision(0, extras={"task": task})

    dataset = rlrec.collect(Chatty, tmp_path / "a.h5", episodes=2, policy=echo, task_from="name")
    assert set(dataset.column("extras/task")) == {"step 0"}


def test_a_loaded_script_takes_frames_from_its_caller(tmp_path):
    def wrapping(observation, env, pixels, task):
        return rlrec.load_policy(look, env).decide(observation, pixels=pixels, task=task)

    paths = [tmp_path / name for name in ("a.h5", "b.h5")]
    for path, policy in zip(paths, (look, wrapping)):
        rlrec.collect(Goal, path, episodes=3, pixels=True, task="Go", policy=policy)
    plain.assert_same_arrays(*paths)


class Model:
    def __init__(self):
        BUILT.append(self)

    def reset(self, task):
        self.size = len(task)

    def act(self, observation):
        return rlrec.Decision(1, extras={"size": self.size})


@rlrec.batched
class BatchedModel:
    __init__ = Model.__init__

    def act(self, observations, tasks):
        return rlrec.Decision([1] * len(tasks), extras={"size": list(map(len, tasks))})


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"policy": Model}, 1),
        ({"policy": Model, "num_envs": 2}, 2),
        ({"policy": BatchedModel, "num_envs": 2}, 1),
        ({"policy": BatchedModel, "num_envs": 2, "vector": True, "env": simulators.together}, 1),
    ],
)
def test_sources_share_one_model(options, copies, tmp_path):
    BUILT.clear()
    sources = [{"task": "x" * size} for size in (1, 2, 3, 4)]
    options = {"env": simulators.Point, "sources": sources, "episodes": 16} | options
    dataset = rlrec.collect(output=tmp_path / "a.h5", **options)
    assert len(BUILT) == copies
    for episode in dataset:
        assert set(episode.extras["size"]) == {len(episode.task)}


def test_an_instance_that_was_built_for_one_task_plays_no_other(tmp_path):
    class ForTask:
        def __init__(self, task):
            self.action = int(task[-1]) % 3

        def reset(self):
            pass

        def act(self, observation):
            return self.action

    def named(env):
        return type("Named", (type(env),), {"info": lambda self: {"goal": f"goal {self.seed}"}})()

    for name, options in {
        "a.h5": {"sources": [{"task": "goal 1"}, {"task": "goal 2"}]},
        "b.h5": {"wrappers": [named], "task_from": "goal"},
    }.items():
        for episode in rlrec.collect(Goal, tmp_path / name, episodes=6, policy=ForTask, **options):
            assert set(episode.actions) == {int(episode.task[-1]) % 3}
