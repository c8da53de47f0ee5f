"""The manual agrees with the program, and its links lead somewhere."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

import rlrec
from rlrec.cli.main import cli
from scripts import cli_reference
from tests.support.shell import ROOT

FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in FILES}
# The other pages also show the flags of earlier releases, and of developers' tools.
MANUAL = sorted(PAGES.keys() - {"CHANGELOG.md", "CONTRIBUTING.md", "docs/development.md"})
CODE_BLOCK = re.compile(r"^ *```.*?```$", re.DOTALL | re.MULTILINE)


def flags_of(command):
    options = command.get_params(click.Context(command))
    return {flag for each in options for flag in each.opts + each.secondary_opts}


def test_the_reference_of_flags_is_current():
    assert PAGES["docs/cli.md"] == cli_reference.page(), (
        "docs/cli.md is stale. Remake it with: python -m scripts.cli_reference"
    )


@pytest.mark.parametrize("name", cli.commands)
def test_the_reference_has_the_flags_that_help_shows(name):
    shown = CliRunner().invoke(cli, [name, "--help"]).output.partition("\nGeneral:")[0]
    section = PAGES["docs/cli.md"].partition(f"## rlrec {name}\n")[2].partition("\n## ")[0]
    in_help = re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown, re.MULTILINE)
    assert in_help == re.findall(r"^\| `(?:-\w, )?(--[\w-]+)", section, re.MULTILINE)


@pytest.mark.parametrize("page", MANUAL)
def test_the_commands_and_flags_that_a_page_shows_exist(page):
    known = set().union(*map(flags_of, cli.commands.values()))
    prose = CODE_BLOCK.sub("", PAGES[page])
    assert set(re.findall(r"`(--[\w-]+)", prose)) <= known

    code = "\n".join(CODE_BLOCK.findall(PAGES[page])).replace("\\\n", "")
    for line in re.findall(r"(?:^|exec | {4})(?:rlrec|scripts/run) (.*)", code, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        assert {word for word in words if word.startswith("--")} <= flags_of(cli.commands[name])


def test_the_python_names_in_the_manual_are_the_public_ones():
    public = {*rlrec.__all__, "TorchBatches", "TorchSamples"} - {"__version__"}
    assert set(re.findall(r"`rlrec\.(\w+)", PAGES["docs/python.md"])) == public
    for page in MANUAL:
        assert set(re.findall(r"""(?<![\w"])rlrec\.(\w+)""", PAGES[page])) <= public, page


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        assert target.exists(), f"{page} links to {file}"
        if anchor:
            prose = CODE_BLOCK.sub("", target.read_text(encoding="utf-8"))
            headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{page} links to {file}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+\.md)\)", PAGES["README.md"]))
    assert linked == PAGES.keys() - {"README.md"}


def test_the_files_that_the_page_for_developers_names_exist():
    paths = re.findall(r"`([\w.]+/[\w./]+)`", PAGES["docs/development.md"])
    assert len(paths) > 50
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "rlrec" / p).exists())] == []
