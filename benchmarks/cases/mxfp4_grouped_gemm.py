"""T1 on gpt-oss-20b's gate/up projection, with random routing.

We take rows sorted by expert and find our tiles on the device, inside the timing. The rivals gather
their rows, as they do in vLLM, from routing tables that are built outside the timing.
"""

import dataclasses
import functools

import torch
import torch.nn.functional as F

import ntops_quant
from benchmarks.cases.common import mxfp4_weights
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, randn
from ntops_quant import reference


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
    down: bool = False  # Whether this is a layer's down projection, and not its gate/up one.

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
        sizes = (self.n, self.k) if self.down else (self.k, self.n // 2)
        layer = mxfp4_weights.layer(self.experts, *sizes, index % mxfp4_weights.LAYERS, device)

        return {
            "layer": layer,
            "projection": layer.down if self.down else layer.gate_up,
            "tokens": tokens,
            "ids": ids,
            "weights": weights,
            "order": order,
            "x": tokens[order // self.top],
            "offs": (ids.reshape(-1, 1) <= torch.arange(self.experts, device=device)).sum(0).int(),
        }

    def traffic(self, inputs: Inputs) -> int:
        weights = inputs["ids"].unique().numel() * self.n * self.k * 17 // 32

        return weights + len(inputs["x"]) * 2 * (self.k + self.n)

    def expected(self, inputs: Inputs) -> Tensors:
        weight = inputs["projection"].checkpoint

        return (reference.mxfp4_grouped_gemm(inputs["x"].float(), weight, inputs["offs"]),)

    def ours(self, inputs: Inputs) -> Run:
        x, weight, offs = inputs["x"], inputs["projection"].ours, inputs["offs"]

        return Run(lambda: ntops_quant.mxfp4_grouped_gemm(x, weight, offs))

    def rivals(self) -> dict[str, Rival]:
        return {
            "triton_kernels": Rival("triton_kernels.matmul_ogs", self._triton_kernels),
            "marlin": Rival("moe_wna16_marlin_gemm", self._marlin, slow_start=True),
            "humming": Rival("humming_forward", self._humming, ("humming", "vllm")),
        }

    def _humming(self, inputs: Inputs) -> Run:
        x, ids = inputs["tokens"], inputs["ids"].int()
        gemm = inputs["projection"].humming.for_routes(ids.numel())
        routing = gemm.route(ids)

        return Run(lambda: gemm(x, top_k=self.top, **routing), lambda y: (y[inputs["order"]],))

    def _triton_kernels(self, inputs: Inputs) -> Run:
        # Importing this makes vLLM's bundled `triton_kernels` importable.
        from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as moe

        # isort: split
        from triton_kernels.matmul_ogs import matmul_ogs

        x, (weight, precision, _) = inputs["tokens"], inputs["layer"].triton_kernels[self.down]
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

        weight, scales, _ = inputs["layer"].marlin[self.down]
        x = F.pad(inputs["tokens"], (0, -self.k % (128 if self.down else 256)))
        n, rows = self.n + -self.n % 256, self.tokens * self.top
        block = next((size for size in (8, 16, 32, 48) if rows / self.experts / size < 0.9), 64)
        routes, experts, count = moe_align_block_size(inputs["ids"].int(), block, self.experts)
        unused = ("b_bias", "global_scale", "b_qzeros")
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
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )

        return Run(
            lambda: gemm(x, x.new_empty((rows, n))), lambda y: (y[inputs["order"], : self.n],)
        )


CASES = (
    *(Experts(tokens) for tokens in (1, 16, 128, 1024, 8192)),
    *(Experts(tokens, headline=False) for tokens in (4, 64, 256, 384, 512, 768, 2048, 4096, 16384)),
    # gpt-oss-120b's down projection, and Qwen3-30B-A3B's gate/up.
    *(Experts(tokens, 128, 2880, 2880, down=True, headline=False) for tokens in (1, 32, 2048)),
    *(Experts(tokens, 128, 1536, 2048, top=8, headline=False) for tokens in (8, 1024)),
)
SMALL = (Experts(5, 4, 48, 96, top=2),)
