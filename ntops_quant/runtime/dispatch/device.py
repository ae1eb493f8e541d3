"""What a plan needs of the GPU's runtime."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Functions(NamedTuple):
    allocate: Callable[..., torch.Tensor]  # It takes a shape, strides and a dtype.
    current: Callable[[], int]
    stream: Callable[[int], int]  # The handle of a device's current stream.
    capturing: Callable[[], bool]
    reserve: Callable[[int, int], int]  # So many bytes for a stream, without the cost of a tensor.
    release: Callable[[int], None]  # It takes such an address, or 0.


def functions() -> Functions:
    """Return Torch's cheapest ways to do each."""
    return Functions(
        torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        torch._C._cuda_getDevice,
        torch._C._cuda_getCurrentRawStream,
        torch._C._cuda_isCurrentStreamCapturing,
        torch._C._cuda_cudaCachingAllocator_raw_alloc,
        torch._C._cuda_cudaCachingAllocator_raw_delete,
    )


class _Thread(threading.local):
    unbound = True


thread = _Thread()


def bind() -> None:
    """Give this thread the current device's context.

    Triton calls the driver, which needs one. A new thread has none until a call into the CUDA
    runtime does, and Torch may serve its allocations from a cache without any such call.
    """
    if thread.unbound:
        if torch.cuda.is_available() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.mem_get_info(torch.cuda.current_device())

        thread.unbound = False


def run_on(index: int | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make `call` with the device `index` current and bound."""
    with torch.cuda.device(-1 if index is None else index):
        bind()

        return call(*args, **kwargs)
