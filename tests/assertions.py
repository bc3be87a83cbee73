"""Assertions and marks that several test files share."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

from cpseg_fast._dispatch.backends import BACKENDS
from tests.gpu.sync_checks import OpCallRecorder, assert_no_host_sync, collect_tensors

# For properties that the reference backend does not guarantee, such as traceability.
parametrize_kernel_backends = pytest.mark.parametrize("backend", BACKENDS[1:], indirect=True)


def assert_same_rle(actual, expected):
    assert actual.size == expected.size
    assert torch.equal(actual.starts.cpu(), expected.starts.cpu())
    assert torch.equal(actual.bounds.cpu(), expected.bounds.cpu())


def assert_traceable(function, *args):
    """The ops in `function` pass opcheck without a host sync, and it compiles to one equivalent graph."""
    with OpCallRecorder() as recorder:
        expected = function(*args)
    assert recorder.calls
    assert_no_host_sync(function, *args)
    assert_double_backward_raises(function, *args)
    assert_supports_torch_func(function, *args)
    for op, op_args in recorder.calls:
        torch.library.opcheck(op, op_args)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(*args), expected)


def assert_double_backward_raises(function, *args):
    """Differentiating a gradient penalty raises, instead of treating the gradient as a constant."""
    loss = sum(tensor.sum() for tensor in collect_tensors(function(*args)) if tensor.requires_grad)
    if isinstance(loss, torch.Tensor):
        leaves = [tensor for tensor in collect_tensors(args) if tensor.requires_grad]
        penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, leaves, create_graph=True))
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss + penalty, leaves)


def assert_supports_torch_func(function, *args):
    """`torch.func.grad` equals autograd, and forward mode raises instead of returning zeros."""
    for index, argument in enumerate(args):
        if not (isinstance(argument, torch.Tensor) and argument.requires_grad):
            continue

        def compute_loss(value, index=index):
            outputs = collect_tensors(function(*args[:index], value, *args[index + 1 :]))
            return sum(tensor.sum() for tensor in outputs if tensor.is_floating_point())

        primal, tangent = argument.detach(), torch.ones_like(argument)
        (expected,) = torch.autograd.grad(compute_loss(argument), argument)
        torch.testing.assert_close(torch.func.grad(compute_loss)(primal), expected, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            torch.func.jvp(compute_loss, (primal,), (tangent,))
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
            compute_loss(forward_ad.make_dual(primal, tangent))


def measure_peak_megabytes(setup, code):
    """Run the source strings `setup` and `code` in a new process; return the peak RSS increase of `code`."""
    script = f"""
import re, torch, cpseg_fast
def read_kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
{textwrap.dedent(setup)}
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")
initial_kilobytes = read_kilobytes("VmRSS")
{textwrap.dedent(code)}
print((read_kilobytes("VmHWM") - initial_kilobytes) / 1024)
"""
    root = Path(__file__).parents[1]
    return float(
        subprocess.run([sys.executable, "-c", script], cwd=root, check=True, stdout=subprocess.PIPE).stdout
    )
