"""T2, the block-scaled FP8 GEMM, and the layers on a checkpoint's own FP8 tensors."""

import torch

from ntops_quant import checks, runtime
from ntops_quant.formats.fp8.weight import Fp8Weight, scaled
from ntops_quant.layers import Cast, Rows, block_scaled_gemm
from ntops_quant.torch import generic

_BLOCKS = (32, 64, 128)


@runtime.public
def fp8_block_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    block_a: tuple[int, int] = (1, 128),
    block_b: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Return `(a * scale_a) @ (b * scale_b).T + bias` as `[..., N]`.

    The product of at most 128 of K is scaled and added in fp32, and the sum is rounded once.

    Args:
        a: `[M, K]` in e4m3 or e5m2; or `[..., K]`, if `block_a` is one row high.
        b: `[N, K]` in e4m3 or e5m2.
        scale_a: One multiplier for each block of `a`, a short last block included, with any
            strides. It is fp32, bf16 or fp16, or E8M0 as `float8_e8m0fnu` or uint8.
        scale_b: The same for `b`.
        block_a: The rows and the columns of a block of `a`; -1 is the whole axis.
        block_b: The same for `b`.
        bias: `[N]` in any float dtype.
        out_dtype: bf16, fp16 or fp32.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a row's bits independent of the other rows, at some cost for few rows.
    """
    checks.rows("a", a, checks.FP8_FORMATS)
    checks.tensor("b", b, checks.FP8_FORMATS, ("N", a.shape[-1]), a.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    left = scaled(a, scale_a, block_a, ("a", "scale_a", "block_a"))
    right = scaled(b, scale_b, block_b, ("b", "scale_b", "block_b"))
    n, k = b.shape
    checks.parameter("bias", bias, (n,), a.device)
    y = checks.result(out, a, (*a.shape[:-1], n), out_dtype)

    if runtime.computes(y) and left.scale is not None:
        left = left._replace(
            values=a.reshape(-1, k), scale=left.scale.reshape(-1, left.scale.shape[-1])
        )
        block_scaled_gemm.dense(y.view(-1, n), left, right, bias, batch_invariant)

    return y


@runtime.public
def fp8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    pow2_scale: bool = False,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """Cast `x` to e4m3, and return `x @ (weight * weight_scale).T + bias` as `[..., N]`.

    Up to the order of the sum, this is `fp8_quant_per_group` followed by `fp8_block_gemm`.

    Args:
        x: `[..., K]` in bf16 or fp16, which the result has too.
        weight: `[N, K]` in e4m3 or e5m2.
        weight_scale: A checkpoint's `weight_scale_inv` as stored: one multiplier for each block, in
            fp32, bf16 or fp16, or E8M0 as `float8_e8m0fnu` or uint8.
        block: The rows and the columns of a block of `weight`; -1 is the whole axis. Each row of
            `x` is cast in groups of as many columns.
        bias: `[N]` in any float dtype.
        pow2_scale: Round the scales of `x` up to powers of two.
        out: Where to write the result, which must overlap no other argument.
        batch_invariant: Make a row's bits independent of the other rows, at some cost for few rows.
    """
    checks.rows("x", x, checks.HALVES)
    checks.tensor("weight", weight, checks.FP8_FORMATS, ("N", x.shape[-1]), x.device)
    group = scaled(weight, weight_scale, block, ("weight", "weight_scale", "block")).block[1]
    packed = Fp8Weight.from_tensors([weight, weight_scale], list(block))
    cast = Cast.by_group(group, pow2_scale)

    return generic.linear_with(cast, x, packed, bias, out, batch_invariant)


@runtime.public
def fp8_grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    offs: torch.Tensor,
    *,
    block_a: tuple[int, int] = (1, 128),
    block_b: tuple[int, int] = (128, 128),
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `fp8_block_gemm` of each expert's rows of `a` with its matrix of `b`.

    Nothing waits for the device.

    Args:
        a: `[M, K]` in e4m3 or e5m2, sorted by expert.
        b: `[E, N, K]` in e4m3 or e5m2, as the checkpoint stores it.
        scale_a: One multiplier for each block of `a`, as in `fp8_block_gemm`.
        scale_b: The same for `b`, with a first axis of experts.
        offs: `[E]` in int32 or int64, the row at which each expert ends. Equal neighbours mean an
            empty expert.
        block_a: The rows and the columns of a block of `a`, which is one row high; -1 is the whole
            axis.
        block_b: The rows and the columns of a block of `b`; -1 is the whole axis.
        bias: `[E, N]` in any float dtype.
        out_dtype: bf16, fp16 or fp32.
        out: Where to write the result, which must overlap no other argument.

    Returns:
        `[M, N]`. Rows from `offs[-1]` on are left uninitialised.
    """
    checks.tensor("a", a, checks.FP8_FORMATS, ("M", "K"))
    checks.rows("a", a, checks.FP8_FORMATS)
    checks.tensor("b", b, checks.FP8_FORMATS, ("E", "N", a.shape[1]), a.device)
    checks.matrices("b", b)
    checks.tensor("offs", offs, checks.INDICES, b.shape[:1], a.device)
    checks.choice("out_dtype", out_dtype, checks.FLOATS)
    checks.block("block_a", block_a)

    if block_a[0] != 1:
        checks.fail("block_a", "be one row high", block_a)

    left = scaled(a, scale_a, block_a, ("a", "scale_a", "block_a"))
    right = scaled(b, scale_b, block_b, ("b", "scale_b", "block_b"), by_expert=True)
    checks.parameter("bias", bias, b.shape[:2], a.device)
    y = checks.result(out, a, (a.shape[0], b.shape[1]), out_dtype)

    if runtime.computes(y):
        rows = Rows(len(y), len(b), runtime.target_of(y.device), offs)
        block_scaled_gemm.grouped(y, left, right, bias, rows, False)

    return y


@runtime.public
def fp8_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_scale: torch.Tensor,
    down_scale: torch.Tensor,
    *,
    block: tuple[int, int] = (128, 128),
    activation: str = "silu",
    limit: float | None = None,
    gate_cap: float = 4.0,
    up_cap: float | None = 25.0,
    pow2_scale: bool = False,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """This is `moe` with `input_quant="fp8_per_group"`, on `pack_fp8_weight`'s arguments.

    Args:
        gate_up: `[E, 2I, H]` in e4m3 or e5m2.
        down: `[E, H, I]`, likewise.
        gate_up_scale: One multiplier for each block of `gate_up`.
        down_scale: The same for `down`.
        block: The rows and the columns of a block, each 32, 64 or 128. Its rows divide `I`.
    """
    options = dict(locals())
    checks.tensor("down", down, checks.FP8_FORMATS, ("E", "H", "I"))
    checks.matrices("down", down)
    (experts, hidden, inner), device = down.shape, down.device
    why = f" for `down` of {tuple(down.shape)}"
    checks.tensor("gate_up", gate_up, checks.FP8_FORMATS, (experts, 2 * inner, hidden), device, why)
    checks.block("block", block)

    if block[0] not in _BLOCKS or block[1] not in _BLOCKS or inner % block[0]:
        checks.fail("block", f"have sizes among {_BLOCKS}, and rows that divide I = {inner}", block)

    for name in ("gate_up", "down"):
        tensors = [options[name], options.pop(f"{name}_scale")]
        scaled(*tensors, block, (name, f"{name}_scale", "block"), True)  # type: ignore[call-arg]
        options[name] = Fp8Weight.from_tensors(tensors, list(block))

    del options["block"]

    return generic.moe(**options, input_quant="fp8_per_group")
