"""Images that OpenCV or Pillow stored as bytes come in as the frames that their loaders give."""

import io
import pickle

import cv2
import datasets
import h5py
import numpy as np
import pytest
from PIL import Image

from tests.core.formats.support import assert_same, counting, imports

FRAMES = np.zeros((5, 32, 48, 3), np.uint8) + np.uint8([200, 90, 10])
FRAMES[:, :16] += np.arange(5, dtype=np.uint8)[:, None, None, None] * 10


def as_file(frame, kind):
    Image.fromarray(frame).save(file := io.BytesIO(), kind)
    return file.getvalue()


def padded(files):
    width = max(map(len, files))
    return np.stack([np.frombuffer(bytes(each).ljust(width, b"\0"), np.uint8) for each in files])


def write_aloha(path, frames, quality):
    settings = [cv2.IMWRITE_JPEG_QUALITY, quality]
    files = [cv2.imencode(".jpg", frame, settings)[1] for frame in frames]
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=True)
        file["observations/images/top"] = padded(files)
        file["observations/qpos"] = file["action"] = np.ones((len(frames), 14), np.float32)
        file["compress_len"] = [list(map(len, files))]
    return np.stack([cv2.imdecode(row, 1) for row in padded(files)])


def test_aloha_needs_no_flag_and_has_its_own_loaders_colours(tmp_path):
    loaded = [write_aloha(tmp_path / f"episode_{n}.hdf5", FRAMES[n:], 50 + 20 * n) for n in (0, 2)]
    for episode, frames in zip(imports(tmp_path), loaded, strict=True):
        np.testing.assert_allclose(episode.observations["images"]["top"], frames, atol=2)
    assert imports(tmp_path / "episode_0.hdf5").lengths.tolist() == [5]


def test_a_camera_with_a_broken_frame_can_be_left_out(tmp_path):
    write_aloha(tmp_path / "episode_0.hdf5", FRAMES, 50)
    with h5py.File(tmp_path / "episode_0.hdf5", "a") as file:
        file["observations/images/top"][3] = 0
    assert "Row 3 of observations/images/top" in imports(tmp_path).message
    assert imports(tmp_path).follow("Row 3")[0].observations.keys() == {"qpos"}


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("way", ["padded", "strings", "ragged", "npz", "pickle", "parquet"])
def test_the_ways_to_store_images(tmp_path, way, kind):
    files, path = [as_file(frame, kind) for frame in FRAMES], tmp_path / "in"
    arrays = counting(5, terminals=np.zeros(5, bool), timeouts=np.arange(5) == 4)
    del arrays["observations"]
    if way == "pickle":
        path.write_bytes(pickle.dumps(arrays | {"obs": files}))
    elif way == "npz":
        np.savez(path := path.with_suffix(".npz"), **arrays, obs=np.array(files))
    elif way == "parquet":
        table = datasets.Dataset.from_dict(
            arrays | {"obs": [{"bytes": f, "path": None} for f in files]}
        )
        table.cast_column("obs", datasets.Image()).to_parquet(path)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
            if way == "ragged":
                rows = file.create_dataset("obs", 5, h5py.vlen_dtype(np.uint8))
                for row, content in enumerate(files):
                    rows[row] = np.frombuffer(content, np.uint8)
            else:
                file["obs"] = padded(files) if way == "padded" else np.array(files)
    wanted = np.stack([Image.open(io.BytesIO(each)) for each in files])
    assert_same(imports(path)[0].observations, wanted)
