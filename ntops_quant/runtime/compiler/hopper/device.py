"""Gluon functions that the Hopper back end's kernels call."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ntops_quant.runtime.compat import TRITON

barrier = gl.thread_barrier if TRITON == (3, 6) else gl.barrier


@gluon.jit
def ring(source: Any, slots: gl.constexpr) -> Any:
    """Return shared memory for `slots` of a descriptor's boxes."""
    shape: gl.constexpr = [slots, source.block_shape[0], source.block_shape[1]]

    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def as_vectors(slots: Any, count: gl.constexpr, size: gl.constexpr) -> Any:
    return slots._reinterpret(slots.dtype, [count, size], gl.NVMMASharedLayout(0, 32, rank=1))


@gluon.jit
def barriers(stages: gl.constexpr, arrivals: gl.constexpr) -> Any:
    made = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())

    for i in gl.static_range(stages):
        mbarrier.init(made.index(i), arrivals)

    return made


@gluon.jit
def start(comment: gl.constexpr) -> None:
    """Publish the barriers, and wait for the kernel before this one."""
    hopper.fence_async_shared()
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; " + comment, "=r", [], dtype=gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def advance(stage: Any, phase: Any, stages: gl.constexpr) -> tuple[Any, ...]:
    wraps = stage == stages - 1

    return gl.where(wraps, 0, stage + 1), phase ^ wraps


@gluon.jit
def within(top: Any, last: Any) -> Any:
    """Move a tile up to about row `last`. Its columns of fp32 stay on a 16-byte boundary."""
    return gl.maximum(gl.minimum(top, (last + 3) // 4 * 4), 0)


@gluon.jit
def release(empty: Any) -> None:
    """Hand a stage back. One thread arrives for four warps, unless `assembler.py` changes that."""
    barrier()
    mbarrier.arrive(empty, count=4)


@gluon.jit
def add(total: Any, product: Any, factor: Any) -> Any:
    """One rounding for each step, whatever the tile, so that a row's bits do not depend on it."""
    product, factor = gl.broadcast(product, gl.to_tensor(factor).to(gl.float32))

    return gl.fma(product, factor, total)


@gluon.jit
def store(output: Any, at: Any, buffer: Any, value: Any, like: Any) -> None:
    """Write `value` by TMA. A buffer of half its width leaves room for one more stage."""
    width: gl.constexpr = output.block_shape[1]
    value, _ = gl.broadcast(gl.to_tensor(value), like)
    pieces: Any = (value.to(output.dtype),)

    if width < like.shape[1]:
        pieces = gl.split(pieces[0].reshape(like.shape[0], 2, width).permute(0, 2, 1))

    for i in gl.static_range(len(pieces)):
        tma.store_wait(0)
        barrier()
        buffer.store(pieces[i])
        hopper.fence_async_shared()
        barrier()
        tma.async_copy_shared_to_global(output, [at[0], at[1] + i * width], buffer)
