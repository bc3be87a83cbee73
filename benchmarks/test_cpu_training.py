"""Whole training steps on a CPU."""

import copy
import statistics
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.timing import time_call
from cpseg_fast.data.batches import Batches
from cpseg_fast.data.coco import read_coco
from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.allocator import retain_training_memory
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.engine.training.recipes import resolve_config
from cpseg_fast.engine.training.step import TrainingStep
from cpseg_fast.models import build_model

CPU = torch.device("cpu")
LEARNING_RATE = 1e-3


@pytest.fixture
def dataset(device, pytestconfig, tmp_path):
    if device != "cpu":
        pytest.skip("requires --device cpu")
    write_shapes(tmp_path, tmp_path / "train.json", 8, seed=pytestconfig.getoption("seed"))
    with retain_training_memory():
        yield read_coco(tmp_path, tmp_path / "train.json")


def make_model_and_batches(dataset, **settings):
    config = resolve_config(dataset, CPU, {"encoder": "", "batch_size": 8} | settings)
    model = build_model(config, len(dataset.classes)).move_to_device(CPU).train()
    return model, map(Batches(dataset, config).__getitem__, count())


def make_step_function(model, batches):
    step = TrainingStep(model, Optimizer(model, model.config, CPU))
    return lambda: step.run(next(batches), LEARNING_RATE)


def record_convolutions(model, run_step):
    """Return the layer, the input and an output gradient of each convolution in one step."""
    calls = []

    def record_call(layer, inputs, output):
        x = inputs[0].detach().requires_grad_(inputs[0].requires_grad)
        calls.append((layer, x, torch.randn_like(output)))

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    run_step()
    for hook in hooks:
        hook.remove()
    return calls


@pytest.mark.parametrize("goal", [0.75])
def test_step_against_its_convolutions(run_benchmark, dataset, goal):
    model, batches = make_model_and_batches(dataset, crop=96)
    run_step, precision = make_step_function(model, batches), model.config.precision
    calls = record_convolutions(model, run_step)

    def run_convolutions(convolve):
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            outputs = [convolve(layer, x) for layer, x, _ in calls]
        leaves = [leaf for layer, x, _ in calls for leaf in (x, *layer.parameters()) if leaf.requires_grad]
        torch.autograd.grad(outputs, leaves, [grad for *_, grad in calls])

    def convolve_with_pytorch(layer, x):
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)

    def make_note(row):
        shares = [
            time_call(lambda: run_convolutions(nn.Module.__call__)) / time_call(run_step) for _ in range(9)
        ]
        return f"the step's own convolution kernels take {statistics.median(shares):.0%} of it"

    run_benchmark(
        "training step",
        f"small recipe, 8 crops of 96, {precision}, with loading",
        run_step,
        {"its convolutions alone, in PyTorch": lambda: run_convolutions(convolve_with_pytorch)},
        matches=lambda losses, _: losses.isfinite().all(),
        goal=goal,
        reference=False,
        make_note=make_note,
    )


@pytest.mark.parametrize("goal", [3])
def test_resnet_step(run_benchmark, dataset, goal):
    """The weights are random, so the baseline meets none of the subnormals of pretrained ones."""
    model, batches = make_model_and_batches(dataset, backbone="resnet18", crop=128)
    batch, baseline_model = next(batches), copy.deepcopy(model)
    optimizer = Optimizer(baseline_model, model.config, CPU)
    optimizer.optimizers[-1].uses_cpu_kernel = False

    def run_baseline():
        losses = torch.stack(list(baseline_model(batch).values()))
        optimizer.update(losses.sum(), LEARNING_RATE)
        return losses.detach()

    run_benchmark(
        "training step",
        f"ResNet-18, 8 crops of 128, {model.config.precision}",
        make_step_function(model, (batch for _ in count())),
        {"PyTorch's convolutions and Muon": run_baseline},
        matches=lambda actual, expected: torch.allclose(actual, expected, rtol=1e-2),
        goal=goal,
        reference=False,
    )
