from lerobot.datasets.lerobot_dataset import LeRobotDataset

import rlrec
from tests.support.pages import run_page


def test_the_guide_to_robot_demonstrations(tmp_path):
    printed = run_page("guides/robot-demonstrations", tmp_path)
    dataset = LeRobotDataset("local/demos", root=tmp_path / "demos-lerobot")
    assert dataset.num_episodes == 4
    assert set(dataset.meta.tasks.index) == {"Reach the red ball", "Press the handle down"}
    for camera in ("top", "wrist"):
        assert dataset[0][f"observation.images.{camera}"].shape == (3, 96, 96)
    assert list(tmp_path.glob("act/checkpoints/*/pretrained_model/model.safetensors"))
    tried, rescues = (rlrec.open(tmp_path / name) for name in ("tried.h5", "rescues.h5"))
    assert tried.manifest["sources"][0]["policy"]["algorithm"] == "act"
    assert [len(each["success_interval"]) for each in rlrec.inspect(tried)["tasks"]] == [2, 2]
    assert "with a 95% interval of" in printed
    failures = rlrec.open(tmp_path / "failures.h5")
    for episode in rescues:
        index, step = episode.branch
        assert (episode[0].observation == failures[index][step].observation["state"]).all()
    assert rlrec.replay([tmp_path / "states.h5", rescues], tmp_path / "both.h5").complete
