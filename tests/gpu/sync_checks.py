"""Checks for host synchronization. `assert_traceable` applies them to every registered op."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cpseg_fast._dispatch import backends
from cpseg_fast._dispatch.cuda_kernels import CudaKernels


def assert_no_host_sync(function, *args):
    """Neither `function` nor its backward pass synchronizes the host with the device."""

    def run_step():
        inputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args)
        outputs = collect_tensors(function(*inputs))
        losses = [tensor.sum() for tensor in outputs if tensor.requires_grad]
        leaves = [tensor for tensor in collect_tensors(inputs) if tensor.requires_grad]
        return [tensor.detach() for tensor in outputs] + list(
            torch.autograd.grad(losses, leaves) if losses else ()
        )

    with OpCallRecorder() as recorder:
        expected = run_step()
    for op, op_args in recorder.calls:
        if op_args[-1] != "cpu":
            assert_runs_on_meta_tensors(op, op_args)
    if expected[0].is_cuda:
        assert count_syncs(run_step) == 0
        assert_graph_replay_matches(run_step, expected)


def collect_tensors(tree):
    return [tensor for tensor in tree_leaves(tree) if isinstance(tensor, torch.Tensor)]


class OpCallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cpseg_fast":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


class UploadGuard(TorchFunctionMode):
    """Fails on a host-to-device copy, which synchronizes when its source is pageable memory."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), "uploads host data"
        assert not any(tensor.is_cpu and tensor.dim() for tensor in collect_tensors(args)), (
            "uses a host tensor"
        )
        return function(*args, **(kwargs or {}))


@contextmanager
def disable_kernel_launches():
    from tests.gpu.triton_compiler import (
        record_launches,  # imports Triton, so TRITON_INTERPRET must be set first
    )

    cuda = CudaKernels(mock.Mock())
    cuda._get_stream = lambda device: 0
    with mock.patch.dict(backends._kernels, cuda=cuda), record_launches(run=False):
        yield


def assert_runs_on_meta_tensors(op, args):
    """Run the op's host code without kernels on meta tensors, where reading a value raises."""
    args = tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), args)
    dispatch_keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    with disable_kernel_launches():
        op.redispatch(dispatch_keys, *args)  # the first call may upload a cached table
        with UploadGuard():
            op.redispatch(dispatch_keys, *args)


def assert_graph_replay_matches(run_step, expected):
    """Capture fails on a synchronization, and a replay omits launches that went to another stream."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    with torch.cuda.graph(graph, stream=stream):
        outputs = run_step()
    for _ in range(2):
        for tensor in outputs:
            tensor.untyped_storage().fill_(0x7B)
        graph.replay()
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


def count_syncs(function):
    """Count the GPU synchronizations that torch reports during `function`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
