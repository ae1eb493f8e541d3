"""Launches the GEMM of packed 4-bit weights: dense, by expert, or twice for an expert layer."""

import torch

from ntops_quant import checks, runtime, tuning
from ntops_quant.formats.int4.weight import Int4Weight
from ntops_quant.formats.mxfp4.weight import Mxfp4Weight
from ntops_quant.kernels.device.activation import gated_rows
from ntops_quant.kernels.gemm import weight_only
from ntops_quant.layers import rows as routing
from ntops_quant.layers import splits
from ntops_quant.layers.rows import Activation, Locator, Routes

Weight = Mxfp4Weight | Int4Weight
Bias = torch.Tensor | None


def linear(y: torch.Tensor, x: torch.Tensor, weight: Weight, bias: Bias, invariant: bool) -> None:
    """`y` and `x` are matrices."""
    (m, n), target = y.shape, runtime.target_of(y.device)
    tiles = tuning.packed_linear(m, n, x.shape[1], invariant, target)
    split = tiles.splits > 1
    partials = runtime.empty(y, (m, tiles.splits, n), torch.float32) if split else y[:, None]
    bias = None if bias is None else bias[None]
    _launch(
        partials[None],
        x[None],
        weight,
        bias,
        tiles,
        Locator(None, m),
        launch_dependents_early=split,
    )

    if split:
        splits.add_up(y, partials.transpose(0, 1), None)


def grouped(
    x: torch.Tensor, weight: Weight, offs: torch.Tensor | None, bias: Bias, out: torch.Tensor | None
) -> torch.Tensor:
    """Check the other arguments of a grouped GEMM against its weights, and run it."""
    (experts, n, k), device = weight.shape, weight.device

    if offs is None:
        checks.tensor("x", x, checks.HALVES, (experts, "M", k), device, " without `offs`")
    else:
        checks.tensor("x", x, checks.HALVES, ("M", k), device, " with `offs`")
        checks.tensor("offs", offs, checks.INDICES, (experts,), device)

    if bias is not None:
        checks.tensor("bias", bias, checks.PARAMETERS, (experts, n), device)

    y = checks.result(out, x, (*x.shape[:-1], n), x.dtype)

    if runtime.computes(y):
        rows = y.numel() // n
        tiles = _tiles(rows, x, weight, "plain")
        _launch(y.unsqueeze(-2), x, weight, bias, tiles, Locator(offs, rows))

    return y


def layer(
    x: torch.Tensor,
    chosen: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    weights: tuple[Weight, Weight],
    biases: tuple[Bias, Bias],
    activation: Activation,
    out: torch.Tensor | None,
    invariant: bool,
) -> torch.Tensor:
    """Check an expert layer's tensors, and run it. `chosen` is the ids, weights and map."""
    _check_weights(*weights, *biases)
    experts, hidden, inner = weights[1].shape
    routing.check(x, *chosen, hidden, weights[1].device)
    y = checks.result(out, x, x.shape, x.dtype)

    if not runtime.computes(y):
        return y

    count, rows = chosen[0].numel(), Routes(*chosen).share(experts)
    first, second = _tiles(rows, x, weights[0], "gate_up"), _tiles(rows, x, weights[1], "down")
    routes = routing.route(*chosen, experts, launch_dependents_early=first.listed)

    if invariant:
        first, second = (tiles._replace(splits=1) for tiles in (first, second))

    if routes.ends is None:
        first, second = (tiles._replace(heights=(tuning.FEW_ROUTES,)) for tiles in (first, second))

    inside, x = runtime.empty(x, (count, 1, inner)), x.reshape(-1, hidden)
    locator = Locator(routes.ends, count)
    gate_up = x, weights[0], biases[0], first, locator, routes

    if first.splits == 1:
        _launch(inside, *gate_up, activation)
    else:
        partials = runtime.empty(x, (count, first.splits, 2 * inner), torch.float32)
        _launch(partials, *gate_up, launch_dependents_early=True)
        splits.activate(inside[:, 0], partials.transpose(0, 1), activation)

    dtype = x.dtype if second.splits == 1 else torch.float32
    results = runtime.empty(x, (count, second.splits, hidden), dtype)
    _launch(
        results,
        inside[:, 0],
        weights[1],
        biases[1],
        second,
        locator,
        routes,
        down=True,
        launch_dependents_early=True,
    )
    routing.add_up(y, results.flatten(end_dim=1), routes, experts)

    return y


