import gc

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "rlrec", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rlrec")


def pytest_collection_finish():
    """Hides the imported packages from the garbage collector, which would keep scanning them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[".h5", ".zarr"])
def out(request, tmp_path):
    """A path for a dataset, in each store."""
    return tmp_path / f"out{request.param}"


@pytest.fixture
def one_thread(monkeypatch):
    """For a test of memory, since each thread holds a few chunks."""
    monkeypatch.setattr("rlrec.base.threads._is_worker", True)
