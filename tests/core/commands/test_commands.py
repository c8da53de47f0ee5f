import json

import pytest
from click.testing import CliRunner

import rlrec
from rlrec.cli.main import cli
from tests.core.commands.helpers import arrays, manifest, run


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)))


@pytest.mark.parametrize("command", ["concat", "select", "pad"])
def test_writing_commands(motley, tmp_path, command):
    out = tmp_path / "out.h5"
    result = json.loads(invoke(command, motley, "-o", out, "--json").stdout)
    original = manifest(motley)
    for key in ("episodes", "steps", "digest"):
        assert result[key] == original[key]
    assert result["bytes"] == out.stat().st_size
    assert result["returns"].keys() == result["lengths"].keys() == {"mean", "std", "min", "max"}
    assert result["columns"]["actions"]["shape"] == list(arrays(out)["actions"].shape)
    assert result["columns"]["actions"]["dtype"] == "float32"

    assert invoke(command, motley, "-o", out).exit_code == 1
    assert original["digest"] in invoke(command, motley, "-o", out, "--overwrite").stdout
    assert invoke(command, motley, "-o", motley, "--overwrite").exit_code == 2
    assert ("padded batch" in invoke("inspect", out).stdout) == (command == "pad")


def test_select_flags(motley, tmp_path):
    flags = "--episodes 2: --failure --ended truncated --top 0.9 --sample 2 --seed 1 --json"
    result = json.loads(invoke("select", motley, "-o", tmp_path / "o.h5", *flags.split()).stdout)
    assert (result["episodes"], result["endings"]["truncated"]) == (2, 2)


def test_inspect_prints_stats(motley):
    assert "observations/position[1]" in invoke("inspect", motley, "--stats").stdout


def test_exit_statuses(motley, tmp_path):
    assert invoke("concat", "-o", tmp_path / "out.h5").exit_code == 2
    assert invoke("verify", motley, "--sample", 3).exit_code == 2
    assert invoke("inspect", motley, "--video", tmp_path / "out.avi").exit_code == 2
    assert invoke("verify", tmp_path / "missing.h5").exit_code == 1
    passed = invoke("verify", motley, "--replay", "--trust-code")
    assert (passed.exit_code, passed.stdout.splitlines()[0]) == (0, f"{motley}: OK")
    failed = run("verify", motley, "--min-episodes", 1000, "--json")
    assert (failed.returncode, json.loads(failed.stdout)["ok"]) == (1, False)


@pytest.mark.parametrize(
    "call",
    [
        lambda given, out: rlrec.concat(given, out, overwrite="false"),
        lambda given, out: rlrec.select(given, out, success="false"),
        lambda given, out: rlrec.select(given, out, invert="false"),
        lambda given, out: rlrec.pad(given, out, value_from="a.zip", trust_checkpoint="false"),
        lambda given, out: rlrec.verify(given, replay=True, trust_code="false"),
        lambda given, out: rlrec.inspect(given, trust_code="false"),
        lambda given, out: rlrec.export(given, out, format="d4rl", trust_code="false"),
        lambda given, out: rlrec.import_dataset(given, out, split_on_timeouts="false"),
    ],
)
def test_the_text_false_is_not_taken_for_true(motley, tmp_path, call):
    with pytest.raises(rlrec.UsageError, match="takes true or false"):
        call(motley, tmp_path / "out.h5")
    assert not list(tmp_path.iterdir())
