"""Videos, decoded by other libraries than the one that wrote them."""

import cv2
import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import rlrec
from tests.core.commands.helpers import COUNTER, PLANES, forge


def frames_of(path):
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return np.array([np.array(each.convert("RGB")) for each in ImageSequence.Iterator(gif)])
    capture, frames = cv2.VideoCapture(str(path)), []
    while (read := capture.read())[0]:
        frames.append(read[1][..., ::-1])
    return np.array(frames)


def distance(first, second):
    return np.abs(np.asarray(first, float) - second).mean()


@pytest.mark.parametrize(("suffix", "tolerance"), [("gif", 0), ("mp4", 3)])
def test_planes_lie_side_by_side(tmp_path, suffix, tolerance):
    dataset, video = rlrec.collect(PLANES, tmp_path / "p.h5", episodes=2), tmp_path / f"v.{suffix}"
    rlrec.inspect(dataset, video=video, episode=1)
    stored = np.array([*dataset[1].observations, dataset[1].final_observation])
    expected = np.concatenate([stored[:, 0], stored[:, 1]], axis=2)[..., None]
    assert distance(frames_of(video)[:, ::4, ::4], expected) <= tolerance
    with pytest.raises(rlrec.RlrecError, match="--overwrite"):
        rlrec.inspect(dataset, video=video)


@pytest.mark.parametrize(
    "shape", [(241, 33), (3, 17, 19), (17, 19, 4), (20, 20, 2), (2, 20, 20, 3)]
)
def test_other_layouts(tmp_path, shape):
    dataset = rlrec.collect(PLANES, tmp_path / "p.h5", episodes=1, env_args={"shape": shape})
    result = rlrec.inspect(dataset, video=tmp_path / "v.mp4")
    assert result["video"]["from"] == "observations"
    assert len(frames_of(tmp_path / "v.mp4")) == 5


def test_a_stack_shows_its_latest_frame(tmp_path):
    options = {"episodes": 1, "preset": "atari", "max_episode_steps": 12}
    dataset = rlrec.collect("ALE/Breakout-v5", tmp_path / "b.h5", **options)
    rlrec.inspect(dataset, video=tmp_path / "v.gif")
    shown = frames_of(tmp_path / "v.gif")[:-1, ::3, ::3, 0]
    np.testing.assert_array_equal(shown, dataset[0].observations[:, -1])


def test_a_replay_shows_what_gymnasium_renders(tmp_path):
    options = {"episodes": 2, "max_episode_steps": 6, "filters": ["scale-actions"]}
    dataset = rlrec.collect("Pendulum-v1", tmp_path / "p.h5", **options)
    assert rlrec.inspect(dataset, video=tmp_path / "v.gif", episode=1)["video"]["from"] == "replay"
    env = gymnasium.make("Pendulum-v1", render_mode="rgb_array")
    env.reset(seed=dataset[1].seed)
    expected = [env.render()]
    for action in dataset[1].actions:
        env.step(2 * action)
        expected.append(env.render())
    assert distance(frames_of(tmp_path / "v.gif"), expected) < 0.05

    dataset.close()
    forge(dataset.path, "actions", (8, 0), 0.999)
    with pytest.raises(rlrec.RlrecError, match="not the stored episode"):
        rlrec.inspect(dataset.path, video=tmp_path / "forged.mp4", episode=1)
    assert not (tmp_path / "forged.mp4").exists()


@pytest.mark.parametrize("env", ["Hopper-v5", "MiniGrid-DoorKey-5x5-v0"])
def test_other_renderers(tmp_path, env):
    dataset = rlrec.collect(env, tmp_path / "d.h5", episodes=1, max_episode_steps=3)
    rlrec.inspect(dataset, video=tmp_path / "v.mp4")
    frames = frames_of(tmp_path / "v.mp4")
    assert len(frames) == 4
    assert frames.std() > 10


def test_no_frames_to_be_had(tmp_path):
    dataset = rlrec.collect(COUNTER, tmp_path / "c.h5", episodes=1)
    with pytest.raises(rlrec.RlrecError, match="--trust-code"):
        rlrec.inspect(dataset, video=tmp_path / "v.mp4")
    with pytest.raises(rlrec.RlrecError, match="holds no frames"):
        rlrec.inspect(dataset, video=tmp_path / "v.mp4", trust_code=True)
    assert not list(tmp_path.glob("v.*"))


def test_a_camera_is_the_stored_one_or_is_drawn_by_replay(tmp_path):
    options = {"episodes": 1, "max_episode_steps": 2, "pixel_size": "32x32"}
    both = rlrec.collect("Hopper-v5", tmp_path / "a.h5", cameras=["free", "track"], **options)
    one = rlrec.collect("Hopper-v5", tmp_path / "b.h5", cameras="free", **options)
    for dataset, origin in ((both, "observations/pixels/track"), (one, "replay")):
        result = rlrec.inspect(dataset, video=tmp_path / "v.gif", camera="track", overwrite=True)
        shown, stored = frames_of(tmp_path / "v.gif")[0, ::8, ::8], both[0].observations["pixels"]
        assert result["video"]["from"] == origin
        assert distance(shown, stored["track"][0]) < 2 < distance(shown, stored["free"][0])
    with pytest.raises(rlrec.RlrecError, match=r"camera 'trak' \(it has pixels/free\).*track"):
        rlrec.inspect(one, video=tmp_path / "w.gif", camera="trak")


def test_a_trimmed_episode_is_drawn_from_its_own_first_step(tmp_path):
    whole = rlrec.collect("Pendulum-v1", tmp_path / "p.h5", episodes=1, max_episode_steps=12)
    cut = rlrec.transform(whole, tmp_path / "cut.h5", map=lambda episode: episode[5:9])
    for dataset, name in ((whole, "whole.gif"), (cut, "cut.gif")):
        rlrec.inspect(dataset, video=tmp_path / name)
    shown = frames_of(tmp_path / "cut.gif")
    np.testing.assert_array_equal(shown, frames_of(tmp_path / "whole.gif")[5:10])
