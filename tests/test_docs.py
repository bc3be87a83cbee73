"""Self-contained examples in the docs run, and relative links resolve to existing files and headings."""

import re
import runpy
from pathlib import Path

import pycocotools.coco
import pycocotools.cocoeval
import pytest

from tests.integrations.huggingface import import_transformers
from tests.integrations.yolo import import_ultralytics

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
    if "load(" not in code  # These need a trained run.
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path, monkeypatch):
    for module in (pycocotools.coco, pycocotools.cocoeval):  # One example patches these modules.
        monkeypatch.setattr(module, "maskUtils", module.maskUtils)
    if "ultralytics" in code:
        import_ultralytics()
    if "transformers" in code:
        import_transformers()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(code)
    runpy.run_path(str(tmp_path / "example.py"))


def get_heading_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_heading_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []
