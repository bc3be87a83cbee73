"""Private torch names stay in one module, and the package works on a torch release that lacks any of them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cpseg_fast._dispatch import torch_internals

ROOT = Path(__file__).parents[1]
INTERNALS_PATH = Path(torch_internals.__file__).resolve()

# Imports torch once and forks for each name. The name is restored after the package's import, because torch's
# own dispatcher code needs it.
MISSING_NAME_SCRIPT = """
import multiprocessing, pkgutil, sys, torch

def check_ops_without(name):
    owner_name, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, attribute)
    delattr(owner, attribute)
    import cpseg_fast
    from cpseg_fast._dispatch.eager import can_bypass_dispatcher
    setattr(owner, attribute, original)

    assert not can_bypass_dispatcher(torch.ones(1))
    pred = torch.ones(1, 4, requires_grad=True)
    cpseg_fast.polar_iou_loss(pred, torch.full((1, 4), 2.0)).backward()
    assert pred.grad.tolist() == [[-0.25] * 4]
    square = torch.tensor([[[0.0, 0], [0, 9], [9, 9], [9, 0]]])
    assert cpseg_fast.rasterize(square, (12, 12)).sum() == 81
    assert cpseg_fast.rasterize_rle(square, (12, 12)).areas() == 81
    assert cpseg_fast.Polygons.from_contours(square).areas() == 81

for name in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=check_ops_without, args=(name,))
    process.start()
    process.join()
    assert process.exitcode == 0, name
"""


def find_private_torch_names(source):
    """Return the dotted torch names in `source` that have a component with a single leading underscore."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node).partition("(")[0])
    return {name for name in names if name.startswith("torch.") and "._" in name.replace(".__", ".")}


def test_private_names_are_confined_to_one_module():
    paths = {
        path.resolve() for package in ("cpseg_fast", "kernels") for path in (ROOT / package).rglob("*.py")
    }
    assert {path for path in paths if find_private_torch_names(path.read_text())} == {INTERNALS_PATH}


def test_ops_fall_back_to_dispatcher_when_private_name_is_missing():
    names = [
        "torch._C.DispatchKey",
        "torch._C.DispatchKey.AutocastCUDA",
        "torch._C.DispatchKeySet",
        "torch._C.DispatchKeySet.raw_repr",
        "torch._C._any_requires_grad",
        "torch._C._dispatch_keys",
        "torch._C._dispatch_tls_local_include_set",
        "torch.autograd._profiler_enabled",
    ]
    subprocess.run([sys.executable, "-c", MISSING_NAME_SCRIPT, *names], cwd=ROOT, check=True, timeout=300)


@pytest.mark.parametrize("supported", [False, True])
def test_avx512_bf16_detection_falls_back(monkeypatch, supported):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": supported}, raising=False)
    assert torch_internals.has_avx512_bf16() is supported
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    assert torch_internals.has_avx512_bf16() is False
