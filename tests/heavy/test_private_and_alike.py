"""Privacy and the checks of a source, where they need heavy packages."""

import os

import pyarrow.parquet
import pytest

import rlrec
from tests.core.commands.helpers import edit_manifest, forge
from tests.core.commands.test_privacy import assert_names_none, older, recipe  # noqa: F401
from tests.support.shell import run


@pytest.mark.filterwarnings("ignore::rlrec.RlrecWarning")
def test_reports_and_the_other_exports_name_nothing_private(older):  # noqa: F811
    rlrec.inspect(older, html="public/one.html")
    rlrec.inspect(older, older, html="public/two.html")
    for name in ("lerobot", "rlds"):
        rlrec.export(older, f"public/{name}", format=name, task="balance", trust_code=True)
    rlrec.export(older, "a.parquet", format="parquet")
    with open("public/parquet.txt", "w") as file:  # the file itself has it in Base64
        print(pyarrow.parquet.read_schema("a.parquet").metadata, file=file)
    assert_names_none("public", "private lab", os.path.dirname(os.getcwd()))


@pytest.mark.parametrize("frames", [("--pixels",), ("--camera", "track")], ids=str)
def test_a_shard_notes_its_renderer_and_refuses_another(frames, tmp_path):
    job = "collect", "Hopper-v5", *frames, "--pixel-size", 32, "--max-episode-steps", 1
    variables = os.environ | {"MUJOCO_GL": "osmesa"}
    run(*job, "--episodes", 2, "--shard", "0/2", "-o", tmp_path / "0.h5", env=variables)

    def drawn_with_egl(manifest):  # EGL itself needs a driver that the tests do without
        assert manifest["sources"][0]["versions"]["opengl"] == "osmesa"
        manifest["sources"][0]["versions"]["opengl"] = "egl"

    edit_manifest(tmp_path / "0.h5", drawn_with_egl)
    second = *job, "--episodes", 2, "--shard", "1/2", "-o", tmp_path / "1.h5"
    assert "osmesa in place of egl" in run(*second, env=variables, status=1).stderr


def test_frames_of_the_last_release_must_come_out_exactly(tmp_path):
    job = "collect", "Hopper-v5", "--camera", "track", "--max-episode-steps", 1, "--resume"
    variables, out = os.environ | {"MUJOCO_GL": "osmesa"}, tmp_path / "a.h5"
    run(*job, "--episodes", 1, "-o", out, env=variables)
    forge(out, "observations/pixels/track", (0, 0, 0, 0), 1)
    run(*job, "--episodes", 1, "-o", out, env=variables)  # as another processor might draw it
    edit_manifest(out, lambda manifest: manifest["sources"][0]["versions"].update(rlrec="0.2.0"))
    refused = run(*job, "--episodes", 2, "-o", out, env=variables, status=1)
    assert "another observation" in refused.stderr


def test_clipped_atari_rewards_are_not_joined_with_the_games(tmp_path):
    def recorded(name, **options):
        options |= {"vector": True, "num_envs": 1, "steps": 5, "seed": ord(name)}
        rlrec.collect("ALE/SpaceInvaders-v5", path := tmp_path / f"{name}.h5", **options).close()
        return path

    raw, clipped, old = (
        recorded("a"),
        recorded("b", env_args={"reward_clipping": True}),
        recorded("c"),
    )
    edit_manifest(old, lambda manifest: manifest["sources"][0]["versions"].update(rlrec="0.2.0"))
    assert rlrec.open([clipped, old]).steps == 10
    for other in (clipped, old):
        with pytest.raises(rlrec.RlrecError, match="are raw, and .* by clip-rewards"):
            rlrec.open([raw, other])
