"""The public names, and the one direction in which the folders import each other."""

import re

import pytest

import accumax
import accumax.flax
from tests.helpers import ROOT

FOLDERS = [
    "_util",
    "_jaxpr",
    "_split",
    "_forms",
    "_sparse",
    "_optim",
    "_mining",
    "_window",
    "_grad",
    "_step",
    "_fit",
    "_tools",
    "_flax",
]


def test_only_what_is_exported_is_public():
    assert {name for name in vars(accumax) if not name.startswith("_")} == {*accumax.__all__, "flax"}


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in (ROOT / "accumax").glob("*/__init__.py")))
def test_a_folder_imports_only_those_before_it(folder):
    source = "".join(file.read_text("utf-8") for file in (ROOT / "accumax" / folder).glob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) accumax\.(\w+)", source, re.MULTILINE))
    assert imported <= set(FOLDERS[: FOLDERS.index(folder) + 1])
