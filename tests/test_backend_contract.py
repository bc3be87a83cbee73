"""The C++, Triton and CUDA backends have the function and parameter names of the kernel protocols."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest

from cpseg_fast import _native
from cpseg_fast._dispatch.cuda_kernels import CudaKernels
from cpseg_fast._dispatch.protocols import CoreKernels, Kernels

CSRC_DIRECTORY = Path(__file__).parents[1] / "csrc"

# C++ parameters that hold a converted form of the protocol's argument, and are named for that form.
CONVERTED_PARAMETERS = {
    "box_nms": {"corners": "boxes"},
    "fuse_masks": {"polygons": "shapes"},
    "fuse_masks_rle": {"polygons": "shapes"},
    "polar_targets": {"pyramid": "levels"},
    "rasterize": {"polygons": "shapes"},
    "rasterize_rle": {"polygons": "shapes"},
}


def get_parameter_names(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def get_contract(protocol):
    """Return the parameter names of each of the protocol's methods."""
    methods = inspect.getmembers(protocol, inspect.isfunction)
    return {name: get_parameter_names(method) for name, method in methods if not name.startswith("_")}


def parse_declarations(header):
    """Return the parameter names of each namespace-level function that a header declares."""
    source = re.sub(r"//.*", "", (CSRC_DIRECTORY / header).read_text())
    declarations = re.findall(r"(?m)^\w[\w<>:]* (\w+)\(([^)]*)\);", source)
    signatures = {}
    for name, parameter_list in declarations:
        protocol_names = CONVERTED_PARAMETERS.get(name, {})
        parameters = re.findall(r"(\w+)(?:,|$)", parameter_list)
        signatures[name] = [protocol_names.get(parameter, parameter) for parameter in parameters]
    return signatures


CONTRACT = get_contract(Kernels)
CORE_CONTRACT = get_contract(CoreKernels)


def test_cpu_header_matches_protocol():
    declarations = {}
    for header in CSRC_DIRECTORY.glob("cpu/*.h"):
        declarations |= parse_declarations(header)
    assert {name: declarations.get(name) for name in CONTRACT} == CONTRACT


def test_cpu_module_exports_protocol():
    """pybind11 documents unnamed parameters as arg0, arg1 and so on."""
    parameter_counts = {
        name: len(re.findall(r"\barg\d+:", getattr(_native.cpu, name).__doc__)) for name in CONTRACT
    }
    assert parameter_counts == {name: len(parameters) for name, parameters in CONTRACT.items()}


def test_triton_backend_matches_protocol():
    pytest.importorskip("triton")
    from cpseg_fast.kernels import backend as kernels

    assert {name: get_parameter_names(getattr(kernels, name)) for name in kernels.__all__} == CONTRACT


def test_cuda_backend_implements_only_core_protocol():
    kernels = CudaKernels(mock.Mock())
    assert {name for name in CONTRACT if hasattr(kernels, name)} == set(CORE_CONTRACT)


@pytest.mark.parametrize("name", CORE_CONTRACT)
def test_cuda_header_matches_protocol(name):
    """CudaKernels supplies the launch context, and the trailing output buffer of the RLE functions."""
    outputs = ["output"] if name.endswith("_rle") else []
    assert parse_declarations("cuda/kernels.h")[name] == ["context", *CORE_CONTRACT[name], *outputs]
