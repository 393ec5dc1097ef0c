"""Rules that hold for the package as a whole."""

import ast
import subprocess
import sys

import pytest

import streamdata
from tests.support.ranks import ROOT

LAYERS = [
    "errors",
    "order",
    "storage",
    "formats",
    "shards",
    "discovery",
    "datasets",
    "imaging",
    "fields",
    "workers",
    "loading",
    "pipes",
    "export",
    "recipes",
    "cli",
]
SOURCES = sorted((ROOT / "streamdata").glob("*/*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_from_those_above_it():
    assert len(SOURCES) > 50
    for path in SOURCES:
        allowed = ["__version__", *LAYERS[: LAYERS.index(path.parent.name) + 1]]
        for name in imports_of(path):
            assert not name.startswith("streamdata.") or name.split(".")[1] in allowed, f"{path} imports {name}"


def test_order_is_arithmetic_only():
    allowed = {"collections", "dataclasses", "enum", "fractions", "itertools", "math", "numpy", "streamdata", "typing"}
    used = {name.split(".")[0] for path in SOURCES if path.parent.name == "order" for name in imports_of(path)}
    assert used <= allowed


def test_opening_a_dataset_does_not_import_torch(shards):
    code = f"import streamdata, sys; print(len(streamdata.open_dataset({str(shards)!r})), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["62", "False"]


@pytest.mark.parametrize("name", streamdata.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(streamdata, name).__doc__
