import pytest
import torch

from benchmarks.mask_heads import (
    compute_logits_with_baddbmm,
    is_close,
    make_baddbmm_baselines,
    make_head_inputs,
    split_together,
)
from cpseg_fast import dynamic_mask_head


@pytest.mark.parametrize(
    ("count", "size", "goal"), [(4, (32, 32), None), (100, (96, 160), 6), (1000, (96, 160), None)]
)
def test_dynamic_mask_head(run_benchmark, workloads, device, count, size, goal):
    features, *instance_inputs = make_head_inputs(count, size, device)

    def run_baseline(chunk_size):
        parts = [
            compute_logits_with_baddbmm(features, *chunk_inputs)
            for chunk_inputs in split_together(chunk_size, *instance_inputs)
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    run_benchmark(
        "dynamic_mask_head",
        f"{count:,} instances, {size[0]}x{size[1]}",
        lambda: dynamic_mask_head(features, *instance_inputs),
        make_baddbmm_baselines(run_baseline, count, device),
        matches=is_close,
        goal=goal,
        min_bytes=features.nbytes + 4 * count * size[0] * size[1],
        reference=count <= 100,
    )
