"""A device function for Hopper's L2 cache."""

import triton
import triton.language as tl


@triton.jit
def prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Start to load `size` bytes into L2. Both are multiples of 16, and one thread asks for all."""
    tl.inline_asm_elementwise(
        "{ .reg .pred asks; mov.u32 $0, %tid.x; setp.eq.u32 asks, $0, 0;"
        " setp.gt.and.s32 asks, $2, 0, asks; @asks cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [pointer, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )
