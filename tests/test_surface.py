"""The public names, and the manual's account of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import treadle as td

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_lists_exactly_the_public_names():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert set(re.findall(r"`td\.(\w+)", reference)) == set(td.__all__)
    assert all(getattr(td, name).__doc__ for name in td.__all__)


def test_every_error_is_a_treadle_error():
    errors = [each for name in td.__all__ if isinstance(each := getattr(td, name), type)]
    errors = [each for each in errors if issubclass(each, BaseException)]
    assert len(errors) == 10 and all(issubclass(each, td.TreadleError) for each in errors)


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_one_after_another(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples_of(page)))
    command = [sys.executable, "-W", "error::RuntimeWarning", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
