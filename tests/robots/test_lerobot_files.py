"""LeRobot datasets as their users have them, and as GR00T's tools write them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import rlrec
from tests.core.formats.support import assert_same, quietly
from tests.robots.test_lerobot import change_info, pixels
from tests.support.robot import joined

FPS, LENGTHS = 10, (9, 12)
ROWS = np.arange(sum(LENGTHS))
TOP, SIDE = "observation.images.top", "observation.images.side"
MODALITY = {
    "state": {"arm": {"start": 0, "end": 2}},
    "action": {"arm": {"start": 0, "end": 2, "original_key": "action"}},
    "video": {"top": {"original_key": TOP}},
    "annotation": {"human.task_description": {}, "human.validity": {}},
}


def film(path, numbers, rate=FPS):
    """Frame n is grey, of the level 20 + 5 n."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "1"})
        stream.height = stream.width = 32
        for number in numbers:
            frame = np.full((32, 32, 3), 20 + 5 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def numbers_of(frames):
    return np.rint((np.mean(frames, axis=(1, 2, 3)) - 20) / 5).astype(int).tolist()


def write(root, version=3, clock=lambda t: t / FPS, frames=None, camera=None, **columns):
    """Two episodes in which row n has the state n. A column of None is left out."""
    episodes, steps = np.repeat([0, 1], LENGTHS), np.concatenate(list(map(np.arange, LENGTHS)))
    columns = {
        "observation.state": np.stack([ROWS, ROWS], 1).astype(float),
        "action": -np.stack([ROWS, ROWS], 1).astype(float),
        "timestamp": clock(steps).astype(np.float32),
        "frame_index": steps,
        "episode_index": episodes,
        "index": ROWS,
        "task_index": episodes,
    } | columns
    columns = {name: each for name, each in columns.items() if each is not None}
    table = pa.table({n: each if each.ndim == 1 else each.tolist() for n, each in columns.items()})
    features = {n: {"dtype": c.dtype.name, "shape": c.shape[1:] or [1]} for n, c in columns.items()}
    features[TOP] = {"dtype": "video", "shape": [32, 32, 3]} | (camera or {})
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "total_episodes": 2, "chunks_size": 9}
    rows = [{"episode_index": n, "tasks": ["go"], "length": LENGTHS[n]} for n in (0, 1)]
    tasks = [{"task_index": n, "task": each} for n, each in enumerate(["go", "stop", "valid"])]
    frames = frames or [ROWS[episodes == number] for number in (0, 1)]
    for folder in ("meta/episodes/0", "data/0"):
        (root / folder).mkdir(parents=True)
    if version == 2:
        info["data_path"] = "data/{episode_chunk}/{episode_index:06d}.parquet"
        info["video_path"] = "videos/{video_key}/{episode_index}.mp4"
        for number in (0, 1):
            pq.write_table(table.filter(episodes == number), root / f"data/0/{number:06d}.parquet")
            film(root / f"videos/{TOP}/{number}.mp4", frames[number])
        for name, lines in (("episodes", rows), ("tasks", tasks)):
            (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    else:
        info["data_path"] = "data/{chunk_index}/{file_index}.parquet"
        info["video_path"] = "videos/{video_key}/{file_index}.mp4"
        pq.write_table(table, root / "data/0/0.parquet")
        film(root / f"videos/{TOP}/0.mp4", np.concatenate(frames))
        times = np.cumsum([0, *map(len, frames)]) / FPS
        for row, start, stop in zip(rows, times, times[1:]):
            row |= {f"videos/{TOP}/from_timestamp": start, f"videos/{TOP}/to_timestamp": stop}
            for prefix in ("data", f"videos/{TOP}"):
                row |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
        pq.write_table(pa.Table.from_pylist(rows), root / "meta/episodes/0/0.parquet")
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    return root


def imported(root, **options):
    return quietly(rlrec.import_dataset, root, root.with_suffix(".h5"), overwrite=True, **options)


def assert_rows(dataset):
    seen = joined(dataset, "observations")
    assert dataset.lengths.tolist() == list(LENGTHS)
    assert seen["state"][:, 0].tolist() == numbers_of(seen["pixels"]["top"]) == ROWS.tolist()


def as_advised(root, message):
    with pytest.raises(rlrec.RlrecError, match=message) as refusal:
        imported(root)
    return imported(root, keys=shlex.split(re.search(r"add --key (\S+)$", str(refusal.value))[1]))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "clock",
    [lambda t: t / FPS * 0.88, lambda t: t / FPS * 1.12, lambda t: (t + 0.7 * (t % 2)) / FPS],
)
def test_frame_t_is_in_row_t_whatever_the_clock(tmp_path, version, clock):
    found = imported(write(tmp_path / "in", version, clock))
    assert_rows(found)
    stamps = joined(found, "extras")["timestamp"]
    for name, lossless in (("original_timestamp", False), ("timestamp", True)):
        rlrec.export(found, tmp_path / name, format="lerobot", lossless=lossless)
        items = list(LeRobotDataset("local/dataset", root=tmp_path / name).__getitems__(list(ROWS)))
        assert numbers_of([pixels(each[TOP]) for each in items]) == ROWS.tolist()
        assert_same(np.array([each[name] for each in items]), stamps)


