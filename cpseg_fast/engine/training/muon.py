"""The Muon optimizer (Jordan et al., 2024) for convolution weights."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cpseg_fast import _native
from cpseg_fast._dispatch.torch_internals import apply_foreach

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2
MAX_MERGED_ELEMENTS = 128 * 128 * 9  # orthogonalizing a smaller weight is bound by launches on a GPU
MAX_CPU_BLOCK_ROWS = 128  # the work for each element of a weight is proportional to this


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, approximately orthogonalized by Newton-Schulz iterations in `dtype`.

    `torch.optim.Muon` accepts only matrices and processes them one at a time. Updates are scaled to the RMS
    of AdamW's, so that both use one learning rate.

    If `lr` is a tensor, `step` reads nothing on the host, and small weights of different shapes are
    zero-padded into one batch, which does not change their updates.

    Otherwise, on a CPU, one C++ kernel does the step in float32. It divides a weight with more than
    `MAX_CPU_BLOCK_ROWS` output channels into blocks, and orthogonalizes each of them.
    """

    def __init__(
        self, weights: list[nn.Parameter], lr: float | Tensor, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self.dtype, capturable = dtype, isinstance(lr, Tensor)
        self._step_supports_amp_scaling = capturable  # GradScaler then sets `found_inf` instead of reading it
        batches: dict[torch.Size | None, list[int]] = defaultdict(list)
        for index, weight in enumerate(weights):
            is_merged = capturable and weight.numel() <= MAX_MERGED_ELEMENTS
            batches[None if is_merged else weight.shape].append(index)
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        self.batch_indices = list(batches.values())
        self.uses_cpu_kernel = not capturable and all(map(is_dense_cpu_float32, weights))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the weights from their gradients, which must be unscaled."""
        (group,) = self.param_groups
        weights, learning_rate = group["params"], group["lr"]
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        if self.uses_cpu_kernel:
            gradients = list(map(_match_layout, gradients, weights))
            decay, update_rms = 1 - learning_rate * group["weight_decay"], learning_rate * ADAMW_UPDATE_RMS
            _native.cpu.muon_step(
                weights,
                gradients,
                momenta,
                MOMENTUM,
                decay,
                update_rms,
                NEWTON_SCHULZ_STEPS,
                MAX_CPU_BLOCK_ROWS,
            )
            torch.autograd.graph.increment_version(weights)
            return
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            # A gradient that equals the momentum and a zero learning rate leave all state unchanged.
            skip = found_inf > 0
            gradients = [
                momentum.where(skip, grad) for momentum, grad in zip(momenta, gradients, strict=True)
            ]
            learning_rate = learning_rate * ~skip

        apply_foreach("lerp_", momenta, gradients, 1 - MOMENTUM)
        directions = apply_foreach("lerp", gradients, momenta, MOMENTUM)
        apply_foreach("mul_", weights, 1 - learning_rate * group["weight_decay"])
        for indices in self.batch_indices:
            updates = self._orthogonalize_batch([directions[index] for index in indices])
            for index, update in zip(indices, updates, strict=True):
                weight = weights[index]
                scale = max(len(weight), weight.numel() // len(weight)) ** 0.5
                if isinstance(learning_rate, Tensor):
                    weight.addcmul_(update, learning_rate, value=-ADAMW_UPDATE_RMS * scale)
                else:
                    weight.sub_(update, alpha=learning_rate * ADAMW_UPDATE_RMS * scale)

    def _orthogonalize_batch(self, directions: Sequence[Tensor]) -> list[Tensor]:
        """Orthogonalize each `[O,I,H,W]` as an `[O,H*W*I]` matrix. The results are float32."""
        row_count = max(len(direction) for direction in directions)
        column_count = max(direction.numel() // len(direction) for direction in directions)
        matrices = directions[0].new_zeros((len(directions), row_count, column_count), dtype=self.dtype)
        for matrix, direction in zip(matrices, directions, strict=True):
            _view_as_weight(matrix, direction.shape).copy_(direction)
        results = _orthogonalize(matrices).float()
        return [
            _view_as_weight(result, direction.shape)
            for result, direction in zip(results, directions, strict=True)
        ]


def is_dense_cpu_float32(tensor: Tensor) -> bool:
    """Return whether the optimizer's C++ kernels can read `tensor`."""
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def _match_layout(gradient: Tensor, weight: Tensor) -> Tensor:
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


def _view_as_weight(matrix: Tensor, shape: torch.Size) -> Tensor:
    """View the top-left corner of `matrix` as a channels-last weight of `shape`."""
    out_channels, in_channels, height, width = shape
    corner = matrix[:out_channels, : height * width * in_channels]
    return corner.unflatten(1, (height, width, in_channels)).permute(0, 3, 1, 2)


def _orthogonalize(x: Tensor) -> Tensor:
    """Move the singular values of each matrix of `x [K,R,C]` toward 1."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalize(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
