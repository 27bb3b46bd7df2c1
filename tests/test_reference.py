"""docs/reference.md is what the docstrings say today."""

import doctest
import importlib
import re
import runpy

import ppo_core
import pytest
from harness import TESTS

SCRIPT = runpy.run_path(str(TESTS.parent / "scripts" / "reference.py"))
PAGE = SCRIPT["PAGE"].read_text("utf-8")
SECTIONS = dict(re.findall(r"^## `(.*?)`(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))


def test_the_page_is_not_stale():
    assert SCRIPT["page"]() == PAGE, "run python scripts/reference.py"


@pytest.mark.parametrize("path", SECTIONS)
def test_every_public_name_is_on_it(path):
    for name in importlib.import_module(path).__all__:
        assert f"### `{name}`" in SECTIONS[path] or f"{path}.{name}" in SECTIONS


@pytest.mark.parametrize(
    "path", [path for path in SECTIONS if path != "ppo_core" and ">>>" in SECTIONS[path]]
)
def test_the_examples_of_a_submodule_hold(path):
    """test_docstrings.py runs those of the package itself."""
    names = vars(ppo_core) | vars(importlib.import_module(path))
    for example in re.findall(r"```pycon\n(.*?)```", SECTIONS[path], re.DOTALL):
        test, report = doctest.DocTestParser().get_doctest(example, names, path, None, 0), []
        assert not doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed, "".join(report)
