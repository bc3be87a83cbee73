import pytest
import torch

from benchmarks.mask_heads import (
    compute_dice_loss_with_baddbmm,
    is_close,
    make_baddbmm_baselines,
    make_head_inputs,
    split_together,
)
from cpseg_fast import dynamic_mask_dice_loss


@pytest.mark.parametrize(
    ("count", "size", "goal"), [(4, (32, 32), None), (100, (96, 160), 10), (1000, (96, 160), None)]
)
def test_dynamic_mask_dice_loss(run_benchmark, workloads, device, count, size, goal):
    features, params, *instance_inputs = make_head_inputs(count, size, device)
    leaves = features.requires_grad_(), params.requires_grad_()
    targets = workloads.make_instance_logits(1 + count // 9, (2 * size[0], 2 * size[1])) > 0
    target_index = torch.arange(count, device=device) // 9

    def run_candidate():
        return torch.autograd.grad(
            dynamic_mask_dice_loss(*leaves, *instance_inputs, targets, target_index).sum(), leaves
        )

    def run_baseline(chunk_size):
        grads = []
        for *chunk_inputs, index in split_together(chunk_size, params, *instance_inputs, target_index):
            loss = compute_dice_loss_with_baddbmm(features, *chunk_inputs, targets, index)
            grads.append(torch.autograd.grad(loss, (features, chunk_inputs[0])))
        return sum(pair[0] for pair in grads), torch.cat([pair[1] for pair in grads])

    run_benchmark(
        "dynamic_mask_dice_loss",
        f"{count:,} instances, {size[0]}x{size[1]}, with backward",
        run_candidate,
        make_baddbmm_baselines(run_baseline, count, device),
        matches=lambda actual, expected: all(map(is_close, actual, expected)),
        goal=goal,
        reference=count <= 100,
    )
