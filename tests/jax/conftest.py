import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps compiled programs out of the user's cache, in one that all test processes share."""
    base = tmp_path_factory.getbasetemp()
    os.environ["RLREC_CACHE"] = str(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
