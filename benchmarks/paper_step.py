"""The fraction of a training step that labels and losses take, in the contour paper's recipe.

python -m benchmarks.paper_step
"""

import statistics

import torch

from benchmarks.timing import Call, make_synchronous, time_call
from benchmarks.workloads import IMAGE_SIZE, Workloads
from cpseg_fast import Polygons
from cpseg_fast.config import Config
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.engine.training.recipes import get_default_precision
from cpseg_fast.models import Batch, build_model

CLASS_COUNT = 80
OBJECT_COUNT = 30  # per batch; COCO has about seven objects per image


def make_step_functions(workloads: Workloads) -> tuple[Config, Call, Call]:
    """Return the configuration, the labels and losses with their backward pass, and the whole eager step."""
    device = torch.device(workloads.device)
    config = Config(pretrained=False, precision=get_default_precision(device))
    polygons = Polygons.from_coco(workloads.make_segmentations(OBJECT_COUNT))
    images = torch.randn(config.batch_size, 3, *IMAGE_SIZE).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(CLASS_COUNT, (OBJECT_COUNT,))
    image_index = torch.randint(config.batch_size, (OBJECT_COUNT,))
    batch = Batch(images, polygons, labels, image_index, labels < 0).to(device)
    model = build_model(config, CLASS_COUNT).move_to_device(device)
    optimizer = Optimizer(model, config, device)

    with torch.no_grad(), torch.autocast(device.type, getattr(torch, config.precision)):
        outputs = model.outputs(batch.images)
    leaves = [outputs.classes, outputs.quality, outputs.features, outputs.map]
    for leaf in leaves:
        leaf.requires_grad_()

    def run_losses() -> None:
        torch.autograd.grad(sum(model.loss(outputs, batch).values()), leaves)

    def run_step() -> None:
        optimizer.update(sum(model(batch).values()), 0.0)

    return config, run_losses, run_step


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config, *functions = make_step_functions(Workloads(0, None, device))
    loss_ms, step_ms = (
        1e3 * statistics.median([time_call(make_synchronous(function, device)) for _ in range(4)][1:])
        for function in functions
    )
    print(f"{config.format_summary()}, on {device}")
    print(f"labels and losses with backward: {loss_ms:,.1f} ms of {step_ms:,.0f}, or {loss_ms / step_ms:.2%}")


if __name__ == "__main__":
    main()
