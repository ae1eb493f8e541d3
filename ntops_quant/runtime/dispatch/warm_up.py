"""Compiles ahead of time all that a layer can need."""

from collections.abc import Callable

from ntops_quant.runtime import mode


def warm_up(call: Callable[[int], object], max_tokens: int) -> None:
    """Compile and load the kernels that `call(tokens)` needs for 1 to `max_tokens` tokens.

    Args:
        call: Makes this package's calls for so many tokens, with the shapes, strides, dtypes and
            options of the real ones. They launch nothing, so their inputs may be uninitialised, and
            so are their results. It is called a few thousand times, with the largest count first.
        max_tokens: The most tokens that a real call will have.
    """
    if not (isinstance(max_tokens, int) and max_tokens > 0):
        raise ValueError(f"`max_tokens` must be a positive integer; got {max_tokens!r}.")

    with mode.only(mode.Mode.COMPILE):
        for tokens in range(max_tokens, 0, -1):
            # From 1024 on, no tile rule holds for a run of counts that has none of these. They
            # also give column-major scales each kind of pitch that Triton tells apart.
            if tokens <= 1024 or tokens > max_tokens - 16 or tokens % 64 in (0, 1, 16, 60):
                call(tokens)
