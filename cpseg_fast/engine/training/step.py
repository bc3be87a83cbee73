"""One training step, executed eagerly."""

import torch
from torch import Tensor, nn

from cpseg_fast import _native
from cpseg_fast.data.packing import PackedBatch
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.models.batch import Batch
from cpseg_fast.models.cpu_convolution import use_training_convolutions


class TrainingStep:
    """Normalization, forward pass, losses, backward pass and parameter update.

    `network` maps a `Batch` to its named loss terms: a `Model`, or DistributedDataParallel around one.
    """

    def __init__(self, network: nn.Module, optimizer: Optimizer) -> None:
        self.network, self.optimizer = network, optimizer
        self.loss_names: list[str] = []
        if optimizer.device.type == "cpu":
            use_training_convolutions(network)

    def run(self, batch: Batch | PackedBatch, learning_rate: float) -> Tensor:
        """Train on a host `batch`. Return a new tensor of the loss terms, in the order of `loss_names`."""
        self.optimizer.set_learning_rate(learning_rate)
        if self.optimizer.device.type != "cpu":
            return self.compute(batch.to(self.optimizer.device))
        # Pretrained weights have channels near zero, whose subnormal products are slow on x86.
        _native.cpu.set_flush_subnormals(True)
        try:
            return self.compute(batch)
        finally:
            _native.cpu.set_flush_subnormals(False)

    def compute(self, batch: Batch | PackedBatch) -> Tensor:
        """The device work of `run`: `batch` is on the device and the learning rate is set."""
        terms = self.network(batch.unpack() if isinstance(batch, PackedBatch) else batch)
        self.loss_names = list(terms)
        losses = torch.stack(list(terms.values()))
        self.optimizer.update(losses.sum())
        return losses.detach()
