import pytest

from rlrec.datasets import view
from rlrec.formats.importing import rows


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.fixture(params=["whole", "in blocks"])
def blocks(request, monkeypatch):
    """Also with blocks so small that episodes are cut across them, as long ones are."""
    if request.param == "in blocks":
        for module in (view, rows):
            monkeypatch.setattr(module, "MAX_BLOCK_ROWS", 4)
