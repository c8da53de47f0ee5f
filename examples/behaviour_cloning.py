"""Record an expert, clone it in d3rlpy, and record the clone.

    pip install . d3rlpy
    python examples/behaviour_cloning.py [FOLDER]

It exits with 1 if the clone's mean return is below 90% of the expert's.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import d3rlpy
import numpy as np

import rlrec

ENV = "CartPole-v1"
EXPERT = Path(__file__).with_name("ppo-cartpole.zip")
EPISODES = 20
UPDATES = 2_000
TARGET = 0.9


def train(episode_file: Path) -> d3rlpy.algos.DiscreteBC:
    with open(episode_file, "rb") as file:
        buffer = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    d3rlpy.seed(0)
    clone = d3rlpy.algos.DiscreteBCConfig().create()
    clone.fit(
        buffer,
        n_steps=UPDATES,
        n_steps_per_epoch=UPDATES,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
    )
    return clone


def record(policy: object, path: Path, seed: int) -> float:
    """Records episodes of a policy to `path`, and returns their mean return."""
    with rlrec.collect(ENV, path, policy=policy, episodes=EPISODES, seed=seed) as dataset:
        return float(dataset.returns.mean())


def main(folder: Path) -> bool:
    """Runs the example in `folder`, and returns whether the clone is good enough."""
    expert_return = record(EXPERT, folder / "expert.h5", seed=0)
    rlrec.export(folder / "expert.h5", folder / "expert-d3rlpy.h5", format="d3rlpy")
    with contextlib.redirect_stdout(sys.stderr):  # keeps d3rlpy's log apart from the results
        clone = train(folder / "expert-d3rlpy.h5")

    def act(observation: np.ndarray) -> int:
        return int(clone.predict(observation[None])[0])

    # Another seed, so that the clone starts from states that it was not trained on.
    clone_return = record(act, folder / "clone.h5", seed=1)
    print(f"random  {record('random', folder / 'random.h5', seed=1):.1f}")
    print(f"expert  {expert_return:.1f}")
    print(f"clone   {clone_return:.1f} ({clone_return / expert_return:.0%} of the expert)")
    return clone_return >= TARGET * expert_return


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(Path(sys.argv[1] if sys.argv[1:] else temporary)) else 1)
