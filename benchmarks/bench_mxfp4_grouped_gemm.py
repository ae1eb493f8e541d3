"""T1 on gpt-oss-20b's gate/up projection, with random routing.

We take rows sorted by expert and find our tiles on the device, inside the timing. The rivals gather
their rows, as they do in vLLM, from routing tables that are built outside the timing.
"""

import dataclasses
import functools
import types
from typing import Any

import torch
import torch.nn.functional as F

import ntops_quant
from benchmarks.case import Case, Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference

# Input sets take turns with this many layers, so that few tokens do not find their experts in L2.
LAYERS = 2


class Layer:
    """One projection's checkpoint tensors, and each side's packing of them."""

    def __init__(self, experts: int, n: int, k: int, index: int, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(index)
        options: dict[str, Any] = {"dtype": torch.uint8, "device": device, "generator": generator}
        self.blocks = torch.randint(256, (experts, n, k // 2), **options)
        self.scales = torch.randint(118, 126, (experts, n, k // 32), **options)

    @functools.cached_property
    def ours(self) -> ntops_quant.Mxfp4Weight:
        return ntops_quant.pack_mxfp4_weight(self.blocks, self.scales)

    @functools.cached_property
    def triton_kernels(self) -> tuple[Any, Any, Any]:
        from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

        return _swizzle_mxfp4(self.blocks, self.scales)

    @functools.cached_property
    def marlin(self) -> Tensors:
        """Pad N and K to multiples of 256, as vLLM does for Marlin, and repack."""
        from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

        experts, n, groups = self.scales.shape
        blocks = F.pad(self.blocks, (0, -groups % 8 * 16, 0, -n % 256))
        scales = F.pad(self.scales, (0, -groups % 8, 0, -n % 256), value=120)

        # It repacks a whole layer, so it gets a down projection too.
        down = (experts, scales.shape[2] * 32)
        down_blocks = blocks.new_zeros((*down, blocks.shape[1] // 4))
        down_scales = blocks.new_full((*down, blocks.shape[1] // 64), 120)
        layer = types.SimpleNamespace(params_dtype=torch.bfloat16)
        weight, _, scales, *_ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            layer, blocks, down_blocks, scales, down_scales, None, None
        )

        return weight, scales


_layer = functools.lru_cache(LAYERS)(Layer)


@dataclasses.dataclass(frozen=True)
class Experts(Case):
    op = "mxfp4_grouped_gemm"
    axes = "tokens, experts x N x K"
    arithmetic = "bf16"

    tokens: int
    experts: int = 32
    n: int = 5760
    k: int = 2880
    top: int = 4

    @property
    def name(self) -> str:
        return f"{self.tokens}, {self.experts}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.top * self.n * self.k

    def inputs(self, index: int, device: torch.device) -> Inputs:
        tokens = randn(self.tokens, self.k, device=device)
        weights, ids = torch.rand(self.tokens, self.experts, device=device).topk(self.top)
        order = ids.flatten().argsort(stable=True)

        return {
            "layer": _layer(self.experts, self.n, self.k, index % LAYERS, device),
            "tokens": tokens,
            "ids": ids,
            "weights": weights,
            "order": order,
            "x": tokens[order // self.top],
            "offs": ids.flatten().bincount(minlength=self.experts).cumsum(0).int(),
        }

    def traffic(self, inputs: Inputs) -> int:
        weights = inputs["ids"].unique().numel() * self.n * self.k * 17 // 32

        return weights + len(inputs["x"]) * 2 * (self.k + self.n)

    def expected(self, inputs: Inputs) -> Tensors:
        weight = inputs["layer"].blocks, inputs["layer"].scales

        return (reference.mxfp4_grouped_gemm(inputs["x"].float(), weight, inputs["offs"]),)

    def ours(self, inputs: Inputs) -> Run:
        x, weight, offs = inputs["x"], inputs["layer"].ours, inputs["offs"]

        return Run(lambda: ntops_quant.mxfp4_grouped_gemm(x, weight, offs))

    def rivals(self) -> dict[str, Rival]:
        return {
            "triton_kernels": Rival("triton_kernels.matmul_ogs", self._triton_kernels),
            "marlin": Rival("moe_wna16_marlin_gemm", self._marlin),
        }

    def _triton_kernels(self, inputs: Inputs) -> Run:
        # Importing this makes vLLM's bundled `triton_kernels` importable.
        from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as moe

        # isort: split
        from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig, matmul_ogs

        x, (weight, flex, scales) = inputs["tokens"], inputs["layer"].triton_kernels
        precision = PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))
        routing, gather, _ = moe.make_routing_data(inputs["ids"], inputs["weights"], self.experts)

        return Run(
            lambda: matmul_ogs(
                x, weight, None, routing, gather_indx=gather, precision_config=precision
            ),
            lambda y: (y.reshape(-1, y.shape[-1])[:, : self.n],),
        )

    def _marlin(self, inputs: Inputs) -> Run:
        from vllm import _custom_ops as ops
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        weight, scales = inputs["layer"].marlin
        x = F.pad(inputs["tokens"], (0, -self.k % 256))
        n, rows = self.n + -self.n % 256, self.tokens * self.top
        block = next((size for size in (8, 16, 32, 48) if rows / self.experts / size < 0.9), 64)
        routes, experts, count = moe_align_block_size(inputs["ids"].int(), block, self.experts)
        unused = ("b_bias", "a_scales", "global_scale", "b_qzeros", "g_idx", "perm")
        gemm = functools.partial(
            ops.moe_wna16_marlin_gemm,
            **dict.fromkeys(unused),
            b_qweight=weight,
            b_scales=scales,
            workspace=marlin_utils.marlin_make_workspace_new(x.device, 4),
            sorted_token_ids=routes,
            expert_ids=experts,
            num_tokens_past_padded=count,
            topk_weights=inputs["weights"],
            moe_block_size=block,
            top_k=self.top,
            mul_topk_weights=False,
            b_q_type=scalar_types.float4_e2m1f,
            size_m=self.tokens,
            size_n=n,
            size_k=x.shape[1],
            is_k_full=True,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )

        return Run(
            lambda: gemm(x, x.new_empty((rows, n))), lambda y: (y[inputs["order"], : self.n],)
        )


CASES = (
    *(Experts(tokens) for tokens in (1, 16, 128, 1024, 8192)),
    *(Experts(tokens, headline=False) for tokens in (4, 64, 256, 512, 2048, 4096)),
    # gpt-oss-120b's down projection, and Qwen3-30B-A3B's gate/up.
    *(Experts(tokens, 128, 2880, 2880, headline=False) for tokens in (32, 2048)),
    *(Experts(tokens, 128, 1536, 2048, top=8, headline=False) for tokens in (8, 1024)),
)
SMALL = (Experts(5, 4, 48, 96, top=2),)
