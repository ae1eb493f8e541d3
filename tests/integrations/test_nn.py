import copy

import pytest
import torch

import ntops_quant
from ntops_quant import nn, reference
from tests.support import (
    BF16,
    DEVICE,
    E4M3,
    F16,
    F32,
    assert_close,
    assert_same_bits,
    checkpoint,
    randn,
)


def linear(k, n):
    return torch.nn.Linear(k, n, device=DEVICE, dtype=BF16)


def test_casting_a_model_leaves_codes_and_scales_alone():
    layer = nn.Fp8Linear.from_linear(linear(160, 24))
    scale, x = layer.weight.scales.clone(), randn(2, 3, 160, dtype=F16)
    dtypes = {name: tensor.dtype for name, tensor in layer.half().state_dict().items()}
    want = reference.fp8_linear(x.float(), layer.weight.codes, scale, bias=layer.bias)

    assert dtypes == {"weight": E4M3, "weight_scale_inv": F32, "bias": F16}
    assert_close(layer(x), want, F16, atol=2**-9)
    assert layer.to("meta").weight.codes.is_meta


def test_a_static_activation_scale():
    weight, scale = reference.fp8_quant_per_tensor(randn(24, 64))
    x, fixed = randn(2, 3, 64), torch.tensor(0.004, device=DEVICE)
    layer = nn.Fp8Linear(weight, scale[0], block=(-1, -1), activation_scale=fixed)
    codes = reference.fp8_quant_per_tensor(x, fixed)[0]

    assert_close(layer(x), codes.float() @ weight.float().T * fixed * scale, BF16, atol=2**-9)


def test_mxfp4_linear_round_trips_under_checkpoint_names():
    plain, x = linear(64, 24), randn(2, 3, 64)
    first, second = nn.Mxfp4Linear.from_linear(plain), nn.Mxfp4Linear.from_linear(linear(64, 24))
    state = copy.deepcopy(first).state_dict()
    second.load_state_dict(state)
    weight = reference.mxfp4_dequant(*reference.mxfp4_quant(plain.weight.data, scale_mode="even"))

    assert set(state) == {"weight_blocks", "weight_scales", "bias"}
    assert_close(second(x), x.float() @ weight.float().T + plain.bias.data, BF16)


def test_tensors_that_do_not_fit_are_refused_when_a_module_is_made():
    weight, scale = reference.fp8_quant_per_block(randn(256, 128))
    experts = ntops_quant.pack_mxfp4_weight(*checkpoint(2, 64, 32))

    with pytest.raises(ValueError, match=r"`scales` must have shape \(2, 1\)"):
        nn.Fp8Linear(weight, scale.T)

    with pytest.raises(ValueError, match="`gate_up` must have shape"):
        nn.Mxfp4Experts(experts, experts)

    with pytest.raises(ValueError, match=r"`weight` must have shape \(N, K\)"):
        nn.Mxfp4Linear(experts)


def test_loading_never_takes_one_format_for_another():
    plain = linear(128, 16)
    codes, scale = reference.fp8_quant_per_block(plain.weight.data, pow2_scale=True)
    tensors = codes, (scale.log2().round() + 127).byte()
    floats, e8m0 = nn.Fp8Linear.from_linear(linear(128, 16)), nn.Fp8Linear(*tensors, plain.bias)
    before = copy.deepcopy(floats.state_dict())

    with pytest.raises(RuntimeError, match=r"torch.uint8 scales .*; got .*float32"):
        e8m0.load_state_dict(before)

    with pytest.raises(TypeError, match=r"`codes` must have dtype .*; got torch.bfloat16"):
        floats.load_state_dict(before | plain.state_dict())


LINEARS = nn.Fp8Linear, nn.Mxfp4Linear, nn.Int4Linear, nn.Nvfp4Linear


@pytest.mark.parametrize("kind", LINEARS)
def test_codes_are_never_taken_for_weights(kind):
    weight, x = kind.from_linear(linear(128, 128)).weight, randn(2, 128)
    reads = (
        lambda: torch.nn.functional.linear(x, weight.bfloat16()),
        lambda: torch.einsum("mk,nk->mn", x, weight.to(x)),
        lambda: weight.data.float(),
        lambda: weight[0],
    )

    for read in reads:
        with pytest.raises((TypeError, AttributeError)):
            read()


