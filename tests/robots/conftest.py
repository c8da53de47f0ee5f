import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import robot

_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": _CACHE.name, "TF_CPP_MIN_LOG_LEVEL": "2"}


@pytest.fixture(scope="session")
def demos(tmp_path_factory):
    return robot.record(tmp_path_factory.mktemp("demos") / "demos.zarr")


@pytest.fixture
def unpack(tmp_path):
    """The folder of what a real tool wrote, and the values that it was given."""

    def unpacked(name):
        with zipfile.ZipFile(Path(__file__).parent / "other_tools" / f"{name}.zip") as archive:
            archive.extractall(tmp_path / name)
        return tmp_path / name, dict(np.load(tmp_path / name / "truth.npz"))

    return unpacked
