import re

import pytest

import accumax
from tests.helpers import ROOT

PAGES = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_the_python_blocks_of_a_page_run_and_their_assertions_hold(name):
    text, namespace = PAGES[name], {"__name__": "__main__"}
    blocks = list(re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        # With the blank lines, a traceback gives the line of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], name, "exec"), namespace)


def test_the_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: accumax\.(\w+)$", PAGES["api.md"], re.MULTILINE)) == sorted(accumax.__all__)
