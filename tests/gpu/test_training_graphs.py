"""`GraphedTrainingStep` on a CPU, with test doubles for graph capture."""

from functools import partial

import pytest
import torch

from cpseg_fast.data.batches import PackedBatches
from cpseg_fast.engine.training import graphs
from cpseg_fast.engine.training.step import TrainingStep
from tests.gpu.training_setup import (
    TINY_NETWORK,
    create_config,
    create_dataset,
    create_model_and_optimizer,
    get_training_state,
)

LEARNING_RATES = [0.01, 0.02, 0.005, 0.03, 0.01, 0.02]


class FakeRecorder:
    """A replay calls the captured function, which reads the same input buffer as a graph would."""

    def __init__(self):
        self.capture_count = self.replay_count = 0

    def warm_up(self, function):
        self.warm_up_function = function
        return function()

    def capture(self, function):
        self.capture_count += 1
        return partial(self.replay, function)

    def replay(self, function):
        self.replay_count += 1
        return function()


class StaleInputRecorder(FakeRecorder):
    """Replays the batch of the warm-up, but with the pixels that the input buffer had during capture."""

    def capture(self, function):
        self.warm_up_function.args[0].view_fields()["pixels"].copy_(function.args[0].view_fields()["pixels"])
        return super().capture(self.warm_up_function)


class ScaledLearningRateRecorder(FakeRecorder):
    """A `factor` of 0 is the learning rate during capture."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def replay(self, function):
        self.step.optimizer.set_learning_rate(self.factor * LEARNING_RATES[0])
        return super().replay(function)


class WrongGradientRecorder(FakeRecorder):
    def replay(self, function):
        with next(self.step.network.pyramid.parameters()).register_hook(torch.neg):
            return super().replay(function)


class FailingRecorder(FakeRecorder):
    """The second capture raises after the gradients have been unscaled."""

    def capture(self, function):
        if self.capture_count == 1:
            with self.step.optimizer.optimizers[-1].register_step_pre_hook(self.raise_error):
                self.warm_up_function()
        return super().capture(function)

    def raise_error(self, *args):
        raise RuntimeError(
            "operation not permitted when stream is capturing\nCompile with TORCH_USE_CUDA_DSA"
        )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return create_dataset(tmp_path_factory.mktemp("shapes"))


def assert_matches_eager_training(dataset, recorder, **settings):
    """Train on batches that alternate between two shapes, and return the graphed step."""
    configs = [create_config(dataset, **TINY_NETWORK | settings | {"crop": crop}) for crop in (32, 64)]
    sources = [PackedBatches(dataset, config) for config in configs]
    batches = [sources[index % 2][index] for index in range(len(LEARNING_RATES))]
    assert len({batch.shape for batch in batches}) == 2
    recorder.step = graphs.GraphedTrainingStep(*create_model_and_optimizer(configs[0]), recorder)
    results = []
    for step in (recorder.step, TrainingStep(*create_model_and_optimizer(configs[0]))):
        losses = list(map(step.run, batches, LEARNING_RATES))
        results.append((losses, get_training_state(step.network, step.optimizer)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return recorder.step


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd"}, {"precision": "float16"}], ids=str)
def test_each_shape_is_captured_once_without_changing_state(dataset, capsys, settings):
    recorder = FakeRecorder()
    assert_matches_eager_training(dataset, recorder, **settings)
    assert (recorder.capture_count, recorder.replay_count) == (2, len(LEARNING_RATES))
    assert capsys.readouterr().err == ""


def test_shapes_beyond_limit_run_eagerly(dataset, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    recorder = FakeRecorder()
    assert_matches_eager_training(dataset, recorder)
    assert (recorder.capture_count, recorder.replay_count) == (1, len(LEARNING_RATES) // 2)


@pytest.mark.parametrize(
    ("create_recorder", "settings", "reason"),
    [
        (StaleInputRecorder, {}, "the losses are"),
        (partial(ScaledLearningRateRecorder, 0), {}, "parameters changed by 0,"),
        (partial(ScaledLearningRateRecorder, 1.3), {}, "parameters changed by"),
        (WrongGradientRecorder, {}, "momentum changed by"),
        (FailingRecorder, {"precision": "float16"}, "operation not permitted"),
    ],
    ids=["stale input", "frozen learning rate", "wrong learning rate", "wrong gradient", "capture error"],
)
def test_faulty_graph_falls_back_with_one_message(dataset, capsys, create_recorder, settings, reason):
    recorder = create_recorder()
    step = assert_matches_eager_training(dataset, recorder, **settings)
    assert not step.graphs and recorder.replay_count == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "without CUDA graphs" in message and reason in message
