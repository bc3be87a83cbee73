"""The properties that let a CUDA graph replay a training step, checked without a GPU."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import cpseg_fast
from cpseg_fast._dispatch.torch_internals import apply_foreach
from cpseg_fast.data import buckets
from cpseg_fast.data.batches import Batches, PackedBatches
from cpseg_fast.engine.training.step import TrainingStep
from cpseg_fast.models.batch import exclude_from_batch_norm
from tests.gpu.launch_counter import GPU, count_launches
from tests.gpu.training_setup import (
    MODELS,
    TINY_NETWORK,
    create_config,
    create_dataset,
    create_model_and_optimizer,
    get_training_state,
)

OPTIMIZERS = ["muon", "adamw", "sgd"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """Interpreted kernels take time for each padding object."""
    if not GPU:
        monkeypatch.setattr(buckets, "MIN_OBJECT_CAPACITY", 4)


class RejectUploads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), (
            "a host-to-device copy"
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("model_name", "optimizer_name", "precision"),
    [
        ("contour", "muon", "float16"),
        ("polarmask", "sgd", "float16"),
        pytest.param("condinst", "adamw", "bfloat16", marks=pytest.mark.deep),
        pytest.param("extremenet", "muon", "bfloat16", marks=pytest.mark.deep),
    ],
)
def test_step_has_no_host_transfer(dataset, model_name, optimizer_name, precision):
    device = torch.device("cuda" if GPU else "cpu")
    config = create_config(
        dataset, model=model_name, optimizer=optimizer_name, precision=precision, **TINY_NETWORK
    )
    step = TrainingStep(*create_model_and_optimizer(config, device))
    batch = PackedBatches(dataset, config)[0].to(device)
    with cpseg_fast.use_backend("triton"):
        step.compute(batch)
        # Ops validate index ranges on the host only for CPU tensors.
        with mock.patch.object(torch.Tensor, "is_cpu", False), RejectUploads(), count_launches() as counts:
            step.compute(batch)
    assert any("_fused_" in name for name in counts.launches)
    assert counts.syncs == []


@pytest.mark.parametrize("has_objects", [True, False])
@pytest.mark.parametrize(
    "settings", [*({"model": name} for name in MODELS), {"model": "contour", "dice_weight": 0.5}], ids=str
)
@pytest.mark.parametrize("backend_name", ["cpu", pytest.param("triton", marks=pytest.mark.deep)])
def test_padding_changes_no_loss_gradient_or_statistic(dataset, backend_name, settings, has_objects):
    device = torch.device("cuda" if GPU and backend_name == "triton" else "cpu")
    config = create_config(dataset, **settings, **TINY_NETWORK)
    float_batches, packed_batches = Batches(dataset, config), PackedBatches(dataset, config)
    if not has_objects:
        float_batches.augmenter.boxes = packed_batches.augmenter.boxes = 0 * float_batches.augmenter.boxes - 1
    padded = packed_batches[0].to(device).unpack()
    # The refiner's noise is a hash of the images, so both batches need the same rounding.
    unpadded = float_batches[0].to(device)
    torch.testing.assert_close(padded.images, unpadded.images)
    unpadded = unpadded._replace(images=padded.images)
    assert bool(len(unpadded.labels)) == has_objects and padded.padding.any()

    results = []
    for batch in (padded, unpadded):
        model, _ = create_model_and_optimizer(config, device)
        with cpseg_fast.use_backend(backend_name), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            losses = model(batch)
            sum(losses.values()).backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        results.append({"losses": losses, "gradients": gradients, "state": model.state_dict()})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_batch_norm_ignores_padding_samples():
    layers, x = [torch.nn.BatchNorm2d(3) for _ in range(2)], torch.randn(5, 3, 4, 4, requires_grad=True)
    padding, grad_output = torch.tensor([False, True, False, False, True]), torch.randn(3, 3, 4, 4)
    with exclude_from_batch_norm(layers[0], padding):
        actual = layers[0](x)[~padding]
    expected = layers[1](x[~padding])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad_output) for y in (actual, expected)))
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict())
    torch.testing.assert_close(layers[0](x), layers[1](x))


def create_optimizer_inputs(dataset, *, capturable, **settings):
    """Return a model, its optimizer, and a loss whose gradients do not depend on the parameters."""
    device = torch.device("cuda" if GPU and capturable else "cpu")
    config = create_config(dataset, **settings, **TINY_NETWORK)
    model, optimizer = create_model_and_optimizer(config, device, capturable=capturable)

    def compute_loss():
        return sum((p * (1e-3 * torch.randn(p.shape)).to(device)).sum() for p in model.parameters())

    return model, optimizer, compute_loss


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_capturable_optimizer_matches_plain_optimizer(dataset, optimizer_name):
    states = []
    for capturable in (True, False):
        model, optimizer, compute_loss = create_optimizer_inputs(
            dataset, capturable=capturable, optimizer=optimizer_name
        )
        for learning_rate in (0.1, 0.3, 0.2):
            optimizer.update(compute_loss(), learning_rate)
        states.append(get_training_state(model, optimizer))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_overflow_skips_capturable_update(dataset, optimizer_name):
    model, optimizer, compute_loss = create_optimizer_inputs(
        dataset, capturable=True, optimizer=optimizer_name, precision="float16"
    )
    optimizer.update(compute_loss(), 0.1)
    expected = {name: tensor.clone() for name, tensor in get_training_state(model, optimizer).items()}
    optimizer.update(compute_loss() * torch.inf, 0.1)
    expected |= {"scale": expected["scale"] / 2, "_growth_tracker": torch.tensor(0)}
    torch.testing.assert_close(get_training_state(model, optimizer), expected, rtol=0, atol=0)


def test_nan_in_muon_gradient_does_not_reach_adamw(dataset):
    model, optimizer, compute_loss = create_optimizer_inputs(dataset, capturable=False, precision="float16")
    optimizer.update(compute_loss() + next(model.pyramid.parameters()).sum() * torch.nan, 0.1)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_foreach_fallback(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_lerp")
    results = apply_foreach("lerp", [torch.zeros(1), torch.ones(1)], [torch.ones(1), torch.zeros(1)], 0.25)
    assert [result.item() for result in results] == [0.25, 0.75]
