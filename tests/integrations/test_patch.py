"""Installation, verification and removal, for both patches."""

import functools
import inspect
import pkgutil
import sys
from importlib import import_module

import pytest

from cpseg_fast import integrations
from cpseg_fast.integrations.patch import compute_fingerprint
from tests.integrations.yolo import import_ultralytics


@pytest.fixture(params=["torchvision", "ultralytics"])
def library(request):
    return import_ultralytics() if request.param == "ultralytics" else pytest.importorskip(request.param)


@pytest.fixture
def definition(library):
    return import_module(f"cpseg_fast.integrations.{library.__name__}").DEFINITION


@pytest.fixture
def apply_patch(library):
    return getattr(integrations, f"patch_{library.__name__}")


def get_functions(definition):
    return [pkgutil.resolve_name(name) for name in definition.replacements]


def test_remove_restores_functions(apply_patch, definition):
    originals = get_functions(definition)
    patch = apply_patch()
    assert not set(get_functions(definition)) & set(originals)
    patch.remove()
    assert get_functions(definition) == originals


def test_context_manager_restores_functions_after_error(apply_patch, definition):
    originals = get_functions(definition)
    with pytest.raises(KeyError), apply_patch():
        raise KeyError
    assert get_functions(definition) == originals


def test_last_removal_restores_functions(apply_patch, definition):
    originals = get_functions(definition)
    first = apply_patch()
    with apply_patch():
        replacements = get_functions(definition)
        first.remove()
        first.remove()
        assert get_functions(definition) == replacements != originals
    assert get_functions(definition) == originals


def test_replacements_keep_parameters(definition):
    def get_parameters(function):
        return [(name, value.default) for name, value in inspect.signature(function).parameters.items()]

    for name, replacement in definition.replacements.items():
        assert get_parameters(replacement)[1:] == get_parameters(pkgutil.resolve_name(name))


@pytest.mark.parametrize("change", ["deleted", "wrapped", "builtin"])
def test_unknown_function_raises_and_patches_nothing(apply_patch, definition, monkeypatch, change):
    originals = get_functions(definition)
    for name in definition.fingerprints:
        dotted_name, function = name.replace(":", "."), pkgutil.resolve_name(name)
        if change == "deleted":
            monkeypatch.delattr(dotted_name)
        else:
            monkeypatch.setattr(
                dotted_name, len if change == "builtin" else functools.wraps(function)(lambda: None)
            )
        with pytest.raises(RuntimeError, match=f"{definition.tested_versions}.*{dotted_name}"):
            apply_patch()
        assert not definition.originals
        monkeypatch.setattr(dotted_name, function, raising=False)
        assert get_functions(definition) == originals


def test_missing_library_raises(apply_patch, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library.__name__, None)
    with pytest.raises(ModuleNotFoundError, match=library.__name__):
        apply_patch()


def test_fingerprint_depends_only_on_code(tmp_path, monkeypatch):
    sources = {
        "plain": "def scale(x):\n    return 2 * x\n",
        "documented": 'def scale(x):\n    """Double x."""\n    return (2*x)  # A comment.\n',
        "changed": "def scale(x):\n    return 3 * x\n",
    }
    for name, source in sources.items():
        (tmp_path / f"fingerprint_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    plain, documented, changed = (compute_fingerprint(f"fingerprint_{name}:scale") for name in sources)
    assert plain == documented != changed