def _check_weights(gate_up: Weight, down: Weight, gate_up_bias: Bias, down_bias: Bias) -> None:
    experts, hidden, inner = down.shape

    if gate_up.shape != (wanted := (experts, 2 * inner, hidden)):
        checks.fail("gate_up", f"have shape {wanted} for `down` of {down.shape}", gate_up.shape)

    if inner % 16:
        checks.fail("down", "have a multiple of 16 columns", f"shape {down.shape}")

    if gate_up.device != down.device:
        checks.fail("gate_up", f"be on {down.device}, like `down`", gate_up.device)

    for name, bias, n in (
        ("gate_up_bias", gate_up_bias, 2 * inner),
        ("down_bias", down_bias, hidden),
    ):
        if bias is not None:
            checks.tensor(name, bias, checks.PARAMETERS, (experts, n), down.device)


def _tiles(rows: int, x: torch.Tensor, weight: Weight, role: str) -> tuning.PackedTiles:
    (experts, n, k), target = weight.shape, runtime.target_of(x.device)
    narrow = weight.for_kernel(x, target)[0].widen is None
    tiles = tuning.mxfp4_grouped_gemm(rows, experts, n, k, role, narrow, target)

    # Only an expert layer has kernels that add up splits.
    return tiles._replace(splits=1) if role == "plain" else tiles


def _launch(
    y: torch.Tensor,
    x: torch.Tensor,
    weight: Weight,
    bias: Bias,
    tiles: tuning.PackedTiles,
    locator: Locator,
    routes: Routes | None = None,
    activation: Activation | None = None,
    down: bool = False,
    launch_dependents_early: bool = False,
) -> None:
    """With `routes`, it is an expert layer's gate/up projection, or its `down` one."""
    target = runtime.target_of(x.device)
    form, tensors = weight.for_kernel(x, target)
    located = locator.arguments(tiles.listed, tiles.height, tiles.heights[0])
    locating = "uniform" if x.ndim == 3 else "ids" if locator.ends is None else "ends"
    locating = locating if located["table"] is None else "table"
    parts = 2 if activation and not activation.interleaved else 1
    top, order = (routes.ids.shape[1], routes.order) if routes else (1, None)
    by_ids = routes if locating == "ids" else None
    locating = "alone" if by_ids and len(by_ids.ids) == 1 else locating

    runtime.kernel(
        weight_only.premake,
        target,
        name=f"{form.name}_grouped_gemm",
        launch_dependents_early=launch_dependents_early,
        shape=(1, *weight.shape)[-3:],
        weights=form,
        activate=activation and activation.of(gated_rows),
        parts=parts,
        locating=locating,
        top=top,
        repeat=1 if down else top,
        map_size=by_ids.map_size if by_ids else 0,
        warp_size=target.warp_size,
        **tiles.settings(),
    )(
        y=y,
        x=x,
        **{
            name: None if tensor is None else tensor.unflatten(-1, (parts, -1))
            for name, tensor in (tensors | {"bias": bias}).items()
        },
        route_weights=routes.weights if routes and down else None,
        **located,
        ids=by_ids and by_ids.ids,
        expert_map=by_ids and by_ids.expert_map,
        x_rows=None if down else order,
        y_rows=order if down else None,
        first=activation.first if activation else 0.0,
        second=activation.second if activation else 0.0,
    )
