"""Host-made descriptors for Hopper's tensor memory accelerator (TMA)."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor


def fits_descriptor(matrix: torch.Tensor) -> bool:
    """TMA takes contiguous rows that each start on a 16-byte boundary."""
    pitch = matrix.stride(0) * matrix.itemsize

    return matrix.stride(1) == 1 and pitch > 0 and pitch % 16 == matrix.data_ptr() % 16 == 0


def descriptor(matrix: torch.Tensor, tile: tuple[int, int]) -> TensorDescriptor:
    """Describe the tiles of `matrix`; what lies outside it loads as zeros."""
    return TensorDescriptor.from_tensor(matrix, list(tile))
