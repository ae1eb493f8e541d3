"""vLLM's functions."""

import sys
from collections.abc import Sequence

import torch

import ntops_quant
from ntops_quant import checks


def rmsnorm_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    z: torch.Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "swish",
) -> torch.Tensor:
    """`rms_norm_gated`. The weight and the bias may also have a row for each group."""

    def flat(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten() if getattr(tensor, "shape", ())[1:] == (group_size,) else tensor

    return ntops_quant.rms_norm_gated(
        x,
        flat(weight),
        z,
        bias=None if bias is None else flat(bias),
        eps=eps,
        group_size=group_size,
        norm_before_gate=norm_before_gate,
        activation=activation,
    )


def w8a8_triton_block_scaled_mm(
    A: torch.Tensor,
    B: torch.Tensor,
    As: torch.Tensor,
    Bs: torch.Tensor,
    block_size: Sequence[int],
    output_dtype: torch.dtype = torch.float16,
) -> torch.Tensor:
    """`fp8_block_gemm`, with `B` in blocks of `block_size` and `A` in groups as wide."""
    checks.block("block_size", block_size)
    height, width = block_size

    return ntops_quant.fp8_block_gemm(
        A, B, As, Bs, block_a=(1, width), block_b=(height, width), out_dtype=output_dtype
    )


def concat_and_cache_mla_rope_fused(
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    k_pe: torch.Tensor,
    kv_c: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    slot_mapping: torch.Tensor,
    kv_cache: torch.Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: torch.Tensor,
) -> None:
    """`mla_rope_cache`. It refuses an FP8 cache on a GPU where vLLM reads that as fnuz."""
    if str(kv_cache_dtype).startswith("fp8") and _has_fnuz(kv_cache):
        expected = "be 'auto' on gfx94x, where vLLM's FP8 caches hold fnuz codes"
        checks.fail("kv_cache_dtype", expected, repr(kv_cache_dtype))

    ntops_quant.mla_rope_cache(
        positions,
        q_pe,
        k_pe,
        kv_c,
        cos_sin_cache,
        slot_mapping,
        kv_cache,
        is_neox=is_neox,
        kv_cache_dtype=kv_cache_dtype,
        kv_cache_scale=kv_cache_scale,
    )


def scaled_fp8_quant(
    input: torch.Tensor,
    scale: torch.Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: torch.Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: torch.Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The per-tensor or the per-token cast to e4m3. `output` and padding each cost a copy."""
    checks.tensor("input", input, checks.FLOATS, ("M", "N"))
    rows = max(num_token_padding or 0, input.shape[0])

    if output is not None:
        checks.result(output, input, input.shape, torch.float8_e4m3fn, "output")

        if num_token_padding is not None:
            checks.fail("num_token_padding", "be None when `output` is given", num_token_padding)

    if scale is not None:
        checks.tensor("scale", scale, (torch.float32,))

        if scale.numel() != 1:
            got = f"shape {tuple(scale.shape)} with `group_shape` {group_shape}"
            expected = "have one element, since static scales by group are not supported"
            checks.fail("scale", expected, got)

        q, _ = ntops_quant.fp8_quant_per_tensor(input, scale)
    elif use_per_token_if_dynamic:
        q, scale = ntops_quant.fp8_quant_per_token(input, scale_ub=scale_ub)
        scale = _padded(scale, rows)
    else:
        q, scale = ntops_quant.fp8_quant_per_tensor(input)

    return _padded(q, rows) if output is None else output.copy_(q), scale


def per_token_group_quant_fp8(
    x: torch.Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: torch.Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`fp8_quant_per_group`. `out_q` costs a copy.

    A `use_ue8m0` of None is vLLM's own choice if vLLM has been imported, and else False.
    """
    dtype = torch.float8_e4m3fn if dtype is None else dtype
    checks.choice("dtype", dtype, checks.FP8_FORMATS)
    checks.tensor("x", x, checks.FLOATS, ("M", "K") if column_major_scales else None)

    if out_q is not None:
        checks.result(out_q, x, x.shape, dtype, "out_q")

    if use_ue8m0 is None and "vllm" in sys.modules:
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        use_ue8m0 = is_deep_gemm_e8m0_used()

    q, scale = ntops_quant.fp8_quant_per_group(
        x,
        group_size=group_size,
        fmt=checks.FP8_FORMATS[dtype],
        eps=eps,
        pow2_scale=bool(use_ue8m0),
        scale_layout=("tma" if tma_aligned_scales else "column") if column_major_scales else "row",
    )

    return q if out_q is None else out_q.copy_(q), scale


def _has_fnuz(tensor: torch.Tensor) -> bool:
    on_rocm = torch.version.hip is not None and getattr(tensor, "is_cuda", False)

    return on_rocm and "gfx94" in torch.cuda.get_device_properties(tensor.device).gcnArchName


def _padded(matrix: torch.Tensor, rows: int) -> torch.Tensor:
    if rows == matrix.shape[0]:
        return matrix

    return torch.cat((matrix, matrix.new_zeros((rows - matrix.shape[0], matrix.shape[1]))))
