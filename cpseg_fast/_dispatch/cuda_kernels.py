"""The CUDA backend. Its native module does not link torch, so this supplies stream, device and memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpseg_fast._dispatch.run_buffer import collect_runs
from cpseg_fast.structures import Polygons


class CudaKernels:
    """Implements `CoreKernels` over the functions of csrc/cuda/kernels.h."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.polar_encode = partial(self._launch, module.polar_encode)
        self.polar_targets = partial(self._launch, module.polar_targets)
        self.polar_iou_loss = partial(self._launch, module.polar_iou_loss)
        self.polar_iou_loss_backward = partial(self._launch, module.polar_iou_loss_backward)
        self.rasterize = partial(self._launch, module.rasterize)
        self.fuse_masks = partial(self._launch, module.fuse_masks)
        self.rasterize_rle = partial(self._encode_runs, module.rasterize_rle)
        self.fuse_masks_rle = partial(self._encode_runs, module.fuse_masks_rle)

    def get_device_error(self, device_index: int) -> str | None:
        """Return why the kernels cannot run on a GPU, or None if they can."""
        if torch.version.hip is not None:
            return "this is a ROCm build of torch, and the kernels need an NVIDIA GPU"
        with torch.cuda.device(device_index):
            error = self.module.get_device_error()
        if not error:
            return None
        major, minor = torch.cuda.get_device_capability(device_index)
        return (
            f"CUDA reports '{error}' for {torch.cuda.get_device_name(device_index)}; reinstall cpseg-fast "
            f"with TORCH_CUDA_ARCH_LIST={major}.{minor} and an nvcc that the driver supports"
        )

    def _get_stream(self, device_index: int) -> int:
        return torch.cuda.current_stream(device_index).cuda_stream

    def _launch(self, function: Callable[..., None], first: Tensor | Polygons, *arguments: Any) -> None:
        like = first.points if isinstance(first, Polygons) else first
        # The caching allocator reuses memory in stream order, so workspaces can be freed without a wait.
        workspaces = []

        def allocate_workspace(byte_count: int) -> int:
            workspaces.append(like.new_empty(byte_count, dtype=torch.uint8))
            return workspaces[-1].data_ptr()

        device_index = like.get_device()
        try:
            with torch.cuda.device(device_index):
                function((self._get_stream(device_index), allocate_workspace), first, *arguments)
        except RuntimeError as error:
            if reason := self.get_device_error(device_index):
                raise RuntimeError(f"the cuda backend cannot run: {reason}") from error
            raise

    def _encode_runs(
        self, function: Callable[..., None], shapes: Tensor | Polygons, *arguments: Any
    ) -> tuple[Tensor, ...]:
        like = shapes.points if isinstance(shapes, Polygons) else shapes
        write_runs = partial(self._launch, function, shapes, *arguments)
        return collect_runs(write_runs, like, len(shapes), source=function)
