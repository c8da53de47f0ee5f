import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps compiled programs out of the user's cache, in one that all test processes share."""
    base = tmp_path_factory.getbasetemp()
    os.environ["RLREC_CACHE"] = str(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)


@pytest.fixture(scope="session")
def for_training():
    """The environment variables with which Python finds a JAX on which Brax's trainers run."""
    folder = Path(sys.prefix, "for-training")
    assert folder.is_dir(), "`.ci/run jax` installs it"
    return {"PYTHONPATH": str(folder)}
