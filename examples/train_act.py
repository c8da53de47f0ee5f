"""Train LeRobot's ACT straight from a recording, with no export, and then run it.

    pip install ".[metaworld,lerobot-policies]"
    python examples/train_act.py FOLDER [UPDATES]

The recording and the model are small enough for a CPU. It exits with 1 unless the error of the
actions falls by half.
"""

import itertools
import sys
from pathlib import Path

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors

import rlrec

CAMERA, SIZE, HORIZON = "topview", 48, 10
TASK = {
    "env": "Meta-World/MT1",
    "env_args": {"env_name": "reach-v3", "num_goals": 2},
    "max_episode_steps": 40,
    "cameras": CAMERA,
    "pixel_size": f"{SIZE}x{SIZE}",
    "fast_frames": True,
}
IMAGE, STATE, ACTION = f"observation.images.{CAMERA}", "observation.state", "action"


def as_lerobot(batch: dict) -> dict:
    """Gives a batch of `chunks` LeRobot's names. ACT looks at one observation, the last."""
    frames = batch["observations"]["pixels"][CAMERA][:, -1]
    return {
        IMAGE: frames.permute(0, 3, 1, 2) / 255,
        STATE: batch["observations"]["state"][:, -1].float(),
        ACTION: batch["actions"],
        "action_is_pad": ~batch["action_mask"],
        "task": batch["task"],
    }


def normalisation(dataset: rlrec.Dataset) -> dict:
    """Returns the mean and the standard deviation of each input and of the actions."""
    stats = rlrec.inspect(dataset, stats=True)["stats"]

    def of(path: str) -> dict:
        return {name: torch.tensor(stats[path][name]) for name in ("mean", "std")}

    colours = of(f"observations/pixels/{CAMERA}")
    return {
        IMAGE: {name: each.reshape(3, 1, 1) / 255 for name, each in colours.items()},
        STATE: of("observations/state"),
        ACTION: of("actions"),
    }


def train(dataset: rlrec.Dataset, checkpoint: Path, updates: int) -> list[float]:
    """Trains ACT, saves it as LeRobot would, and returns the error of each update's actions."""
    torch.manual_seed(0)
    config = make_policy_config(
        "act",
        input_features={
            IMAGE: PolicyFeature(FeatureType.VISUAL, (3, SIZE, SIZE)),
            STATE: PolicyFeature(FeatureType.STATE, dataset.observation_space["state"].shape),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, dataset.action_space.shape)},
        chunk_size=HORIZON, n_action_steps=HORIZON, dim_model=64, dim_feedforward=128,
        n_encoder_layers=1, n_vae_encoder_layers=1, pretrained_backbone_weights=None, device="cpu",
    )  # fmt: skip
    policy = get_policy_class("act")(config)
    before, after = make_pre_post_processors(config, dataset_stats=normalisation(dataset))
    optimiser = torch.optim.AdamW(policy.get_optim_params(), lr=1e-3, fused=True)

    chunks = dataset.chunks(8, horizon=HORIZON, serve="stream")
    loader = torch.utils.data.DataLoader(rlrec.TorchBatches(chunks), batch_size=None)
    errors = []
    for batch in itertools.islice(loader, updates):
        loss, parts = policy(before(as_lerobot(batch)))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        errors.append(parts["l1_loss"])

    for part in (policy, before, after):
        part.save_pretrained(checkpoint)
    return errors


def main(folder: Path, updates: int = 500) -> bool:
    """Runs the example in `folder`, and returns whether the policy learnt."""
    folder.mkdir(parents=True, exist_ok=True)
    demos = rlrec.collect(output=folder / "demos.h5", policy="heuristic", episodes=4, **TASK)
    errors = train(demos, folder / "act", updates)
    tried = rlrec.collect(output=folder / "tried.h5", policy=folder / "act", episodes=2, **TASK)
    first, last = (sum(part) / len(part) for part in (errors[:5], errors[-5:]))
    print(f"error of the actions  {first:.2f} at first, {last:.2f} at last")
    print(
        f"mean return           {tried.returns.mean():.0f}, the expert's {demos.returns.mean():.0f}"
    )
    return last < first / 2


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    sys.exit(0 if main(Path(sys.argv[1]), *map(int, sys.argv[2:3])) else 1)
