"""The docs name all that there is, and their links lead somewhere."""

import re

import click

import rlrec
from rlrec.cli.main import cli
from tests.support.shell import ROOT

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
TEXT = "\n".join(PAGES.values())


def test_every_command_option_and_public_name_is_documented():
    names = {f"rlrec {name}" for name in cli.commands}
    names |= {f"rlrec.{name}" for name in rlrec.__all__ if name != "__version__"}
    for command in cli.commands.values():
        names |= {each.opts[-1] for each in command.params if isinstance(each, click.Option)}
    assert [name for name in names if not re.search(rf"{re.escape(name)}(?![\w-])", TEXT)] == []


def test_links_lead_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, f"{page.name} links to {file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[ROOT / "README.md"]
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if page not in readme] == []
