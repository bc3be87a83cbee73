"""Public docstrings are complete, their examples run, and docs/api.md matches them."""

import doctest
import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cpseg_fast
from docs import generate_api
from tests.integrations.yolo import import_ultralytics

PUBLIC_OBJECTS = {
    f"{module_name}.{name}": public_object
    for module_name in generate_api.PUBLIC_MODULES
    for name, public_object in generate_api.iterate_public_objects(module_name)
}
NAMES_WITH_EXAMPLES = [name for name, item in PUBLIC_OBJECTS.items() if not isinstance(item, property)]
STORED_RUN_DIRECTORY = Path(__file__).parent / "engine" / "format_1" / "contour"


def get_documented_names(sections, title):
    return [name.lstrip("*") for name in generate_api.parse_entries(sections.get(title, "")) if name]


def run_example(name, **extra_globals):
    example_globals = {"cpseg_fast": cpseg_fast, "np": np, "torch": torch, **extra_globals}
    test = doctest.DocTestParser().get_doctest(PUBLIC_OBJECTS[name].__doc__, example_globals, name, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    results = runner.run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_has_required_sections(name):
    public_object = PUBLIC_OBJECTS[name]
    description, sections = generate_api.parse_docstring(public_object.__doc__ or "")
    assert description
    if isinstance(public_object, property):
        return
    assert ">>>" in sections.get("Example", "")
    if inspect.isclass(public_object):
        fields = {field for field in inspect.get_annotations(public_object) if not field.startswith("_")}
        assert fields <= {
            *get_documented_names(sections, "Attributes"),
            *get_documented_names(sections, "Args"),
        }
        return
    signature = inspect.signature(public_object)
    parameters = [parameter for parameter in signature.parameters if parameter != "self"]
    assert get_documented_names(sections, "Args") == parameters
    assert "Raises" in sections or not parameters
    assert "Returns" in sections or signature.return_annotation in (None, "None")


@pytest.mark.parametrize("name", NAMES_WITH_EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    if "ultralytics" in name:
        import_ultralytics()
    monkeypatch.chdir(tmp_path)
    run_example(name, run_directory=shutil.copytree(STORED_RUN_DIRECTORY, tmp_path / "run"))


@pytest.mark.parametrize("name", cpseg_fast.reference.__all__)
def test_reference_matches_op_documentation(name):
    op, reference = getattr(cpseg_fast, name), getattr(cpseg_fast.reference, name)
    assert f"`cpseg_fast.{name}`" in reference.__doc__

    def get_defaults(function):
        return [
            (key, value.kind, value.default) for key, value in inspect.signature(function).parameters.items()
        ]

    assert get_defaults(reference) == get_defaults(op)
    with cpseg_fast.use_backend("reference"):
        run_example(f"cpseg_fast.{name}")


def test_api_page_is_current():
    is_current = generate_api.OUTPUT_PATH.read_text(encoding="utf-8") == generate_api.generate_page()
    assert is_current, "docs/api.md is stale; run `python -m docs.generate_api`"
