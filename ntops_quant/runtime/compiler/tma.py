"""What Hopper's tensor memory accelerator (TMA) asks of a tensor."""

import torch


def fits_descriptor(tensor: torch.Tensor, dims: tuple[int, int] = (0, 1)) -> bool:
    """TMA takes contiguous rows that each start on a 16-byte boundary."""
    pitch = tensor.stride(dims[0]) * tensor.itemsize

    return (
        tensor.stride(dims[1]) == 1
        and pitch % 16 == tensor.data_ptr() % 16 == 0
        and min(pitch, tensor.numel()) > 0
    )
