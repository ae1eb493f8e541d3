"""T4 on DeepSeek-V3's attention: `q_pe` and `k_pe` are slices, positions and slots are random."""

import dataclasses
from collections.abc import Callable

import torch

import ntops_quant
from benchmarks.harness.case import Case, Inputs, Rival, Run, Tensors, cached, randn
from ntops_quant import reference

LATENT, ROTARY, HEAD = 512, 64, 192


@dataclasses.dataclass(frozen=True)
class Rope(Case):
    op = "mla_rope_cache"
    axes = "tokens x heads"
    rtol = atol = 0.0

    tokens: int
    heads: int
    cache: str = "auto"
    neox: bool = False
    page: int = 64
    pages: int = 4096
    context: int = 163840

    @property
    def name(self) -> str:
        cache = "" if self.cache == "auto" else f", {self.cache}"

        return f"{self.tokens}x{self.heads}{cache}" + ", neox" * self.neox

    def inputs(self, index: int, device: torch.device) -> Inputs:
        table, cache = _shared(self, device)
        slots = torch.randperm(self.pages * self.page, device=device)[: self.tokens].clone()
        cache.flatten(0, 1)[slots] = 0

        return {
            "positions": torch.randint(self.context, (self.tokens,), device=device),
            "q_pe": randn(self.tokens, self.heads, HEAD, device=device)[..., -ROTARY:],
            "k_pe": randn(self.tokens, LATENT + ROTARY, device=device)[:, -ROTARY:],
            "kv_c": randn(self.tokens, LATENT, device=device),
            "cos_sin_cache": table,
            "slot_mapping": slots,
            "kv_cache": cache,
            "is_neox": self.neox,
            "kv_cache_dtype": self.cache,
            "kv_cache_scale": torch.full((1,), 0.03, device=device),
        }

    def traffic(self, inputs: Inputs) -> int:
        rotated = 2 * (inputs["q_pe"].nbytes + inputs["k_pe"].nbytes)
        rows = inputs["kv_cache"][0, 0].nbytes + inputs["cos_sin_cache"][0].nbytes

        return rotated + inputs["kv_c"].nbytes + self.tokens * rows

    def expected(self, inputs: Inputs) -> Tensors:
        reference.mla_rope_cache(**inputs)

        return self._written(inputs)

    def ours(self, inputs: Inputs) -> Run:
        return self._run(inputs, lambda: ntops_quant.mla_rope_cache(**inputs))

    def rivals(self) -> dict[str, Rival]:
        return {
            "vllm_fused": Rival("concat_and_cache_mla_rope_fused", self._fused),
            "vllm_chain": Rival("rotary_embedding, concat_and_cache_mla", self._chain),
        }

    def _fused(self, inputs: Inputs) -> Run:
        from vllm import _custom_ops as ops

        return self._run(inputs, lambda: ops.concat_and_cache_mla_rope_fused(**inputs))

    def _chain(self, inputs: Inputs) -> Run:
        from vllm import _custom_ops as ops

        positions, q, k, latent, table, slots, cache, neox, dtype, scale = inputs.values()

        def call() -> None:
            ops.rotary_embedding(positions, q, k[:, None], ROTARY, table, neox)
            ops.concat_and_cache_mla(latent, k, cache, slots, dtype, scale)

        return self._run(inputs, call)

    def _run(self, inputs: Inputs, call: Callable[[], None]) -> Run:
        return Run(call, lambda _: self._written(inputs))

    def _written(self, inputs: Inputs) -> Tensors:
        entries = inputs["kv_cache"].flatten(0, 1)[inputs["slot_mapping"]]
        entries = entries if self.cache == "auto" else entries.view(torch.float8_e4m3fn)

        return inputs["q_pe"], inputs["k_pe"], entries


@cached(1)
def _shared(case: Rope, device: torch.device) -> Tensors:
    """Return the table and the cache. True rotations keep repeated calls' values in range."""
    frequencies = 10000.0 ** -(torch.arange(0, ROTARY, 2, device=device) / ROTARY)
    angles = torch.arange(case.context, device=device)[:, None] * frequencies
    dtype = torch.bfloat16 if case.cache == "auto" else torch.uint8

    return (
        torch.cat((angles.cos(), angles.sin()), 1).bfloat16(),
        torch.zeros(case.pages, case.page, LATENT + ROTARY, dtype=dtype, device=device),
    )


CASES = (
    Rope(1, 128),
    Rope(64, 16),
    Rope(256, 128),
    Rope(8192, 16),
    Rope(8192, 128),
    Rope(8192, 16, "fp8"),
    *(Rope(tokens, 16, headline=False) for tokens in (8, 1000, 32768)),
    *(Rope(tokens, 128, headline=False) for tokens in (32, 2048)),
    Rope(1024, 64, headline=False),
    Rope(1024, 20, headline=False),
    Rope(8192, 16, neox=True, headline=False),
)
SMALL = tuple(Rope(3, 4, cache, pages=2, context=50) for cache in ("auto", "fp8"))
