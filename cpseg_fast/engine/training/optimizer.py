"""Loss scaling, gradient clipping, the parameter update and the learning rate schedule."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cpseg_fast import _native
from cpseg_fast.config import Config
from cpseg_fast.engine.training.muon import Muon, is_dense_cpu_float32


def compute_learning_rate(config: Config, step: int, progress_fraction: float) -> float:
    """Return the learning rate at `step`. `progress_fraction` runs from 0 to 1 over the run."""
    warmup = min(1, (step + 1) / (config.warmup_steps + 1))
    if config.schedule == "step":
        decay = 0.1 ** sum(progress_fraction >= milestone for milestone in config.milestones)
    else:
        decay = 1 - progress_fraction
    return config.learning_rate * warmup * decay


class Optimizer:
    """Applies one update to a model for each loss.

    Args:
        model: The model, already on `device`. Its frozen parameters get no update and no state.
        config: The optimizer settings.
        device: The device of the parameters.
        capturable: Keep the learning rate in a tensor and allocate all state in advance, so that `update`
            reads nothing on the host and a CUDA graph can replay it. The default is true on CUDA.
    """

    def __init__(
        self, model: nn.Module, config: Config, device: torch.device, *, capturable: bool | None = None
    ) -> None:
        self.config, self.device = config, device
        self.parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self.capturable = device.type == "cuda" if capturable is None else capturable
        self.scaler = self._create_scaler()
        learning_rate: float | Tensor = config.learning_rate
        if self.capturable:
            learning_rate = self._learning_rate = torch.full((), config.learning_rate * 1.0, device=device)

        muon_weights, decayed, undecayed = [], [], []
        for parameter in self.parameters.values():
            # With an encoder, the 1x1 convolutions are all hidden layers.
            if (
                config.optimizer == "muon"
                and parameter.ndim == 4
                and (parameter.shape[2] > 1 or config.encoder)
            ):
                muon_weights.append(parameter)
            elif parameter.ndim > 1:
                decayed.append(parameter)
            else:
                undecayed.append(parameter)
        groups = [
            {"params": decayed, "weight_decay": config.weight_decay},
            {"params": undecayed, "weight_decay": 0.0},
        ]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.SGD(groups, learning_rate, momentum=0.9, fused=self.capturable or None)
            if config.optimizer == "sgd"
            else torch.optim.AdamW(groups, learning_rate, betas=(0.9, config.adam_beta2), fused=True)
        ]
        if self.capturable:
            for parameter in decayed + undecayed:
                self.optimizers[0].state[parameter].update(self._create_initial_state(parameter))
        if muon_weights:
            dtype = torch.bfloat16 if config.precision == "bfloat16" else torch.float32
            self.optimizers.append(Muon(muon_weights, learning_rate, config.weight_decay, dtype))

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the learning rate of the following updates, including those that a CUDA graph replays."""
        if self.capturable:
            self._learning_rate.fill_(learning_rate)
            return
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate

    def update(self, loss: Tensor, learning_rate: float | None = None) -> None:
        """Backpropagate `loss`, clip the gradients, update the parameters and release the gradients."""
        if learning_rate is not None:
            self.set_learning_rate(learning_rate)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if self.config.clip_norm:
            self._clip_gradients()
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                # Fused AdamW only checks this flag: it raises if unset in a capture and warns if set outside.
                group["capturable"] = is_capturing
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def discard_update(self) -> None:
        """Drop the gradients and the scaler's state, which an exception in `update` leaves inconsistent."""
        self.scaler = self._create_scaler()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the state, keyed by `optimizer/<parameter name>/<state name>`."""
        return {
            f"optimizer/{parameter_name}/{state_name}": tensor
            for parameter_name, _, state in self._iterate_states()
            for state_name, tensor in state.items()
        }

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Load a result of `get_state_tensors`. Other keys are ignored."""
        for parameter_name, parameter, state in self._iterate_states():
            prefix = f"optimizer/{parameter_name}/"
            for key in (key for key in tensors if key.startswith(prefix)):
                # Fused kernels require a parameter and its state to have the same memory layout.
                saved = tensors[key].to(parameter.device, copy=True)
                state[key.removeprefix(prefix)] = (
                    torch.empty_like(parameter).copy_(saved) if saved.ndim else saved
                )

    def _create_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.config.precision == "float16")

    def _create_initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if self.config.optimizer == "sgd":
            return {"momentum_buffer": torch.zeros_like(parameter)}
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": parameter.new_zeros(()), **moments}

    def _clip_gradients(self) -> None:
        parameters = [parameter for parameter in self.parameters.values() if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not self.capturable and all(map(is_dense_cpu_float32, gradients)):
            if (host_norm := _native.cpu.compute_total_norm(gradients)) <= self.config.clip_norm:
                return
            norm = torch.tensor(host_norm)
        else:
            norm = nn.utils.get_total_norm(gradients, foreach=True)
        if self.scaler.is_enabled():
            # The scaler skips only the optimizer that overflowed, so a NaN must not reach the other one.
            norm = norm.nan_to_num(nan=math.inf, posinf=math.inf)
        nn.utils.clip_grads_with_norm_(parameters, self.config.clip_norm, norm, foreach=True)

    def _iterate_states(self) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
        owners = {
            parameter: optimizer
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for name, parameter in self.parameters.items():
            yield name, parameter, owners[parameter].state[parameter]
