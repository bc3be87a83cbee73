import torch

import cpseg_fast
from tests.gpu.triton_examples.registry import FLOAT_DTYPES, example, make_ones


@example(dtype=FLOAT_DTYPES, target_dtype=(torch.bool, torch.int64), channels=(32, 100))
def prototype_mask_loss(dtype, target_dtype, channels):
    prototypes = make_ones(1, channels, 1, 1, dtype=dtype).requires_grad_()
    index, targets = make_ones(1).long() - 1, make_ones(1, 1, 1, dtype=target_dtype)
    cpseg_fast.prototype_mask_loss(
        prototypes, make_ones(1, channels, dtype=dtype), make_ones(1, 4), index, targets, index
    ).backward()
