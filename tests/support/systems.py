"""Marks for the tests that need something which not every operating system has."""

import sys

import pytest

posix_only = pytest.mark.skipif(
    sys.platform == "win32", reason="needs POSIX signals, limits, links or shells"
)
