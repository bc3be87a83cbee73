import torch
from torch import Tensor


def dynamic_mask_head(
    features: Tensor,
    params: Tensor,
    locations: Tensor,
    scales: Tensor,
    image_index: Tensor,
    *,
    stride: int = 8,
) -> Tensor:
    """Reference implementation of `cpseg_fast.dynamic_mask_head`, without argument validation."""
    output_dtype = torch.promote_types(features.dtype, params.dtype)
    dtype = torch.promote_types(output_dtype, torch.float32)
    _, channels, height, width = features.shape
    y, x = (torch.arange(side, device=features.device) * stride + stride // 2 for side in (height, width))
    cell_positions = torch.stack(torch.meshgrid(x, y, indexing="xy")).flatten(1)  # [2,hw]
    relative = (locations.to(dtype)[:, :, None] - cell_positions) / scales.to(dtype)[:, None, None]
    inputs = torch.cat([relative, features.to(dtype).flatten(2).index_select(0, image_index.long())], 1)

    w1, w2, w3, b1, b2, b3 = params.to(dtype).split([8 * (channels + 2), 64, 8, 8, 8, 1], 1)
    with torch.autocast(features.device.type, enabled=False):
        hidden = torch.baddbmm(b1[..., None], w1.unflatten(1, (8, -1)), inputs).relu()
        hidden = torch.baddbmm(b2[..., None], w2.unflatten(1, (8, 8)), hidden).relu()
        logits = torch.baddbmm(b3[..., None], w3[:, None], hidden)
    return logits.view(len(params), height, width).to(output_dtype)
