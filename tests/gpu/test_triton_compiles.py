"""The interpreter accepts code that the compiler rejects, so every kernel is also compiled, without a GPU."""

import pkgutil
import re
from dataclasses import replace
from importlib import import_module

import pytest

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from tests.gpu.triton_compiler import (
    TARGETS,
    compile_examples,
    compile_launches,
    deduplicate_launches,
    has_fusable_arithmetic,
    record_example,
)
from tests.gpu.triton_examples import EXAMPLES

SPILL_FREE_TARGETS = ("sm_80", "sm_90")
AMD_QUICK_EXAMPLES = ("polar_iou_loss", "polar_encode")

# Most consumer GPUs run float64 at 1/64 of the float32 rate. docs/triton.md gives the reason for each group.
FLOAT64_KERNELS = {
    "fill rule": {"rasterize_dense_kernel", "outline_rle_kernel", "semantic_targets_kernel"},
    "assignment": {"init_assignment_kernel", "assign_locations_kernel", "assign_unmatched_kernel"},
    "polar encoder": {"build_polar_tables_kernel", "polar_encode_kernel", "polar_targets_kernel"},
    "IoU": {"mask_iou_kernel", "suppression_matrix_kernel"},
    "decoding": {"decode_contours_kernel", "decode_boxes_kernel"},
    "boxes": {"condinst_losses_forward_kernel"},
    "loss reduction": {"reduce_loss_terms_kernel", "polar_iou_loss_reduce_kernel"},
}
FLOAT64_KERNEL_NAMES = set().union(*FLOAT64_KERNELS.values())


def assert_no_spills(reports):
    spills = [
        f"{report.local_bytes} bytes on {report.target}: {report.launch}"
        for report in reports
        if report.target in SPILL_FREE_TARGETS and report.local_bytes
    ]
    assert not spills, "spills or local arrays:\n" + "\n".join(spills)


def has_float64_instructions(ptx):
    return bool(re.search(r"\b(add|sub|mul|fma|div|rcp|sqrt|min|max|setp|cvt)\.\S*f64", ptx))


def find_kernels():
    """Return the (module, name) of each Triton function under kernels/ that no Triton function calls."""
    package = import_module("cpseg_fast.kernels")
    modules = [
        import_module(info.name) for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    functions = {
        value.fn
        for module in modules
        for value in vars(module).values()
        if isinstance(value, KernelInterface)
    }
    references = (
        function.__globals__.get(name) for function in functions for name in function.__code__.co_names
    )
    callees = {value.fn for value in references if isinstance(value, KernelInterface)}
    return {(function.__module__, function.__name__) for function in functions - callees}


def find_launch(example_name, kernel_name):
    return next(launch for launch in record_example(example_name) if launch.name == kernel_name)


def test_every_kernel_has_an_example():
    """A kernel that is missing needs an example in tests/gpu/triton_examples/."""
    launched = {(launch.module, launch.name) for name in EXAMPLES for launch in record_example(name)}
    assert launched == find_kernels()


def test_kernel_names_are_unique_and_end_in_kernel():
    names = [name for _, name in find_kernels()]
    assert len(names) == len(set(names))
    assert [name for name in names if not name.endswith("_kernel")] == []
    assert FLOAT64_KERNEL_NAMES.issubset(names)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(
            name, target, marks=() if target == "sm_90" or name in AMD_QUICK_EXAMPLES else pytest.mark.deep
        )
        for name in EXAMPLES
        for target in ("sm_90", "gfx942")
    ],
)
def test_example_compiles(name, target):
    assert_no_spills(compile_examples([name], [target]))


@pytest.mark.parametrize("name", EXAMPLES)
def test_only_listed_kernels_use_float64(name):
    names = {
        report.launch.name for report in compile_examples([name]) if has_float64_instructions(report.ptx)
    }
    assert names <= FLOAT64_KERNEL_NAMES


@pytest.mark.parametrize("name", ["polar_encode", "polar_targets"])
def test_polar_edge_loop_has_no_float64(name):
    """The loop is the only basic block with an approximate float32 division."""
    (report,) = compile_launches([find_launch(name, f"{name}_kernel")])
    blocks = re.split(r"^(?:\$L__BB\w+|// %bb\.\d+):", report.ptx, flags=re.MULTILINE)
    (loop,) = (block for block in blocks if "div.full.f32" in block)
    assert has_float64_instructions(report.ptx)
    assert not has_float64_instructions(loop)


@pytest.mark.parametrize("kernel_name", ["init_assignment_kernel", "assign_locations_kernel"])
def test_assignment_has_no_fused_multiply_add(kernel_name):
    (report,) = compile_launches([find_launch("polar_targets", kernel_name)])
    assert not has_fusable_arithmetic(report.ptx)


def test_spill_is_detected():
    launch = find_launch("polar_targets", "polar_targets_kernel")
    limited = replace(launch, arguments=launch.arguments | {"maxnreg": 24})
    with pytest.raises(AssertionError, match="spills"):
        assert_no_spills(compile_launches([limited]))


@pytest.mark.deep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXAMPLES)
def test_variants_compile(name, target):
    """Compiles all cases for the spill-free targets and the first for the others, also with integers of 1."""
    launches = record_example(name, all_cases=target in SPILL_FREE_TARGETS)
    launches = deduplicate_launches(launches + [launch.replace_integers(1) for launch in launches])
    assert_no_spills(compile_launches(launches, [target]))
