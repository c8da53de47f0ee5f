import pytest

from rlrec.datasets import view


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.fixture(params=["whole", "in blocks"])
def blocks(request, monkeypatch):
    """Also with blocks so small that episodes are cut across them, as long ones are."""
    if request.param == "in blocks":
        monkeypatch.setattr(view, "MAX_BLOCK_ROWS", 4)
