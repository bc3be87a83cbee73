"""Outputs larger than 32 MB are allocated by NumPy, and must behave like any other tensor."""

import pytest
import torch

from cpseg_fast import dynamic_mask_head, polar_iou_loss
from tests.ops.mask_heads import make_head_inputs


@pytest.mark.parametrize("wrap", [lambda op: op, torch.compile(backend="aot_eager", fullgraph=True)])
def test_large_output_matches_small_output_and_supports_in_place_ops(wrap):
    arguments = make_head_inputs(140, (256, 256), channels=1)
    params = arguments["params"].requires_grad_()
    masks = wrap(dynamic_mask_head)(**arguments).sigmoid_()
    assert masks.nbytes > 32 << 20
    last_instances = {
        name: tensor if name == "features" else tensor[-2:] for name, tensor in arguments.items()
    }
    expected = dynamic_mask_head(**last_instances).sigmoid()
    torch.testing.assert_close(masks[-2:], expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(tensor.sum(), params) for tensor in (masks[-2:], expected))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_gradients_accumulate(dtype):
    pred = torch.ones(1 << 19, 36, dtype=dtype, requires_grad=True)
    for _ in range(2):
        polar_iou_loss(pred, torch.full(pred.shape, 2.0), reduction="sum").backward()
    assert pred.grad.nbytes > 32 << 20
    torch.testing.assert_close(pred.grad, torch.full_like(pred, -2 / 36))
