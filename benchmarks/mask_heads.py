"""CondInst's inputs, and its mask head as batched matrix products."""

import torch
import torch.nn.functional as F

# Instances per batched product on a CPU, small enough that the activations stay in the cache.
CHUNK_SIZE = 8


def make_head_inputs(count, size, device):
    """Return features, params, locations, scales and image_index for one image."""
    return (
        torch.randn(1, 8, *size, device=device),
        torch.randn(count, 169, device=device) / 3,
        torch.rand(count, 2, device=device) * 8 * torch.tensor(size[::-1], device=device),
        64.0 * 2 ** torch.randint(5, (count,), device=device),
        torch.zeros(count, dtype=torch.int64, device=device),
    )


def compute_logits_with_baddbmm(features, params, locations, scales, image_index):
    y, x = (torch.arange(4.0, 8 * side, 8, device=features.device) for side in features.shape[2:])
    cells = torch.stack(torch.meshgrid(x, y, indexing="xy")).flatten(1)
    relative = (locations[:, :, None] - cells).div_(scales[:, None, None])
    inputs = torch.cat([relative, features.flatten(2).expand(len(image_index), -1, -1)], 1)
    w1, w2, w3, b1, b2, b3 = params[..., None].split([80, 64, 8, 8, 8, 1], 1)
    hidden = torch.baddbmm(b1, w1.view(-1, 8, 10), inputs).relu_()
    hidden = torch.baddbmm(b2, w2.view(-1, 8, 8), hidden).relu_()
    return torch.baddbmm(b3, w3.view(-1, 1, 8), hidden).view(-1, *features.shape[2:])


def compute_dice_loss_with_baddbmm(features, params, locations, scales, image_index, targets, target_index):
    logits = compute_logits_with_baddbmm(features, params, locations, scales, image_index)
    p = F.interpolate(logits[:, None], scale_factor=2, mode="bilinear").sigmoid_().flatten(1)
    t = targets[target_index].flatten(1).float()
    return (1 - 2 * (p * t).sum(1) / (p.square().sum(1) + t.sum(1) + 1e-5)).sum()


def make_baddbmm_baselines(function, count, device):
    """Return baselines that call `function(chunk_size)`. On a CPU, 1,000 at once would take gigabytes."""
    baselines = (
        {f"torch.baddbmm, {CHUNK_SIZE} at a time": lambda: function(CHUNK_SIZE)}
        if count > CHUNK_SIZE and device == "cpu"
        else {}
    )
    return baselines | ({"torch.baddbmm": lambda: function(count)} if count <= 100 or device != "cpu" else {})


def split_together(chunk_size, *tensors):
    return zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True)


def is_close(actual, expected, tolerance=1e-3):
    return bool((actual - expected).norm() <= tolerance * expected.norm())
