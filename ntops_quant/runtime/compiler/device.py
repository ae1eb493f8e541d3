"""Device functions that the back ends' kernels call.

On Hopper, a `dot` whose left operand is computed in registers runs on while the loop's next step
overwrites them (https://github.com/triton-lang/triton/issues/9433). Results then go wrong now and
then, under load. `begin_step` and `awaited` each prevent that.
"""

import triton
import triton.language as tl


@triton.jit
def in_bands(
    number: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the row and column of a tile, when they go across `band` rows at a time."""
    first, rest = number // (band * across) * band, number % (band * across)
    size = tl.minimum(down - first, band)

    return first + rest % size, rest // size


@triton.jit
def transposed(value: tl.tensor) -> tl.tensor:
    """Transpose what is multiplied with a matrix: a matrix, a row as a vector, or a number."""
    if len(value.shape) == 2:
        result = tl.trans(value)
    elif len(value.shape) == 1:
        result = value[:, None]
    else:
        result = value

    return result


@triton.jit
def zeros_from(total: tl.tensor) -> tl.tensor:
    """Return zeros for a product to start from, which only LLVM knows not to depend on `total`.

    Before Triton 3.2, a sum stays in the tensor core's layout only if it goes into a `dot`.
    Otherwise each step's product would move through shared memory.
    """
    return tl.where((tl.program_id(0) & 1) > 1, total, 0.0)


@triton.jit
def warp_uniform(value: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """Show the assembler that all lanes hold one `value`, so that it uses uniform registers."""
    if ptx:
        value = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], tl.int32, is_pure=False, pack=1
        )

    return value


@triton.jit
def begin_step() -> None:
    """Wait for the last step's products. It must come before the step's first load."""
    tl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def awaited(product: tl.tensor) -> tl.tensor:
    """Using a product at once makes Triton wait for it."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=f,f", [product], tl.float32, is_pure=True, pack=1
    )
