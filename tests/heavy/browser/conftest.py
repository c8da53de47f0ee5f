"""A real Chromium, and rlrec as a process that serves it a page."""

import contextlib

import pytest

from tests.support.browser import chromium
from tests.support.shell import start


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """A tab at a laptop's size, which must raise no error and ask no other host."""
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        tab, problems = context.new_page(), []
        tab.set_default_timeout(60_000)
        tab.on("pageerror", problems.append)
        tab.on("request", lambda r: "//127.0.0.1:" in r.url or problems.append(r.url))
        yield tab
        assert not problems


@pytest.fixture
def serve():
    """A function that starts rlrec, and returns the process and the address that it printed."""

    def started(*arguments, **options):
        process = stack.enter_context(start(*arguments, "--port", 0, **options))
        stack.callback(process.kill)
        printed = []
        for line in process.stdout if arguments[0] == "view" else process.stderr:
            if line.startswith("http"):
                return process, line.strip()
            printed.append(line)
        raise AssertionError("".join(printed) + process.stderr.read())

    with contextlib.ExitStack() as stack:
        yield started
