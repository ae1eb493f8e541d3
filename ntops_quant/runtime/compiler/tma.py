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


def can_copy(tensor: torch.Tensor) -> bool:
    """Threads copy 16 bytes at a time, and Triton knows of a stride only whether 16 divides it."""
    return fits_descriptor(tensor) and not any(
        size % 16 for size in (tensor.shape[-1], *tensor.stride()[:-1])
    )
