"""Device functions for a `dot` in a loop whose left operand is computed in registers.

On Hopper, Triton 3.6 lets the next step overwrite those registers while `wgmma` still reads them
(https://github.com/triton-lang/triton/issues/9433). Results then go wrong now and then, under load.
"""

import triton
import triton.language as tl


@triton.jit
def begin_step(ptx: tl.constexpr) -> None:
    """Wait for the last step's products. It must come before the step's first load."""
    if ptx:
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def accumulate(
    total: tl.tensor, left: tl.tensor, rows: tl.tensor, ptx: tl.constexpr, overlap: tl.constexpr
) -> tl.tensor:
    """Add `left @ rows.T`. Using the result at once makes Triton wait; `+` would be folded away."""
    right = tl.trans(rows.to(left.dtype))

    if not ptx:
        total = tl.fma(tl.dot(left, right), 1.0, total)
    elif overlap:
        total = tl.dot(left, right, total)
    else:
        total = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;",
            "=f,f",
            [tl.dot(left, right, total)],
            tl.float32,
            is_pure=True,
            pack=1,
        )

    return total