def test_a_video_at_twice_the_rate_is_read_by_the_timestamps(tmp_path):
    root = write(tmp_path / "in", 2)
    for number, rows in enumerate(np.split(ROWS, LENGTHS[:1])):
        between = np.stack([rows, np.full_like(rows, 40)], 1).ravel()
        film(root / f"videos/{TOP}/{number}.mp4", between, 2 * FPS)
    assert_rows(imported(root))


@pytest.mark.parametrize("clock", [lambda t: t / FPS, lambda t: t / FPS * 0.88])
def test_a_frame_after_the_last_row_is_passed_over(tmp_path, clock):
    assert_rows(imported(write(tmp_path / "in", 2, clock, [[*ROWS[:9], 40], ROWS[9:]])))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("clock", [lambda t: t / FPS, lambda t: t / FPS * 0.7])
def test_a_short_clip_is_refused_and_can_be_left_out(tmp_path, version, clock):
    root = write(tmp_path / "in", version, clock, [ROWS[:7], ROWS[9:]])
    found = as_advised(root, "episode 0 has 9 rows but 7 frames")
    assert joined(found, "observations")["state"][:, 0].tolist() == ROWS.tolist()


def test_a_listed_camera_without_videos_can_be_left_out(tmp_path):
    root = write(tmp_path / "in", 2)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    change_info(root, features=features | {SIDE: features[TOP]})
    assert_rows(as_advised(root, f"lacks videos/{SIDE}.*--key observations/pixels/side=$"))
    wanted = {"observations/state": "observation.state", "observations/pixels/top": TOP}
    assert_rows(imported(root, keys=wanted))

    (root / "meta/modality.json").write_text(json.dumps(MODALITY))  # GR00T does not use it
    with pytest.warns(rlrec.RlrecWarning) as heard:
        assert_rows(rlrec.import_dataset(root, tmp_path / "groot.h5"))
    assert any(f"not imported: {SIDE}" in str(each.message) for each in heard)


@pytest.mark.parametrize("where", ["info", "video_info"])
def test_depth_without_a_scale_keeps_its_grey_levels(tmp_path, where):
    camera = {"shape": [32, 32, 1], where: {"video.is_depth_map": True}}
    found = imported(write(tmp_path / "in", camera=camera))
    levels = joined(found, "observations")["depth"]["top"]
    assert (levels.dtype, levels.shape[1:]) == (np.uint8, (32, 32, 1))
    assert numbers_of(levels) == ROWS.tolist()
    rlrec.export(found, tmp_path / "out", format="lerobot")
    assert imported(tmp_path / "out").digest == found.digest


@pytest.mark.parametrize("names", [["0", "1"], ["8", "7"]])
def test_stale_numbers_of_files_are_no_damage(tmp_path, names):
    root = write(tmp_path / "in")
    table = pq.read_table(root / "data/0/0.parquet")
    (root / "data/0/0.parquet").unlink()
    for name, rows in zip(names, (table[:9], table[9:])):
        pq.write_table(rows, root / f"data/0/{name}.parquet")
    assert_rows(imported(root))
    pq.write_table(table[9:-1], root / f"data/0/{names[1]}.parquet")
    with pytest.raises(rlrec.RlrecError, match="Episode 1 .* has 11 rows"):
        imported(root)


