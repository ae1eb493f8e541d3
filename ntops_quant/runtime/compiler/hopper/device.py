"""Gluon functions that the Hopper back end's kernels call."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ntops_quant.runtime.compat import TRITON

# Gluon has renamed these.
barrier = gl.thread_barrier if TRITON < (3, 7) else gl.barrier
load_box = tma.async_copy_global_to_shared if TRITON < (3, 8) else tma.async_load
_store_box = tma.async_copy_shared_to_global if TRITON < (3, 8) else tma.async_store
_copy = async_copy.async_copy_global_to_shared if TRITON < (3, 8) else async_copy.async_load
_view = getattr(gl.shared_memory_descriptor, "_reinterpret" if TRITON < (3, 9) else "reinterpret")


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.constexpr_function
def _waiting(running: int) -> str:
    return f"wgmma.wait_group.sync.aligned {running};"


@gluon.jit
def ring(source: tma.tensor_descriptor, slots: gl.constexpr) -> gl.shared_memory_descriptor:
    """Return shared memory for `slots` of a descriptor's boxes."""
    return gl.allocate_shared_memory(
        source.dtype, _stacked(slots, source.block_shape), source.layout
    )


@gluon.jit
def copies(pointer: gl.tensor, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    """Return shared memory for slots of operands or of vectors, which threads fill."""
    dtype: gl.constexpr = pointer.dtype.element_ty
    rank: gl.constexpr = len(shape) - 1
    swizzle: gl.constexpr = min(shape[rank] * dtype.primitive_bitwidth // 8, 128) * (rank - 1)
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle, dtype.primitive_bitwidth, rank=rank)

    return gl.allocate_shared_memory(dtype, shape, layout)


@gluon.jit
def copy(slot: gl.shared_memory_descriptor, pointers: gl.tensor, mask: gl.tensor) -> None:
    """Start a copy, which writes zeros for what is masked."""
    _copy(slot, pointers, gl.to_tensor(mask))


@gluon.jit
def prefetch(pointers: gl.tensor, mask: gl.tensor, cache: gl.constexpr) -> None:
    """Hint that a cache should load what lies at each pointer."""
    _where("prefetch.global." + cache + " [$1];", pointers, mask)


@gluon.jit
def touch(pointers: gl.tensor, mask: gl.tensor) -> None:
    """Load a byte for each pointer and drop it, which brings its 128 bytes into L2."""
    _where("ld.volatile.global.L2::128B.u8 $0, [$1];", pointers, mask)


@gluon.jit
def _where(instruction: gl.constexpr, pointers: gl.tensor, mask: gl.tensor) -> None:
    text: gl.constexpr = "{ .reg .pred runs; setp.ne.u32 runs, $2, 0; @runs " + instruction + " }"
    operands = [pointers, gl.to_tensor(mask).to(gl.int32)]
    gl.inline_asm_elementwise(text, "=r,l,r", operands, dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def as_operands(
    slots: gl.shared_memory_descriptor, shape: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, slots.dtype.primitive_bitwidth, rank=2)

    return _view(slots, slots.dtype, shape, layout)


@gluon.jit
def as_vectors(
    slots: gl.shared_memory_descriptor, count: gl.constexpr, size: gl.constexpr
) -> gl.shared_memory_descriptor:
    return _view(slots, slots.dtype, [count, size], gl.NVMMASharedLayout(0, 32, rank=1))


@gluon.jit
def barriers(stages: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())

    for i in gl.static_range(stages):
        mbarrier.init(made.index(i), arrivals)

    return made


@gluon.jit
def assembly(text: gl.constexpr) -> None:
    gl.inline_asm_elementwise(text + " // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, stages: gl.constexpr) -> tuple[gl.tensor, ...]:
    wraps = stage == stages - 1

    return gl.where(wraps, 0, stage + 1), phase ^ wraps


@gluon.jit
def within(top: gl.tensor, last: gl.tensor) -> gl.tensor:
    """Move a tile up to about row `last`. Its columns of fp32 stay on a 16-byte boundary."""
    return gl.maximum(gl.minimum(top, (last + 3) // 4 * 4), 0)


@gluon.jit
def release(empty: gl.shared_memory_descriptor, warps: gl.constexpr = 4) -> None:
    """Hand a stage back. One thread arrives for all `warps`, unless `assembler.py` changes that."""
    barrier()
    mbarrier.arrive(empty, count=warps)


@gluon.jit
def never() -> gl.tensor:
    """Return a False that no compiler sees through.

    A product that might add to the last one takes its registers. Otherwise the assembler gives it
    others, and spills.
    """
    return gl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], gl.int32, True, 1) < 0


@gluon.jit
def other_zeros(zeros: gl.tensor, never: gl.tensor) -> gl.tensor:
    """Return zeros for a second total, which the assembler cannot prove equal to the first.

    `ptxas` overlooks that a `wgmma` changes its registers. Where two totals start equal and take
    the same factors, it would compute only one of them.
    """
    return gl.where(never, 1.0, zeros)


@gluon.jit
def add(total: gl.tensor, product: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Round once for each step, whatever the tile, so that a row's bits do not depend on it.

    As assembly, it stays ahead of the next product, which can then take the same registers.
    """
    operands = [product, gl.to_tensor(factor).to(gl.float32), total]

    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, dtype=gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def as_left(values: gl.tensor, product: gl.constexpr) -> gl.tensor:
    """Lay values out as the left operand of a `wgmma`, in registers."""
    return gl.convert_layout(
        values, gl.DotOperandLayout(0, product, 32 // values.dtype.primitive_bitwidth)
    )


@gluon.jit
def as_factor(value: gl.tensor, product: gl.constexpr) -> gl.tensor:
    """Transpose a column or a row, and lay it out as the `product` that it multiplies."""
    value = gl.to_tensor(value)

    if len(value.shape) == 0:
        factor = value
    elif value.shape[1] == 1:
        factor = gl.convert_layout(value.reshape(value.numel), gl.SliceLayout(0, product))[None, :]
    else:
        factor = gl.convert_layout(value.reshape(value.numel), gl.SliceLayout(1, product))[:, None]

    return factor


@gluon.jit
def await_earlier(running: gl.constexpr) -> None:
    """Wait for all products but the last few. Gluon's own wait would need their results."""
    assembly(_waiting(running))


@gluon.jit
def transposed_through(
    buffer: gl.shared_memory_descriptor, value: gl.tensor, layout: gl.constexpr
) -> gl.tensor:
    """Hand a result to the threads that store it. Gluon's own conversion takes 16 rounds."""
    barrier()
    buffer.store(value.to(buffer.dtype))
    barrier()

    return buffer.load(layout)


@gluon.jit
def store(
    output: tma.tensor_descriptor,
    at: gl.tuple,
    buffer: gl.shared_memory_descriptor,
    value: gl.tensor,
    like: gl.tensor,
) -> None:
    """Write `value` by TMA. A buffer of half its width leaves room for one more stage."""
    width: gl.constexpr = output.block_shape[1]
    value, _ = gl.broadcast(gl.to_tensor(value), like)
    pieces = (value.to(output.dtype),)

    if width < like.shape[1]:
        pieces = gl.split(pieces[0].reshape(like.shape[0], 2, width).permute(0, 2, 1))

    for i in gl.static_range(len(pieces)):
        tma.store_wait(0)
        barrier()
        buffer.store(pieces[i])
        hopper.fence_async_shared()
        barrier()
        _store_box(output, [at[0], at[1] + i * width], buffer)


@gluon.jit
def scatter(
    value: gl.tensor, like: gl.tensor, layout: gl.constexpr, pointers: gl.tensor, mask: gl.tensor
) -> None:
    """Write `value` by the threads, once they hold it in `layout`."""
    value, _ = gl.broadcast(gl.to_tensor(value), like)
    gl.store(
        pointers, gl.convert_layout(value.to(pointers.dtype.element_ty), layout), gl.to_tensor(mask)
    )


@gluon.jit
def store_column(value: gl.tensor, pointers: gl.tensor, mask: gl.tensor) -> None:
    """As a matrix of one column, each value would be stored once for each of a tile's columns."""
    vector = gl.convert_layout(value.reshape(pointers.shape), pointers.type.layout)
    gl.store(pointers, vector, gl.to_tensor(mask))
