"""The same promises, for every kind of step loop. tests/heavy adds ALE and EnvPool."""

import json

import h5py
import numpy as np
import pytest

import rlrec
from rlrec.datasets.manifest import Manifest
from tests.support import plain, simulators
from tests.support.shell import committed, start, wait_until

HERE = simulators.__file__
SCRIPT = f"{HERE}:sampling"
POINTS = {"num_envs": 5, "vector": True}
PUSHES = {"push": [0.3, 0.5]}
CHUNKS = {"policy": f"{HERE}:planning", "action_chunk": 2}
EXPERT = {"expert": SCRIPT, "expert_share": 0.4}
LOOPS = {
    "single": ({"env": f"{HERE}:Point"}, PUSHES),
    "batched script": ({"env": f"{HERE}:Point", "policy": SCRIPT, "num_envs": 5}, PUSHES),
    "chunks": ({"env": f"{HERE}:Point", "num_envs": 5, **CHUNKS}, PUSHES),
    "chunks in lanes": ({"env": f"{HERE}:together", **POINTS, **CHUNKS}, PUSHES),
    "expert": ({"env": f"{HERE}:Point", "num_envs": 5, **EXPERT}, PUSHES),
    "expert in lanes": ({"env": f"{HERE}:Points", **POINTS, **EXPERT}, PUSHES),
    "CartPole": ({"env": "CartPole-v1", **POINTS}, {"sutton_barto_reward": [False, True]}),
    "shared generator": ({"env": f"{HERE}:Points", "policy": SCRIPT, **POINTS}, PUSHES),
    "seeded when built": ({"env": f"{HERE}:SeededWhenBuilt", **POINTS}, PUSHES),
    **{
        mode: ({"env": f"{HERE}:together", "env_args": {"mode": mode}, **POINTS, **policy}, PUSHES)
        for mode, policy in zip(simulators.MODES, [{}, {"policy": SCRIPT}, {"policy": "random"}])
    },
}


class Loop:
    """Records one kind of loop into a folder. `whole` is a plain run to compare with."""

    def __init__(self, recipe, sweep, folder, episodes=90):
        self.recipe, self.sweep, self.folder, self.episodes = recipe, sweep, folder, episodes
        self.whole = self.collect("whole.h5", episodes=episodes)

    def collect(self, name, **options):
        return rlrec.collect(output=self.folder / name, **self.recipe | options)

    def digest_of(self, episodes):
        path = self.folder / "picked.h5"
        picked = rlrec.select(self.whole, path, where=lambda e: e.index in episodes, overwrite=True)
        return picked.digest


@pytest.fixture(scope="module", params=LOOPS)
def loop(request, tmp_path_factory):
    return Loop(*LOOPS[request.param], tmp_path_factory.mktemp("loop"))


def replays(dataset, **options):
    found = rlrec.verify(dataset, replay=True, trust_code=True, **options)
    assert found["problems"] == [] and found["warnings"] == []
    return found["replay"]["episodes"]


def test_a_shorter_run_is_the_start_of_a_longer_one(loop):
    assert len(set(loop.whole.column("episodes/seeds").tolist())) == loop.episodes
    assert loop.collect("few.h5", episodes=3).digest == loop.digest_of(range(3))
    steps = int(loop.whole.lengths[:7].sum()) + 1
    cut = loop.collect("cut.h5", steps=steps)
    np.testing.assert_equal(cut.column("actions"), loop.whole.column("actions")[:steps])
    assert cut[7].unfinished and replays(cut) == 8
    assert loop.collect("cut.h5", episodes=loop.episodes, resume=True).digest == loop.whole.digest


def test_conditions_keep_the_first_episodes_that_meet_them(loop):
    least = min(int(np.median(loop.whole.lengths)) + 1, int(loop.whole.lengths.max()))
    meeting = np.flatnonzero(loop.whole.lengths >= least)
    found = loop.collect("long.h5", episodes=len(meeting), min_length=least)
    assert found.digest == loop.digest_of(meeting.tolist())
    assert replays(found) == len(meeting)


def test_sources_get_their_shares_and_their_tasks(loop):
    sources = [{"weight": 1, "task": "rare"}, {"weight": 3, "task": "common"}]
    mixed = loop.collect("sources.h5", episodes=16, sources=sources, sweep=loop.sweep)
    assert np.bincount(mixed.column("episodes/sources")).tolist() == [2, 2, 6, 6]
    assert [e.task for e in mixed] == ["rare" if e.source < 2 else "common" for e in mixed]
    assert replays(mixed) == 16


@pytest.mark.slow
def test_workers_and_shards_give_the_digest_of_one_process(loop):
    assert loop.collect("w.zarr", episodes=loop.episodes, workers=2).digest == loop.whole.digest
    assert loop.collect("shards", episodes=loop.episodes, shards=3).digest == loop.whole.digest


@pytest.mark.slow
def test_a_run_that_is_killed_resumes(loop):
    recipe, output = loop.folder / "recipe.toml", loop.folder / "killed.h5"
    recipe.write_text(rlrec.recipe_of(loop.whole))
    with start("collect", "--config", recipe, "--episodes", 10**7, "-o", output) as process:
        try:
            wait_until(lambda: committed(output) or process.poll() is not None)
        finally:
            process.kill()
    episodes = committed(output) + 7
    assert episodes > 7
    resumed = loop.collect("killed.h5", episodes=episodes, resume=True)
    assert resumed.digest == loop.collect("unbroken.h5", episodes=episodes).digest


def test_any_choice_of_episodes_replays(loop):
    assert replays(loop.whole) == loop.episodes and replays(loop.whole, sample=3) == 3
    best = rlrec.select(loop.whole, loop.folder / "some.h5", sample=5)
    other = loop.collect("other.h5", episodes=2, seed=1)
    with pytest.warns(rlrec.RlrecWarning, match="same|repeat"):
        joined = rlrec.concat([best, other, loop.whole], loop.folder / "joined.h5")
    again = rlrec.replay(joined, loop.folder / "again.h5", trust_code=True)
    plain.assert_same_arrays(again.path, joined.path)


def test_a_replay_finds_a_changed_step(loop):
    def change(episode):
        rewards = episode.rewards.copy()
        rewards[-1] += episode.index == 4
        return {"rewards": rewards}

    changed = rlrec.transform(loop.whole, loop.folder / "changed.h5", map=change).path
    with h5py.File(changed, "r+") as file:  # as if no transform had been near it
        manifest = json.loads(file.attrs["rlrec"])
        manifest["sources"] = plain.manifest(loop.whole.path)["sources"]
        file.attrs["rlrec"] = Manifest(
            **{k: v for k, v in manifest.items() if k != "checksum"}
        ).to_text()
    found = rlrec.verify(changed, replay=True, trust_code=True)["replay"]
    step = len(loop.whole[4]) - 1
    assert found["first_difference"] == {"episode": 4, "step": step, "column": "rewards"}
    assert found["differing"] == 1
    with pytest.raises(rlrec.RlrecError, match=f"Episode 4 .* diverges at step {step}"):
        rlrec.replay(changed, loop.folder / "never.h5", trust_code=True)
