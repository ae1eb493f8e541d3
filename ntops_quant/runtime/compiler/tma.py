"""Host-made descriptors for Hopper's tensor memory accelerator (TMA)."""

from typing import Any

import torch


def fits_descriptor(matrix: torch.Tensor) -> bool:
    """TMA takes contiguous rows that each start on a 16-byte boundary."""
    pitch = matrix.stride(0) * matrix.itemsize

    return matrix.stride(1) == 1 and pitch > 0 and pitch % 16 == matrix.data_ptr() % 16 == 0


def descriptor(matrix: torch.Tensor, tile: tuple[int, int]) -> Any:
    """Describe the tiles of `matrix`; what lies outside it loads as zeros."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # Older releases lack it.

    return TensorDescriptor.from_tensor(matrix, list(tile))