@pytest.mark.parametrize("kind", LINEARS)
def test_a_weight_that_is_not_finite_is_refused(kind):
    (layer := linear(128, 8)).weight.data[7, 127] = torch.nan

    with pytest.raises(ValueError, match="must be finite"):
        kind.from_linear(layer)


def test_quantizing_gives_the_bytes_of_the_casts():
    weight = (layer := linear(160, 130)).weight.data
    weight *= torch.logspace(-6, 3, 130, device=DEVICE)[:, None]
    weight[:, 128:] = 0
    pairs = [(nn.Fp8Linear.from_linear(layer), reference.fp8_quant_per_block(weight))]

    for mode in ("floor", "ceil", "even"):
        want = reference.mxfp4_quant(weight[None], scale_mode=mode)
        pairs.append((nn.Mxfp4Linear.from_linear(layer, mode), want))

    for ours, want in pairs:
        for got, tensor in zip(ours.weight.state_dict().values(), want, strict=True):
            assert_same_bits(got, tensor)


def test_int4_linear_round_trips_under_checkpoint_names():
    plain, x = linear(64, 24), randn(2, 3, 64)
    first, second = (nn.Int4Linear.from_linear(layer, 32) for layer in (plain, linear(64, 24)))
    state = copy.deepcopy(first).half().state_dict()
    second.load_state_dict(state | {"bias": plain.bias})
    scale = state["weight_scale"].float().repeat_interleave(32, 1)
    weight = (plain.weight.data.float() / scale).round().clamp(-8, 7) * scale

    assert set(state) == {"weight_packed", "weight_scale", "weight_shape", "bias"}
    assert state["weight_scale"].dtype == BF16 and state["weight_shape"].tolist() == [24, 64]
    assert_close(second(x), x.float() @ weight.to(BF16).float().T + plain.bias.data, BF16)

    with pytest.raises(ValueError, match="its width 96 is no multiple of 64"):
        nn.Int4Linear.from_linear(linear(96, 8), 64)

    with pytest.raises(RuntimeError, match="in groups of 64"):
        nn.Int4Linear.from_linear(plain, 64).load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "clamped_silu", "limit": 0.5},
        {"activation": "situ", "gate_cap": 0.5, "up_cap": 0.25},
    ],
)
@pytest.mark.parametrize("fmt", ["fp8", "mxfp4", "int4"])
def test_experts_take_their_options_and_survive_a_cast(fmt, options):
    weights = randn(2, 64, 32) / 4, randn(2, 32, 32) / 4
    x, ids = randn(2, 32), torch.tensor([[1], [0]], device=DEVICE)

    if fmt == "fp8":
        options = options | {"block": (32, 32), "pow2_scale": True}
        casts = [reference.fp8_quant_per_block(w.flatten(0, 1), block=(32, 32)) for w in weights]
        given = [cast[index].unflatten(0, (2, -1)) for index in (0, 1) for cast in casts]
        layer = nn.Fp8Experts(*given, **options)
    elif fmt == "mxfp4":
        given = [reference.mxfp4_quant(weight) for weight in weights]
        layer = nn.Mxfp4Experts(*(ntops_quant.pack_mxfp4_weight(*g) for g in given), **options)
    else:
        casts = [reference.int4_quant(weight, group_size=32) for weight in weights]
        packed = [ntops_quant.pack_int4_weight(codes[..., :16], scale) for codes, scale in casts]
        given = [ntops_quant.unpack_int4_weight(w, layout="compressed-tensors") for w in packed]
        layer = nn.Int4Experts(*packed, **options)

    routes = ids, torch.ones_like(ids, dtype=F32)
    want = getattr(reference, f"{fmt}_moe")(x, *routes, *given, **options).float()
    layer.half().load_state_dict(copy.deepcopy(layer).state_dict())

    assert (layer(x, *routes) - want).norm() < (0.05 if fmt == "fp8" else 0.01) * want.norm()
