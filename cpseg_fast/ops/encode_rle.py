from torch import Tensor

from cpseg_fast import reference
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast.checks import MASK_DTYPES, check_tensor, validate_size
from cpseg_fast.structures import RLE
from cpseg_fast.structures.rle import make_rle


def encode_rle(masks: Tensor) -> RLE:
    """Run-length encode dense masks in any memory layout.

    Args:
        masks: Bool or uint8 `[N,H,W]`. Every nonzero value is a set pixel.

    Returns:
        An `RLE` of N masks.

    Raises:
        TypeError: If `masks` is not a bool or uint8 tensor.
        ValueError: If `masks` does not have three dimensions, or a side exceeds 2^20.

    Example:
        >>> masks = torch.zeros(2, 4, 6, dtype=torch.bool)
        >>> masks[0, 1:3, 2:5] = True
        >>> cpseg_fast.encode_rle(masks).areas()
        tensor([6, 0])
    """
    check_tensor("masks", masks, ("N", "H", "W"), MASK_DTYPES)
    size = validate_size("masks' height and width", masks.shape[1:])
    backend = select_backend(masks)
    if backend == "reference":
        return reference.encode_rle(masks)
    return make_rle(get_kernels(backend).encode_rle(masks), size)
