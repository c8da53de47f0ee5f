import fnmatch
import gc
import itertools

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "rlrec", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rlrec")


def pytest_addoption(parser):
    parser.addoption(
        "--fewer-cases",
        action="store_true",
        help="Of each test in the folders of tests/core, run only every third case and the last.",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--fewer-cases"):
        return
    kept = []
    for test, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(cases)
        kept += [*cases[:-1:3], cases[-1]] if fnmatch.fnmatch(test, "tests/core/*/*") else cases
    items[:] = kept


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
