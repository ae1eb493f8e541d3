"""Humming 0.1.20 on 4-bit weights, called as vLLM 0.36 calls it.

The sort and the weighted sum are vLLM's kernels. Only the rows of Humming's tuning
table that a case reaches are compiled.
"""

import json
from typing import Any, NamedTuple

import torch

LAYER_CALLS = "moe_align_block_size, humming_forward, may_process_input, moe_fused_mul_sum"

# The activations, as expressions for Humming's kernel.
SILU = {
    "activation_type": "binary_split",
    "activation_impl": "b * __fdividef(a, 1.f + __expf(-a))",
}
SWIGLUOAI = {
    "activation_type": "binary_interleaved",
    "activation_impl": "__fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f)))"
    " * (1.f + fminf(fmaxf(b, -7.f), 7.f))",
}


class Gemm(NamedTuple):
    """One projection, set up for one number of routes."""

    config: Any
    block_rows: int
    arguments: dict[str, Any]

    def route(self, ids: torch.Tensor) -> dict[str, Any]:
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

        tables = moe_align_block_size(
            ids, self.block_rows, self.config.num_experts, ignore_invalid_experts=True
        )
        names = "sorted_ids", "expert_ids", "num_tokens_padded"

        return dict(zip(names, tables, strict=True), valid_shape_m=ids.numel())

    def process(self, x: torch.Tensor, **activation: str) -> tuple[torch.Tensor, Any]:
        """Return `x` after any activation and any cast, and that cast's scales."""
        from humming.forward import may_process_input

        x, by_group, by_token = may_process_input(self.config, x, **activation)

        return x, by_token if by_group is None else by_group

    def __call__(self, x: torch.Tensor, **routing: Any) -> torch.Tensor:
        from humming.forward import humming_forward

        return humming_forward(self.config, x, **self.arguments, **routing)


class Humming:
    """Packs `weight`, of one matrix or of experts, `weight_scale` and any `bias`, as vLLM does.

    With a `group`, the inputs are cast to FP8 in groups of that size, or by token if it is 0.
    """

    def __init__(
        self, description: dict[str, Any], group: int | None = None, **tensors: torch.Tensor
    ) -> None:
        from humming import dtypes, schema, transform, tune

        weight, dtype = tensors["weight"], torch.bfloat16
        experts, n = len(weight) if weight.ndim == 3 else None, weight.shape[-2]
        k, device = 2 * weight.element_size() * weight.shape[-1], weight.device
        self._compute: dict[str, Any] = {
            "use_batch_invariant": False,
            "use_f16_accum": False,
            "gemm_type": "indexed" if experts else "dense",
        }
        checkpoint = schema.BaseWeightSchema.from_config(description)
        weights, tensors = checkpoint.convert_humming(tensors, [n], [k], dtype, experts)
        cast = schema.HummingInputSchema()

        if group is not None:
            cast = schema.HummingInputSchema(
                a_dtype=dtypes.float8e4m3,
                input_scale_group_size=group,
                input_scale_dtype=dtypes.float32,
            )

        inputs, _ = cast.convert_humming(tensors, [n], [k], dtype, experts)
        self._config, self._tensors = transform.prepare_and_transform_humming_tensors(
            *(tensors, n, k, weights, inputs, experts),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias="bias" in tensors,
            torch_dtype=dtype,
            device=device,
        )
        self._table = tune.get_heuristics_config(self._config, **self._compute)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._locks = torch.zeros(8 * processors, dtype=torch.int32, device=device)

    def for_routes(self, routes: int) -> Gemm:
        # The launcher also looks up the entry for one row.
        table = [row for row in self._table if any(row[0] < m <= row[1] for m in (1, routes))]
        tiles = next(tiles for low, high, tiles in table if low < routes <= high)
        options = {
            "locks": self._locks,
            "compute_config": json.dumps(self._compute),
            "tuning_config": json.dumps(table),
        }

        return Gemm(self._config, tiles["block_shape"][0], {**self._tensors, **options})


def layer(
    up: Gemm,
    down: Gemm,
    activation: dict[str, str],
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    first = up.route(ids)
    second = first if down.block_rows == up.block_rows else down.route(ids)
    a, scale = up.process(x)
    h = up(a, input_scale=scale, top_k=ids.shape[1], **first)
    a, scale = down.process(h, **activation)
    routes = down(a, input_scale=scale, top_k=1, **second)

    return moe_fused_mul_sum(routes.view(*ids.shape, -1), weights)
