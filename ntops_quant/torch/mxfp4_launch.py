"""Launches the MXFP4 GEMM, alone or as a projection of an expert layer."""

from typing import NamedTuple

import torch

from ntops_quant import runtime, tuning
from ntops_quant.formats import mxfp4_tile
from ntops_quant.kernels.device import activation as activations
from ntops_quant.kernels.gemm import weight_only
from ntops_quant.torch.mxfp4_spread import MAX_SPREAD
from ntops_quant.torch.mxfp4_weight import Mxfp4Weight

_ACTIVATIONS = {"silu": activations.silu_halves, "swigluoai": activations.swigluoai}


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

    parts, top = 2 if activation.name == "silu" else 1, routes.ids.shape[1] if routes else 1
    dtype = str(x.dtype).removeprefix("torch.") if relative else None
    order, by_ids = routes.order if routes else None, routes if locating == "ids" else None

    runtime.kernel(
        weight_only.premake,
        target,
        shape=weight.shape,
        weights=mxfp4_tile.weight_format(dtype, target.ptx, target.free_joins),
        activate=_ACTIVATIONS.get(activation.name),
        parts=parts,
        locating=locating,
        top=top,
        repeat=top if role == "gate_up" else 1,
        map_size=by_ids.map_size if by_ids else 0,
        warp_size=target.warp_size,
        **tiles.settings(),
    )(
        y=y.unflatten(-2, (-1, tiles.splits)),
        x=x,
        codes=weight.words.unflatten(-1, (parts, -1)),
        scales=weight.scales.unflatten(-1, (parts, -1)),
        tops=weight.tops.unflatten(-1, (parts, -1)),
        bias=None if bias is None else bias.unflatten(-1, (parts, -1)),
        route_weights=routes.weights if routes and role == "down" else None,
        ends=ends,
        ids=by_ids and by_ids.ids,
        expert_map=by_ids and by_ids.expert_map,
        x_rows=order if role == "gate_up" else None,
        y_rows=order if role == "down" else None,
        alpha=activation.alpha,
        limit=activation.limit,
    )

    return y
