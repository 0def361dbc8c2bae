"""The code in the README and the manual runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import fxhooks

ROOT = Path(__file__).parents[1]
# The C++ page's export is compiled and run by tests/deploy.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/cpp.md"})]


def _blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _require_imports(code):
    for name in re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE):
        pytest.importorskip(name)


@pytest.mark.parametrize("page", list(filter(_blocks, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(_blocks(page))
    _require_imports(code)
    script = tmp_path / "page.py"  # TorchScript reads the source of the classes that it compiles
    script.write_text(code)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("script", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.name)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    _require_imports(script.read_text())
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in fxhooks.__all__ if f"`{name}" not in page] == []
