"""Tests of other people's programs skip where those are missing. CI installs them all, and fails instead."""

import os
import sys
from pathlib import Path

import pytest


def lacking(reason):
    (pytest.fail if os.environ.get("TINSMITH_REQUIRE_ALL") else pytest.skip)(reason)


def apart(name):
    """The environment of a process that sees packages which `make setup-clients` keeps from all others."""
    if not (folder := Path(sys.prefix, "apart", name)).is_dir():
        lacking(f"{name} is not installed: run make setup-clients")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]
