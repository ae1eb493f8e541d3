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
def accumulate(total: tl.tensor, left: tl.tensor, right: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Without assembly, using the product at once makes Triton wait; `+` would be folded away."""
    return tl.dot(left, right, total) if ptx else tl.fma(tl.dot(left, right), 1.0, total)
