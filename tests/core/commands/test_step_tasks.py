"""Tasks that change within an episode."""

import h5py
import numpy as np
import pytest

import rlrec
from tests.core.formats.support import quietly
from tests.support import robot


def labels(episode):
    """Episode 0 keeps one task, and episode 1 has none at its first step and at its last."""
    tasks = ["reach" if t < 2 or not episode.index else "größer" for t in range(len(episode))]
    return ["", *tasks[1:-1], ""] if episode.index == 1 else tasks


def tasks_of(dataset):
    return [episode.tasks.tolist() for episode in dataset]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return robot.record(tmp_path_factory.mktemp("plain") / "plain.h5", cameras=False)


@pytest.fixture(scope="module")
def labelled(plain, tmp_path_factory):
    path = tmp_path_factory.mktemp("labelled") / "labelled.h5"
    return rlrec.transform(plain, path, map=lambda episode: {"tasks": labels(episode)})


def test_a_transform_gives_each_step_its_task(plain, labelled):
    assert tasks_of(plain) == [[episode.task] * len(episode) for episode in plain]
    assert tasks_of(labelled) == list(map(labels, plain))
    assert [each.task for each in labelled[:3]] == ["reach", None, "reach"]
    assert labelled[2][1:3].tasks.tolist() == ["reach", "größer"]
    assert labelled.digest == plain.digest
    assert rlrec.verify(labelled)["ok"]
    summary = rlrec.inspect(labelled, episode=2)
    assert summary["episode"]["later_tasks"] == [{"step": 2, "task": "größer"}]
    assert summary["sources"][0]["tasks"] == ["reach", "größer"]


def test_the_column_is_there_only_while_some_episode_has_several(labelled, tmp_path):
    rlrec.select(labelled, tmp_path / "first.h5", episodes="0")
    same = rlrec.transform(labelled, tmp_path / "same.h5", map=lambda episode: {"task": "go"})
    assert set(np.concatenate(tasks_of(same))) == {"go"}
    for name in ("first.h5", "same.h5"):
        with h5py.File(tmp_path / name) as file:
            assert "tasks" not in file


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda episode: {"tasks": "go"}, "a row for each step"),
        (lambda episode: {"tasks": [1] * len(episode)}, "a printable text for each step"),
        (lambda episode: {"task": "go", "tasks": episode.tasks}, "both task and tasks"),
    ],
)
def test_what_is_no_task_for_each_step_is_refused(plain, tmp_path, result, message):
    with pytest.raises(rlrec.RlrecError, match=message):
        rlrec.transform(plain, tmp_path / "out.h5", map=result)


def test_select_concat_and_replay_keep_them(plain, labelled, tmp_path):
    chosen = rlrec.select(labelled, tmp_path / "chosen.h5", task="größer")
    assert tasks_of(chosen) == [each for each in tasks_of(labelled) if "größer" in each]
    joined = quietly(rlrec.concat, [plain, labelled], tmp_path / "joined.h5")
    assert tasks_of(joined) == tasks_of(plain) + tasks_of(labelled)
    again = rlrec.replay(labelled, tmp_path / "again.h5", trust_code=True)
    assert tasks_of(again) == tasks_of(labelled)


@pytest.mark.parametrize("serve", ["memory", "stream"])
def test_a_sampler_gives_the_drawn_steps_task(labelled, serve):
    wanted = {
        seen.tobytes(): task
        for each in labelled
        for seen, task in zip(each.observations, each.tasks)
    }
    batch = next(iter(labelled.transitions(64, serve=serve)))
    assert batch["task"].tolist() == [wanted[seen.tobytes()] for seen in batch["observations"]]
    batch = next(iter(labelled.windows(64, length=2, serve=serve)))
    assert batch["task"].tolist() == [wanted[seen[0].tobytes()] for seen in batch["observations"]]


@pytest.mark.parametrize("name", ["npz", "padded"])
def test_they_come_back_from_flat_and_padded_files(labelled, tmp_path, name):
    if name == "padded":
        rlrec.pad(labelled, tmp_path / "out.npz")
    else:
        rlrec.export(labelled, tmp_path / "out.npz", format=name)
    back = rlrec.import_dataset(tmp_path / "out.npz", tmp_path / "back.h5")
    assert tasks_of(back) == tasks_of(labelled)
    assert [each.task for each in back] == [each.task for each in labelled]
    assert set(back[0].extras) <= {"returns"}


def test_they_come_back_from_minari(labelled, tmp_path):
    quietly(rlrec.export, labelled, tmp_path / "out-v0", format="minari", trust_code=True)
    back = rlrec.import_dataset(tmp_path / "out-v0", tmp_path / "back.h5")
    assert tasks_of(back) == tasks_of(labelled)


@pytest.mark.parametrize("name", ["d4rl", "torchrl", "diffusion-policy"])
def test_a_format_without_a_place_for_them_says_so(labelled, tmp_path, name):
    assert "tasks" in rlrec.export(labelled, tmp_path / "out", format=name)["left_out"]
