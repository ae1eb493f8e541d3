"""What Hopper's tensor memory accelerator (TMA) asks of a tensor."""

import torch


def fits_descriptor(tensor: torch.Tensor, dims: tuple[int, ...] | None = None) -> bool:
    """TMA takes contiguous rows that each start on a 16-byte boundary."""
    *outer, inner = dims or range(tensor.ndim)
    pitches = [tensor.stride(dim) * tensor.itemsize for dim in outer]

    return (
        tensor.stride(inner) == 1
        and not any(at % 16 for at in (tensor.data_ptr(), *pitches))
        and min(tensor.numel(), *pitches) > 0
    )
