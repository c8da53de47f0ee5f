from lerobot.datasets.lerobot_dataset import LeRobotDataset

from tests.support.pages import run_page


def test_the_guide_to_robot_demonstrations(tmp_path):
    run_page("guides/robot-demonstrations", tmp_path)
    dataset = LeRobotDataset("local/demos", root=tmp_path / "demos-lerobot")
    assert dataset.num_episodes == 4
    assert set(dataset.meta.tasks.index) == {"Reach the red ball", "Press the handle down"}
    for camera in ("top", "wrist"):
        assert dataset[0][f"observation.images.{camera}"].shape == (3, 96, 96)
    assert list(tmp_path.glob("act/checkpoints/*/pretrained_model/model.safetensors"))
