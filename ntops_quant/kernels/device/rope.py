"""Device functions for rotary embeddings. They compute in fp32 and round once."""

import triton
import triton.language as tl


@triton.jit
def rotate(a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, ...]:
    """Rotate the pairs `(a[..., i], b[..., i])`."""
    x, y, cos, sin = a.to(tl.float32), b.to(tl.float32), cos.to(tl.float32), sin.to(tl.float32)

    return (x * cos - y * sin).to(a.dtype), (y * cos + x * sin).to(a.dtype)


@triton.jit
def rotate_adjacent(rows: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Rotate the pairs `(rows[:, 2i], rows[:, 2i + 1])`; splitting here keeps the loads wide."""
    a, b = tl.split(tl.reshape(rows, (rows.shape[0], rows.shape[1] // 2, 2)))
    a, b = rotate(a, b, cos, sin)

    return tl.interleave(a, b)
