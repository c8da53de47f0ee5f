import subprocess
import sys

from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.pages import blocks_of
from tests.support.shell import ROOT


def call(*arguments, **options):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)


def test_the_readme_in_a_fresh_clone(tmp_path):
    call("git", "clone", ROOT, tmp_path, check=True)
    examples = dict(blocks_of("README.md"))
    commands = examples["sh"].replace("scripts/test\n", "")  # `.ci/run` begins with that
    for arguments in (("bash", "-ec", commands), (".venv/bin/python", "-c", examples["python"])):
        done = call(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert call("git", "status", "--short", cwd=tmp_path).stdout == ""
    assert "100 episodes" in call("scripts/run", "inspect", "pendulum.h5", cwd=tmp_path).stdout


def test_an_installed_rlrec_works_on_the_core_packages(tmp_path):
    python, rlrec = (tmp_path / "venv/bin" / name for name in ("python", "rlrec"))
    call(sys.executable, "-m", "venv", tmp_path / "venv", check=True)
    # From git, so that the wheel has only the files that are committed.
    call(
        python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"git+file://{ROOT}", check=True
    )
    (package,) = tmp_path.glob("rlrec-*.whl")
    call(python, "-m", "pip", "install", "--no-compile", package, check=True)
    policy = ROOT / "examples/ppo-cartpole.zip"
    call(
        rlrec,
        "collect",
        "CartPole-v1",
        "--policy",
        policy,
        "--episodes=2",
        "-oa.zarr",
        cwd=tmp_path,
        check=True,
    )
    assert "1,000 steps" in call(python, "-m", "rlrec", "inspect", "a.zarr", cwd=tmp_path).stdout
    for arguments, missing in (
        ("Hopper-v5 -o b.h5", "gymnasium[mujoco]"),
        ("ALE/Pong-v5 -o b.h5", "ale-py"),
        ("MiniGrid-Empty-5x5-v0 -o b.h5", "minigrid"),
        ("CartPole-v1 -o b.h5 --ray local", "ray"),
        ("CartPole-v1 -o s3://bucket/b.zarr", "s3fs"),
        ("CartPole-v1 -o b.h5 --policy human", "aiohttp pillow"),
    ):
        done = call(rlrec, "collect", "--episodes=1", *arguments.split(), cwd=tmp_path)
        assert done.returncode == 1 and missing in done.stderr.partition("pip install")[2]
    call(python, "-m", "pip", "install", "--no-compile", f"{package}[view]", check=True)
    assert_shows_two_episodes([rlrec, "view", "a.zarr", "--port", "0"], tmp_path)


def assert_shows_two_episodes(command, folder):
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            with chromium() as browser:
                (page := browser.new_page()).goto(process.stdout.readline())
                expect(page.locator("tbody tr")).to_have_count(2)
        finally:
            process.kill()
