"""Launches the MXFP4 GEMM, alone or as a projection of an expert layer."""

from typing import Any, NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.kernels.gemm.mxfp4_grouped_gemm import premake
from ntops_quant.torch.mxfp4_spread import MAX_SPREAD
from ntops_quant.torch.mxfp4_weight import Mxfp4Weight


class Routes(NamedTuple):
    """An expert layer's routing."""

    ids: torch.Tensor
    weights: torch.Tensor
    expert_map: torch.Tensor | None
    order: torch.Tensor | None = None  # The route of each row, if the rows are sorted by expert.

    @property
    def map_size(self) -> int:
        return 0 if self.expert_map is None else len(self.expert_map)


class Activation(NamedTuple):
    name: str = ""
    alpha: float = 0.0
    limit: float = 0.0


def multiply(
    x: torch.Tensor,
    weight: Mxfp4Weight,
    bias: torch.Tensor | None,
    ends: torch.Tensor | None,
    routes: Routes | None = None,
    activation: Activation = Activation(),  # noqa: B008
    *,
    y: torch.Tensor | None = None,
    invariant: bool = False,
) -> torch.Tensor:
    """With `routes`, it is the gate/up projection if it has an `activation`, else the down one."""
    (experts, n, k), target = weight.shape, runtime.target_of(x.device)
    m = routes.ids.numel() if routes else x.shape[-2]
    role = "plain" if routes is None else "gate_up" if activation.name else "down"
    locating = "uniform" if x.ndim == 3 else "ids" if ends is None else "ends"
    relative = weight.spread <= MAX_SPREAD[x.dtype]

    # A map leaves this rank its share of the routes.
    rows = m * experts if locating == "uniform" else m
    rows = -(-rows * experts // routes.map_size) if routes and routes.map_size else rows
    tiles = tuning.mxfp4_grouped_gemm(rows, experts, n, k, role, relative, target)

    if locating == "ids":
        tiles = tiles._replace(heights=(tuning.FEW_ROUTES,))

    if invariant or role != "down":
        tiles = tiles._replace(splits=1)

    if y is None:
        shape = m * tiles.splits, n // 2 if role == "gate_up" else n
        y = runtime.empty(x, shape, x.dtype if tiles.splits == 1 else torch.float32)

    def in_parts(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(-1, (2 if activation.name == "silu" else 1, -1))

    # An absent tensor has a stand-in, which the kernel leaves alone.
    matrix, vector = weight.tops, weight.tops[0]
    routing: dict[str, Any] = {"order": vector, "expert_map": vector}
    routing |= {"ids": matrix, "route_weights": matrix, "ends": vector if ends is None else ends}

    if routes is not None:
        given = zip(("ids", "route_weights", "expert_map", "order"), routes, strict=True)
        routing |= {name: tensor for name, tensor in given if tensor is not None}

    runtime.kernel(
        premake,
        target,
        experts=experts,
        n=n,
        k=k,
        top=routes.ids.shape[1] if routes else 1,
        map_size=routes.map_size if routes else 0,
        locating=locating,
        role=role,
        act=activation.name,
        relative=relative,
        has_bias=bias is not None,
        ptx=target.ptx,
        **tiles._asdict(),
    )(
        words=in_parts(weight.words),
        scales=in_parts(weight.scales),
        tops=in_parts(weight.tops),
        bias=in_parts(weight.tops if bias is None else bias),
        x=x if x.ndim == 3 else x[None],
        y=y if y.ndim == 3 else y[None],
        tiles=_row_tiles(locating, m, experts, tiles.heights[0]),
        alpha=activation.alpha,
        limit=activation.limit,
        **routing,
    )

    return y


def _row_tiles(locating: str, m: int, experts: int, tallest: int) -> int:
    """Return the most row tiles that any routing can need."""
    height = 1 << tallest.bit_length() - 1

    if locating == "uniform":
        return experts * -(-m // height)

    # A tile for each expert's first row, then full ones.
    busy = m if locating == "ids" else min(m, experts)

    return busy + (m - busy) // height
