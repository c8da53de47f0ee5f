import shutil

import pytest

import rlrec
from tests.core.commands.helpers import MOTLEY, VALUED


@pytest.fixture(scope="session")
def motley(tmp_path_factory):
    """A read-only dataset with every kind of column, whose last episode is unfinished."""
    path = tmp_path_factory.mktemp("motley") / "motley.h5"
    with rlrec.collect(MOTLEY, path, steps=100, policy=VALUED) as dataset:
        assert dataset[-1].unfinished
    return path


@pytest.fixture
def copy(motley, tmp_path):
    return shutil.copy(motley, tmp_path / "copy.h5")
