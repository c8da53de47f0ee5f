import resource
import shutil

import pytest

import rlrec
from tests.core.commands.helpers import COUNTER, arrays, edit_manifest, manifest


def test_more_inputs_than_files_may_be_open(tmp_path):
    one = rlrec.collect(COUNTER, tmp_path / "one.h5", episodes=1)
    paths = [shutil.copy(one.path, tmp_path / f"{seed}.h5") for seed in range(300)]
    for seed, path in enumerate(paths):
        edit_manifest(path, lambda found, seed=seed: found["sources"][0].update(seed=seed))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with pytest.warns(rlrec.RlrecWarning, match="299 repeats"):
            joined = rlrec.concat(paths, tmp_path / "all.h5")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [source["seed"] for source in manifest(joined.path)["sources"]] == list(range(300))
    assert arrays(joined.path)["episodes/sources"].tolist() == list(range(300))
    assert len(rlrec.inspect(joined.path)["sources"]) == 300
