"""T3 on the gated norms of Qwen3-Next (width 128) and Mamba2 (groups of 1024, gate first)."""

import dataclasses
from collections.abc import Callable

import torch

import ntops_quant
from benchmarks.cases.common import inductor
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, as_tuple, cached, randn
from ntops_quant import reference

EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Norm(Case):
    op = "rms_norm_gated"
    axes = "rows x width"

    rows: int
    width: int
    group: int | None = None  # A grouped norm gates first.
    residual: bool = False

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.width}" + ", residual" * self.residual

    def inputs(self, index: int, device: torch.device) -> Inputs:
        x, z, residual = (randn(self.rows, self.width, device=device) for _ in range(3))

        return {
            "x": x,
            "weight": randn(self.width, device=device),
            "z": z,
            "residual": residual if self.residual else None,
            "eps": EPS,
            "group_size": self.group,
            "norm_before_gate": self.group is None,
        }

    def traffic(self, inputs: Inputs) -> int:
        return inputs["x"].nbytes * (5 if self.residual else 3) + inputs["weight"].nbytes

    def expected(self, inputs: Inputs) -> Tensors:
        return as_tuple(reference.rms_norm_gated(**inputs))

    def ours(self, inputs: Inputs) -> Run:
        return Run(lambda: ntops_quant.rms_norm_gated(**inputs))

    def rivals(self) -> dict[str, Rival]:
        # With a residual, vLLM runs its Triton kernel under Inductor too.
        if self.residual:
            return {"vllm_triton": Rival("FusedRMSNormGated.forward_cuda", _fused_triton)}

        return {
            "vllm_triton": Rival("RMSNormGated.forward_cuda", _triton),
            "inductor": Rival("torch.compile(RMSNormGated.forward_static)", self._inductor),
        }

    def _inductor(self, inputs: Inputs) -> Run:
        x, z, weight, compiled = inputs["x"], inputs["z"], inputs["weight"], _compiled(self)

        return Run(lambda: compiled(x, z, weight, EPS, x.dtype, self.group, self.group is None))


@cached(1)
def _compiled(case: Norm) -> Callable[..., torch.Tensor]:
    from vllm.model_executor.layers.layernorm import RMSNormGated

    return inductor.compiled(RMSNormGated.forward_static)


def _triton(inputs: Inputs) -> Run:
    from vllm.third_party.flash_linear_attention.ops.layernorm_guard import rmsnorm_fn

    arguments = {name: value for name, value in inputs.items() if name != "residual"}

    return Run(lambda: rmsnorm_fn(bias=None, **arguments))


def _fused_triton(inputs: Inputs) -> Run:
    from vllm.third_party.flash_linear_attention.ops.kda import rms_norm_gated

    # It writes its result over `x`, which must not reach the other side.
    x, z, weight, residual = inputs["x"].clone(), inputs["z"], inputs["weight"], inputs["residual"]

    return Run(lambda: rms_norm_gated(x, z, weight, None, residual=residual, prenorm=True, eps=EPS))


CASES = (
    *(Norm(rows, 128) for rows in (32, 4096, 262144)),
    *(Norm(rows, 8192, group=1024) for rows in (64, 8192)),
    Norm(4096, 7168),
    Norm(4096, 128, residual=True),
    Norm(4096, 7168, residual=True),
    *(Norm(rows, 128, headline=False) for rows in (512, 32768, 1048576)),
    Norm(777, 8192, group=1024, headline=False),
    Norm(16, 7168, headline=False),
    Norm(2048, 5120, headline=False),
)
SMALL = (Norm(9, 128), Norm(2, 256, group=128), Norm(3, 96, residual=True))
