"""Inputs and assertions for CondInst's two ops."""

import torch
import torch.nn.functional as F


def make_head_inputs(count=3, size=(5, 7), channels=8, batch_size=2, device="cpu"):
    """Return the leading arguments of both ops, by name."""
    tensors = {
        "features": torch.randn(batch_size, channels, *size),
        "params": torch.randn(count, 8 * channels + 105) / 2,
        "locations": torch.rand(count, 2) * 8 * torch.tensor(size[::-1]),
        "scales": 64.0 * 2 ** torch.randint(3, (count,)),
        "image_index": torch.randint(max(batch_size, 1), (count,)),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def compute_logits_with_conv2d(features, params, locations, scales, image_index, stride=8):
    """Evaluate the mask head with `F.conv2d`, one instance at a time."""
    _, channels, height, width = features.shape
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    cells = torch.stack([x, y]) * stride + stride // 2
    masks = []
    for row, location, scale, image in zip(params, locations, scales, image_index, strict=True):
        w1, w2, w3, b1, b2, b3 = row.split([8 * channels + 16, 64, 8, 8, 8, 1])
        x = torch.cat([(location[:, None, None].double() - cells) / scale, features[image]])
        x = F.conv2d(x, w1.view(8, -1, 1, 1), b1).relu()
        x = F.conv2d(x, w2.view(8, 8, 1, 1), b2).relu()
        masks.append(F.conv2d(x, w3.view(1, 8, 1, 1), b3))
    return torch.cat(masks)


def convert_to_float64(arguments):
    arguments = {
        name: tensor.cpu() if torch.is_tensor(tensor) else tensor for name, tensor in arguments.items()
    }
    return arguments | {name: arguments[name].double() for name in ("features", "params")}


def compute_value_and_grads(function, arguments):
    leaves = {name: arguments[name].detach().requires_grad_() for name in ("features", "params")}
    value = function(**arguments | leaves)
    upstream = (torch.arange(value.numel()) % 7 / 4 - 0.5).view_as(value).to(value)  # exact in every dtype
    return [
        tensor.detach().cpu() for tensor in (value, *torch.autograd.grad(value, [*leaves.values()], upstream))
    ]


def assert_matches_oracle(function, oracle, arguments):
    """The value and gradients match the float64 `oracle` within their dtype's eps and 2e-5 of their range."""
    actual, expected = (
        compute_value_and_grads(function, arguments),
        compute_value_and_grads(oracle, convert_to_float64(arguments)),
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        finfo = torch.finfo(actual_tensor.dtype)
        tolerance = 2e-5 * expected_tensor.abs().max().item() + finfo.tiny * finfo.eps
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, rtol=finfo.eps, atol=tolerance)


def assert_bitwise_equal(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))
