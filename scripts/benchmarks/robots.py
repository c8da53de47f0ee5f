"""The LeRobot export beside LeRobot's own writer. Both run in .venv-robots, on the same PyAV."""

import os
import subprocess
from pathlib import Path

import rlrec
from scripts.benchmarks.measuring import Figure, Race, folder, in_a_process

ROOT = Path(__file__).parents[2]
EPISODES, LENGTH = 6, 150
OURS = "rlrec.export(IN, OUT, format='lerobot', overwrite=True)"
BEFORE_OURS = "import av, pandas, pyarrow.parquet, rlrec.commands.export, rlrec.stores.zarr"
# The encoder and LeRobot's writer have their frames in memory before the timing starts.
BEFORE_ENCODER = """
import av, io
from concurrent.futures import ThreadPoolExecutor
from rlrec.formats.lerobot.video import ENCODER, PIXEL_FORMAT, SETTINGS
cameras = rlrec.open(IN).column("observations/pixels").values()
def encode(frames):
    with av.open(io.BytesIO(), "w", format="mp4") as video:
        stream = video.add_stream(ENCODER, 80, options={k: str(v) for k, v in SETTINGS.items()})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], PIXEL_FORMAT
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
"""
ENCODER = "list(ThreadPoolExecutor(2).map(encode, cameras))"
BEFORE_THEIRS = """
import shutil
from lerobot.datasets.lerobot_dataset import LeRobotDataset
shutil.rmtree(OUT, ignore_errors=True)
episodes = [
    [
        {f"observation.images.{name}": each for name, each in step.observation["pixels"].items()}
        | {"observation.state": step.observation["state"], "action": step.action}
        for step in (episode[t] for t in range(len(episode)))
    ]
    for episode in rlrec.open(IN)
]
features = {
    name: {"dtype": "video", "shape": each.shape, "names": ["height", "width", "channels"]}
    if each.ndim == 3
    else {"dtype": each.dtype.name, "shape": each.shape, "names": None}
    for name, each in episodes[0][0].items()
}
"""
THEIRS = """
writer = LeRobotDataset.create(
    "local/dataset", 80, features, OUT,
    streaming_encoding=True, encoder_drop_on_full=False, encoder_queue_maxsize=1000,
)
for episode in episodes:
    for frame in episode:
        writer.add_frame(frame | {"task": "reach"})
    writer.save_episode()
writer.finalize()
"""


def lerobot():
    subprocess.run([ROOT / ".ci/robots"], check=True, stdout=subprocess.DEVNULL)
    with folder() as path:
        dataset = rlrec.collect(
            "Meta-World/MT1", path / "1.zarr", env_args={"env_name": "reach-v3", "num_goals": 2},
            policy="heuristic", task="reach", episodes=EPISODES, max_episode_steps=LENGTH,
            cameras=["corner", "gripperPOV"], pixel_size="256x256", fast_frames=True, workers=2,
        )  # fmt: skip
        rlrec.concat([dataset] * 10, path / "10.zarr")

        def run(code, before, name, times=1):
            before = f"IN, OUT = '{path}/{times}.zarr', '{path}/{name}'\n{before}"
            return in_a_process(code, before, ROOT / ".venv-robots/bin/python")

        def ours(times=1):
            return run(OURS, BEFORE_OURS, "ours", times)

        race = Race(
            cores=len(os.sched_getaffinity(0)),
            ours=lambda: (dataset.steps, ours()[0]),
            theirs=lambda: (dataset.steps, run(THEIRS, BEFORE_THEIRS, "theirs")[0]),
            encoder=lambda: (dataset.steps, run(ENCODER, BEFORE_ENCODER, "none")[0]),
        )
        yield race.speed("LeRobot export, two cameras / LeRobot's writer", "ours", "theirs", 3)
        yield race.speed("LeRobot export, two cameras / the video encoder alone", "ours", "encoder")
        small, large = ours()[1], ours(10)[1]
        title = f"peak memory of the LeRobot export, {10 * EPISODES} episodes / {EPISODES}"
        yield Figure(title, large / small, 1.3, True, f"{large:.0f} MB against {small:.0f}")
