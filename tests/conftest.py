import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "rlrec", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rlrec")


@pytest.fixture(params=[".h5", ".zarr"])
def out(request, tmp_path):
    """A path for a dataset, in each store."""
    return tmp_path / f"out{request.param}"
