"""Real RL Zoo checkpoints, which are kept outside the repository."""

import json
import os
from pathlib import Path

ZOO = Path(os.environ.get("RLREC_ZOO", Path(__file__).parents[4] / "shared" / "checkpoints"))
REFERENCE = json.loads((ZOO / "reference.json").read_text())


def checkpoint(name):
    algorithm, env = name.split("/")
    return ZOO / algorithm / f"{env}_1" / f"{env}.zip"
