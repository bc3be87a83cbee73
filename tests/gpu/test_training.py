"""Every model in the real training loop, in mixed precision, and CUDA graphs against eager steps."""

import math
from importlib import import_module
from unittest import mock

import pytest
import torch

import cpseg_fast
from cpseg_fast._dispatch import backends
from cpseg_fast.data.batches import PackedBatches
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training import graphs
from cpseg_fast.engine.training.step import TrainingStep
from tests.gpu import emulation
from tests.gpu.sync_checks import count_syncs
from tests.gpu.training_setup import (
    MODELS,
    TINY_NETWORK,
    create_config,
    create_dataset,
    create_model_and_optimizer,
)

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# A GPU trains its default network.
NETWORK = {"pretrained": False, "batch_size": 2, "workers": 2} if GPU else TINY_NETWORK

pytestmark = pytest.mark.deep
requires_gpu = pytest.mark.skipif(not GPU, reason="needs a CUDA device")


@pytest.fixture(params=["triton", "cuda"])
def gpu_backend(request, monkeypatch):
    """Select the backend by environment variable, which does not affect the data loader's CPU tensors."""
    if request.param == "cuda" and not GPU:
        emulation.install(monkeypatch)
        # The emulation skips a test at its first Triton kernel, but every model needs some.
        monkeypatch.setitem(backends._kernels, "triton", import_module("cpseg_fast.kernels.backend"))
    monkeypatch.setenv("CPSEG_BACKEND", request.param)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("shapes")


@pytest.fixture(scope="module")
def dataset(data_directory):
    return create_dataset(data_directory)


@pytest.fixture
def train_shapes(dataset, data_directory, tmp_path):
    return lambda **settings: train(data_directory, data_directory / "train.json", tmp_path, **settings)


@pytest.fixture
def replays(monkeypatch):
    """A list that gets one entry for each replay of a training step."""
    calls, run = [], graphs.CapturedStep.run
    monkeypatch.setattr(graphs.CapturedStep, "run", lambda *args: calls.append(None) or run(*args))
    return calls


@requires_gpu
@pytest.mark.parametrize(
    ("optimizer_name", "precision"), [("muon", "bfloat16"), ("muon", "float16"), ("sgd", "float32")]
)
@pytest.mark.parametrize("model_name", MODELS)
def test_graphs_match_eager_training(dataset, replays, model_name, optimizer_name, precision):
    config = create_config(dataset, model=model_name, optimizer=optimizer_name, precision=precision)
    sources = [PackedBatches(dataset, create_config(dataset, crop=crop)) for crop in (32, 64)]
    batches = [sources[index % 2][index] for index in range(16)]
    graphed = graphs.GraphedTrainingStep(*create_model_and_optimizer(config, DEVICE), graphs.GraphRecorder())
    eager = TrainingStep(*create_model_and_optimizer(config, DEVICE))
    actual, expected = (
        torch.stack([step.run(batch, 1e-4 * (1 + index)) for index, batch in enumerate(batches)])
        for step in (graphed, eager)
    )
    assert graphed.fallback_reason is None and len(graphed.graphs) >= 2 and len(replays) == len(batches)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.01)
    weights = [
        torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        for model in (graphed.network, eager.network, create_model_and_optimizer(config, DEVICE)[0])
    ]
    assert (weights[0] - weights[1]).norm() < 0.5 * (weights[1] - weights[2]).norm()

    pinned = batches[0]._replace(buffer=batches[0].buffer.pin_memory())
    assert count_syncs(lambda: graphed.run(pinned, 1e-4)) == 0


@requires_gpu
def test_failed_capture_falls_back(dataset, capsys):
    config = create_config(dataset)
    model, optimizer = create_model_and_optimizer(config, DEVICE)
    model.register_forward_pre_hook(lambda _, args: print(args[0].images.sum().item()))
    step, batch = (
        graphs.GraphedTrainingStep(model, optimizer, graphs.GraphRecorder()),
        PackedBatches(dataset, config)[0],
    )
    losses = [step.run(batch, 1e-3).sum().item() for _ in range(5)]
    assert capsys.readouterr().err.count("without CUDA graphs") == 1 and losses[-1] < losses[0]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(1, device=DEVICE) < 1  # raises if the generator is still in capture mode


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
def test_unpacking_on_gpu_matches_cpu(dataset, dtype):
    source = PackedBatches(dataset, create_config(dataset))
    samples = [sample._replace(pixels=sample.pixels.to(dtype)) for sample in source.draw_samples(0)]
    with mock.patch.object(source, "draw_samples", return_value=samples):
        batch = source[0]
    assert batch.shape.pixel_dtype == dtype
    torch.testing.assert_close(batch.to(DEVICE).unpack().images.cpu(), batch.unpack().images)


@requires_gpu
def test_resume_continues_with_graphs(train_shapes, replays):
    settings = {"recipe": "small", "workers": 2}
    first_loss = train_shapes(steps=40, **settings).read_log()[0]["loss"]
    last_entry = train_shapes(steps=80, resume=True, **settings).read_log()[-1]
    assert last_entry["step"] == len(replays) == 80 and last_entry["loss"] < first_loss


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_name", MODELS)
def test_trains_and_predicts(gpu_backend, train_shapes, dataset, replays, model_name, precision):
    settings = {"steps": 4, "score_threshold": 0.0, "max_detections": 3, **NETWORK}
    run = train_shapes(model=model_name, precision=precision, **settings)
    last_entry = run.read_log()[-1]
    assert last_entry["step"] == 4 and 0 < last_entry["loss"] < math.inf
    assert len(replays) == (4 if GPU else 0)
    prediction = cpseg_fast.load(run.directory).predict(dataset.paths[0])
    assert prediction.masks.decode().shape == (len(prediction), 64, 64) and prediction.scores.isfinite().all()
