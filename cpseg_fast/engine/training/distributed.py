"""Device selection, and communication between the processes that `torchrun` starts."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the named device; by default a GPU if there is one. The current CUDA device does not change.

    Under torchrun, "cuda" without an index is the GPU of `LOCAL_RANK`.

    Raises:
        ValueError: The name is invalid or the device is unavailable.
    """
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name!r}: {error}") from error
    return device


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make a CUDA `device` current within a block, so that streams and pinned memory touch no other GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process, and collective operations. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # a gloo group, which exchanges Python objects without synchronizing a GPU

    @property
    def is_main_process(self) -> bool:
        """Whether this process prints messages and writes files."""
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Return the `value` of every process, ordered by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """Return the `value` of the main process."""
        return self.gather(value if self.is_main_process else None)[0]

    def send_object(self, value: Any, rank: int) -> None:
        """Send `value` to the process `rank`. Raises RuntimeError if that process has exited."""
        dist.send_object_list([value], rank, self.host_group, torch.device("cpu"))

    def receive_object(self, rank: int) -> Any:
        """Return the next value that the process `rank` sends. Raises RuntimeError if it has exited."""
        values = [None]
        dist.recv_object_list(values, rank, self.host_group, torch.device("cpu"))
        return values[0]

    def call_on_main_process[T](self, function: Callable[[], T]) -> T | None:
        """Call `function` on the main process only. Every process raises its ValueError or OSError."""
        try:
            result = function() if self.is_main_process else None
        except (ValueError, OSError) as error:
            self.broadcast_object(error)
            raise
        if main_error := self.broadcast_object(None):
            raise main_error
        return result

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite `tensors` with those of the main process."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor, 0)


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Within the block, make `device` current and, under torchrun, join the process group."""
    with use_device(device):
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield DistributedContext()
            return
        if device.type == "cuda":  # NCCL needs the device's context to exist
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield DistributedContext(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
        finally:
            dist.destroy_process_group()