@pytest.mark.parametrize("name", ["frame_index", "timestamp", "episode_index", "task_index"])
def test_groot_needs_none_of_the_usual_columns(tmp_path, name):
    found = imported(write(tmp_path / "in", 2, **{name: None}))
    assert_rows(found)
    assert (found[0].task, found[0].extras) == ("go", {})


@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize("field", ["{chunk_index:2000000000d}", "{chunk_index.real}", "{other}"])
def test_a_template_that_names_no_file_is_refused(tmp_path, key, field):
    change_info(root := write(tmp_path / "in"), **{key: f"data/{field}"})
    with pytest.raises(rlrec.RlrecError, match="The template .* names no file"):
        imported(root)


def groots(root, tasks):
    annotations = {"annotation.human.task_description": ROWS // 15}
    write(root, 2, frame_index=None, **annotations, **{"annotation.human.validity": ROWS * 0 + 2})
    (root / "meta/modality.json").write_text(json.dumps(MODALITY))
    lines = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
    (root / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = [{"episode_index": n, "length": LENGTHS[n], "grade": [n], "by": "Ada"} for n in (0, 1)]
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return imported(root)


def test_groots_annotations_and_description_come_back(tmp_path):
    one = groots(tmp_path / "one", ["go", "stop", "valid"])
    other = groots(tmp_path / "other", ["stop", "wave", "invalid"])
    both = quietly(rlrec.concat, [one, other], tmp_path / "both.h5")
    rlrec.export(both, tmp_path / "out", format="lerobot")
    assert json.loads((tmp_path / "out/meta/modality.json").read_text()) == MODALITY
    loaded = LeRobotDataset("local/dataset", root=tmp_path / "out")
    texts = loaded.meta.tasks.index
    for row, wanted in ((0, ["go", "valid"]), (20, ["stop", "valid"]), (41, ["wave", "invalid"])):
        names = ("task_description", "validity")
        assert [texts[int(loaded[row][f"annotation.human.{n}"])] for n in names] == wanted
    assert [loaded.meta.episodes[3][name] for name in ("grade", "by")] == [[1], "Ada"]

    shutil.rmtree(tmp_path / "out")
    result = rlrec.export(one, tmp_path / "out", format="lerobot", keys=["arm=state"])
    assert "meta/modality.json is left out, since the state changed." in result["notes"]


def test_changing_tasks_that_release_0_2_kept_as_an_extra_are_exported(tmp_path):
    old = rlrec.open(Path(__file__).parents[1] / "data/changing-tasks-2.h5")
    rlrec.export(old, tmp_path / "out", format="lerobot")
    loaded = LeRobotDataset("local/dataset", root=tmp_path / "out")
    assert [loaded[row]["task"] for row in range(21)] == ["go"] * 5 + ["stop"] * 16


def test_an_episode_that_meta_does_not_list_is_left_out_only_if_allowed(tmp_path):
    write(root := tmp_path / "in")
    (table,) = root.glob("meta/episodes/*/*.parquet")
    pq.write_table(pq.read_table(table).slice(0, 1), table)
    change_info(root, total_episodes=1)
    with pytest.raises(rlrec.RlrecError, match=r"does not list, such as 1\..*--allow-incomplete"):
        quietly(rlrec.import_dataset, root, tmp_path / "a.h5")
    assert not (tmp_path / "a.h5").exists()
    dataset = quietly(rlrec.import_dataset, root, tmp_path / "a.h5", allow_incomplete=True)
    assert [len(episode) for episode in dataset] == [LENGTHS[0]]


def test_a_split_that_is_no_range_is_left_out_only_if_allowed(tmp_path):
    write(root := tmp_path / "in")
    change_info(root, splits={"train": "0:1", "val": "the rest"})
    with pytest.raises(rlrec.RlrecError, match=r"split val .* no range.*--allow-incomplete"):
        quietly(rlrec.import_dataset, root, tmp_path / "a.h5")
    assert not (tmp_path / "a.h5").exists()
    dataset = quietly(rlrec.import_dataset, root, tmp_path / "a.h5", allow_incomplete=True)
    assert [episode.splits for episode in dataset] == [("train",), ()]
