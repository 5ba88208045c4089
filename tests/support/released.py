"""The stores in tests/fixtures, which releases wrote."""

import json
import shutil
from pathlib import Path

import pytest

import cl_runtime as cl

FIXTURES = Path(__file__).parents[1] / "fixtures"


def copy_fixture(name, directory):
    """Returns the config of the copy."""
    return cl.load_config(shutil.copytree(FIXTURES / name, directory / name) / "model.yaml")


def read_expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def assert_contains(actual, expected, path=""):
    """`actual` equals `expected`, apart from rounding and from keys that were added."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}/{index}")
    else:
        assert actual == pytest.approx(expected, abs=1e-5), path
