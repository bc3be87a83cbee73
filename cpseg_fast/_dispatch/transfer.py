"""Asynchronous copies between the host and a device, and the explicit synchronization that completes them."""

import torch
from torch import Tensor


def copy_to_host(tensor: Tensor) -> Tensor:
    """Enqueue a copy to pinned memory. Read the result only after `synchronize(tensor.device)`."""
    if not tensor.is_cuda:
        return tensor.to("cpu", copy=True)
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device`. A CUDA copy goes through pinned memory, so the host does not block."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    """Block until the current stream of `device` is idle."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
