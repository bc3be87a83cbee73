"""Saves and restores the training state, and compares two executions of a step from the same state."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cpseg_fast.engine.training.optimizer import Optimizer

LOSS_TOLERANCE = 1e-2
NORM_TOLERANCE = 0.1
# Buffers and moments are smooth in the activations and gradients. Parameter updates are not: Adam and Muon
# amplify the rounding noise of a small gradient to full size, so those need only a cosine above 0.5.
STATE_TOLERANCE, PARAMETER_TOLERANCE = 0.2, 1.0


class StepResult(NamedTuple):
    """The loss terms of a step, and the flattened change that it made to each kind of state."""

    losses: Tensor
    changes: dict[str, Tensor]


class StateSnapshot:
    """A copy of the parameters, buffers, optimizer state and loss scale. `optimizer` must be capturable."""

    def __init__(self, network: nn.Module, optimizer: Optimizer) -> None:
        self.optimizer, self.scaler_state = optimizer, optimizer.scaler.state_dict()
        tensors: dict[str, list[Tensor]] = defaultdict(list)
        tensors["parameters"] = [parameter.detach() for parameter in network.parameters()]
        for buffer in network.buffers():
            tensors["statistics" if buffer.is_floating_point() else "counters"].append(buffer)
        for key, tensor in optimizer.get_state_tensors().items():
            tensors[key.rpartition("/")[2]].append(tensor)
        self.pairs = {kind: [(tensor, tensor.clone()) for tensor in group] for kind, group in tensors.items()}

    def restore(self) -> None:
        """Write the copy back in place, so that addresses in a CUDA graph stay valid."""
        for pairs in self.pairs.values():
            for tensor, saved in pairs:
                tensor.copy_(saved)
        self.optimizer.scaler.load_state_dict(self.scaler_state)

    def measure_step(self, losses: Tensor) -> StepResult:
        """Return `losses` with the changes since the snapshot."""
        changes = {
            kind: torch.cat([(tensor.float() - saved.float()).flatten() for tensor, saved in pairs])
            for kind, pairs in self.pairs.items()
        }
        return StepResult(losses.clone(), changes)


def find_mismatch(actual: StepResult, expected: StepResult) -> str | None:
    """Describe a difference between two results that rounding does not explain, or return None."""
    if not torch.allclose(actual.losses, expected.losses, rtol=LOSS_TOLERANCE, atol=1e-6, equal_nan=True):
        return f"the losses are {actual.losses.tolist()}, expected {expected.losses.tolist()}"
    for kind, expected_change in expected.changes.items():
        change = actual.changes[kind]
        norm, expected_norm, error = (
            values.norm().item() for values in (change, expected_change, change - expected_change)
        )
        tolerance = PARAMETER_TOLERANCE if kind == "parameters" else STATE_TOLERANCE
        agrees = error <= tolerance * expected_norm and math.isclose(
            norm, expected_norm, rel_tol=NORM_TOLERANCE
        )
        if not agrees and math.isfinite(expected_norm):  # the training loop reports divergence
            return f"{kind} changed by {norm:.3g}, expected {expected_norm:.3g}, with error {error:.3g}"
    return None
