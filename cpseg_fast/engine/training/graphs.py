"""Training steps as CUDA graph replays: one graph for each batch shape, verified against an eager step."""

import gc
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from cpseg_fast.data.packing import BatchShape, PackedBatch
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.engine.training.snapshot import StateSnapshot, find_mismatch
from cpseg_fast.engine.training.step import TrainingStep
from cpseg_fast.models.batch import Batch

MAX_GRAPHS = 32  # batches of any further shape run eagerly

type DeviceFunction = Callable[[], Tensor]


class GraphRecorder:
    """Captures graphs on the current device. They share a memory pool, so they must not run concurrently."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, function: DeviceFunction) -> Tensor:
        """Run `function` on the capture stream, which compiles its kernels and creates its workspaces."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                return function()
        finally:
            self.stream.synchronize()

    def capture(self, function: DeviceFunction) -> DeviceFunction:
        """Record `function` without running it. The result replays it and returns a copy of its output."""
        gc.collect()  # destroying an unreachable graph during a capture would invalidate the capture
        graph, debug_mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        with (
            torch.cuda.stream(self.stream),  # restores the current stream even if ending the capture raises
            # thread_local: other threads of the process may keep calling CUDA.
            torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
            warnings.catch_warnings(),
        ):
            # A synchronization then raises before it reaches CUDA, and the capture can end cleanly.
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            try:
                output = function()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        return partial(_replay_graph, graph, output)


def _replay_graph(graph: torch.cuda.CUDAGraph, output: Tensor) -> Tensor:
    graph.replay()
    return output.clone()  # the next replay of any graph in the pool may overwrite `output`


class CapturedStep(NamedTuple):
    """A graph and the device buffer from which it reads its batch."""

    input_buffer: Tensor
    replay: DeviceFunction

    def run(self, batch: PackedBatch) -> Tensor:
        """Copy `batch` to the device, replay the graph and return the loss terms."""
        self.input_buffer.copy_(batch.buffer, non_blocking=True)
        return self.replay()


class GraphedTrainingStep(TrainingStep):
    """Replays a graph for each packed batch. After a failed capture or check, every step runs eagerly."""

    def __init__(self, network: nn.Module, optimizer: Optimizer, recorder: GraphRecorder) -> None:
        super().__init__(network, optimizer)
        self.recorder = recorder
        self.graphs: dict[BatchShape, CapturedStep] = {}
        self.fallback_reason: str | None = None

    def run(self, batch: Batch | PackedBatch, learning_rate: float) -> Tensor:
        if not isinstance(batch, PackedBatch) or self.fallback_reason:
            return super().run(batch, learning_rate)
        if batch.shape in self.graphs:
            self.optimizer.set_learning_rate(learning_rate)
            return self.graphs[batch.shape].run(batch)
        if len(self.graphs) < MAX_GRAPHS:
            snapshot = StateSnapshot(self.network, self.optimizer)
            try:
                return self._capture_and_run(batch, learning_rate, snapshot)
            except RuntimeError as error:  # an error that is unrelated to graphs recurs in the eager step
                self.fallback_reason = str(error).strip().partition("\n")[0] or repr(error)
            tqdm.write(f"Training continues without CUDA graphs: {self.fallback_reason}", sys.stderr)
            self.graphs.clear()
            self.optimizer.discard_update()
            snapshot.restore()
        return super().run(batch, learning_rate)

    def _capture_and_run(self, batch: PackedBatch, learning_rate: float, snapshot: StateSnapshot) -> Tensor:
        """Run the step eagerly, undo it, and repeat it as the first replay of a new graph."""
        device = self.optimizer.device
        self.optimizer.set_learning_rate(learning_rate)
        expected = snapshot.measure_step(self.recorder.warm_up(partial(self.compute, batch.to(device))))
        snapshot.restore()

        # The capture sees neither the batch nor the learning rate, so freezing either fails the check.
        input_buffer = torch.zeros_like(batch.buffer, device=device)
        self.optimizer.set_learning_rate(0.0)
        replay = self.recorder.capture(partial(self.compute, PackedBatch(batch.shape, input_buffer)))
        graph = CapturedStep(input_buffer, replay)
        self.optimizer.set_learning_rate(learning_rate)
        losses = graph.run(batch)
        if mismatch := find_mismatch(snapshot.measure_step(losses), expected):
            raise RuntimeError(f"the first replay differs from an eager step: {mismatch}")
        self.graphs[batch.shape] = graph
        return losses
