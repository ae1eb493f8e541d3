"""FP8, INT4 and MXFP4 checkpoints, loaded by vLLM's own models and held to the references."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F
from vllm.config import LoadConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.model_loader import ShardedStateLoader, reload
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models import qwen3_moe

import ntops_quant
from benchmarks.engine.models import FP8, MODELS, fill
from ntops_quant import reference
from ntops_quant.integrations import vllm as plugin
from ntops_quant.integrations.vllm import layers, methods, sources
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.fixtures import ATTENTION, DEEPSEEK, distance, finish
from tests.support import randn, random_bytes

EXPERTS, HIDDEN = 4, 128
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
OTHERS = r".*(self_attn\..*|mlp\.gate|lm_head)$"


class Fp8:
    names, config, cast = ("weight", "weight_scale_inv"), FP8, "fp8_per_group"

    def matrix(self, n, k):
        return reference.fp8_quant_per_block(randn(n, k) * (0.05 + torch.rand(()) / 4))

    def stored(self, matrix):
        return dict(zip(self.names, matrix, strict=True))

    def weight(self, codes, scales, block=128):
        for axis in (-2, -1):
            scales = scales.repeat_interleave(128 // block, axis)

        return reference.weights.Fp8(codes, scales, (block, block))


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}

    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": group},
        "ignore": [f"re:{OTHERS}"],
    }


class CompressedFp8(Fp8):
    names = "weight", "weight_scale"
    config = compressed(
        "float-quantized",
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
        {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True},
    )


class Mxfp4(Fp8):
    names, config = ("weight", "weight_scale"), FP8 | {"store_dtype": "mxfp4"}
    weight, cast = reference.weights.Mxfp4, None

    def matrix(self, n, k):
        return random_bytes(n, k // 2), random_bytes(n, k // 32, low=120, high=124)


class Int4:
    """The matrices are in compressed-tensors' layout, and `stored` gives the checkpoint's."""

    weight, cast = reference.weights.Int4, None

    def __init__(self, layout, group, zeros=False):
        self.layout, self.group, self.zeros = layout, group, zeros
        self.config = {"quant_method": layout, "bits": 4, "group_size": group}

        if layout == "gptq":
            self.config |= {"sym": True, "desc_act": False, "dynamic": {f"-:{OTHERS}": {}}}
            self.config["modules_in_block_to_quantize"] = [
                f"mlp.{expert}{name}" for name in PROJECTIONS for expert in ("", "experts.0.")
            ]
        elif layout == "awq":
            self.config |= {"zero_point": True, "version": "gemm"}
            self.config["modules_to_not_convert"] = ["self_attn", "mlp.gate"]
        else:
            form = {"num_bits": 4, "type": "int", "symmetric": not zeros, "strategy": "channel"}
            form |= {"strategy": "group", "group_size": group} if group > 0 else {}
            self.config = compressed("pack-quantized", form)

    def matrix(self, n, k):
        groups = k // self.group if self.group > 0 else 1
        words, scales = random_bytes(n, k // 2).view(torch.int32), randn(n, groups) / 32
        zeros = random_bytes(n // 8, 4 * groups).view(torch.int32)

        return words, scales, zeros if self.zeros else None

    def stored(self, matrix):
        weight = ntops_quant.pack_int4_weight(*matrix, layout="compressed-tensors")
        tensors = ntops_quant.unpack_int4_weight(weight, layout=self.layout)

        if self.layout == "compressed-tensors":
            names = "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"
            tensors = *tensors, torch.tensor(weight.shape)
        else:
            names = "qweight", "scales", "qzeros", "g_idx"
            groups = torch.arange(weight.shape[1], dtype=torch.int32) // weight.group_size
            tensors = *tensors, groups if self.layout == "gptq" else None

        return {name: t for name, t in zip(names, tensors, strict=True) if t is not None}


def qwen(form, inner):
    sizes = {"hidden_size": HIDDEN, "head_dim": 64, "num_experts": EXPERTS, "vocab_size": 64}
    sizes |= {"moe_intermediate_size": inner, "num_experts_per_tok": 2}
    model = MODELS["Qwen3-30B-A3B"]

    return model._replace(changes=ATTENTION | sizes, quantization=form.config)


def mlp(model):
    return model.model.layers[0].mlp


def each(join, matrices):
    return [None if parts[0] is None else join(parts) for parts in zip(*matrices, strict=True)]


class Checkpoint:
    def __init__(self, form, inner, prefixes=tuple(f"experts.{e}." for e in range(EXPERTS))):
        shapes = (inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)
        self.form = form
        self.experts = {prefix: [form.matrix(*shape) for shape in shapes] for prefix in prefixes}

    def load(self, model):
        model.load_weights(
            (f"model.layers.0.mlp.{prefix}{projection}.{name}", tensor.clone())
            for prefix, matrices in self.experts.items()
            for projection, matrix in zip(PROJECTIONS, matrices, strict=True)
            for name, tensor in self.form.stored(matrix).items()
        )

    def results(self, model, config, **options):
        """Return the input, the layer's result and the reference's. One route is padding."""
        x, layer = randn(2, HIDDEN), mlp(model).experts
        ids, weights = torch.tensor([[3, 0], [-1, 2]]), torch.rand(2, 2) + 0.5
        gate_up = each(torch.stack, [each(torch.cat, e[:2]) for e in self.experts.values()])
        down = each(torch.stack, [e[2] for e in self.experts.values()])

        # vLLM's top-k is a CUDA kernel.
        layer.router.select_experts = lambda **_: (weights, ids.int())

        with set_forward_context(None, config):
            got = layer(hidden_states=x.clone(), router_logits=x)

        block = {"block": options.pop("block")} if "block" in options else {}
        pair = (self.form.weight(*tensors, **block) for tensors in (gate_up, down))

        return x, got, reference.moe(x, ids, weights, *pair, input_quant=self.form.cast, **options)

    def assert_served(self, model, config, **options):
        # A rounding that differs may move an activation to the next FP8 code.
        limit = 2**-5 if self.form.cast else 2**-7

        assert distance(*self.results(model, config, **options)[1:]) < limit


@contextlib.contextmanager
def loaded(weights, model, folder, **options):
    with host.configured(model, folder, **options) as config:
        built = loading.initialize_model(config)
        weights.load(built)
        finish(built, config)

        yield built, config


def with_options(monkeypatch, **options):
    """Build the experts as a model with these options would."""
    build = qwen3_moe.FusedMoEFactory
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", lambda **given: build(**given | options))


def served(model):
    return isinstance(mlp(model).experts.routed_experts.quant_method, methods.Method)


CASES = {
    "fp8": (Fp8(), 256, "fp8_moe"),
    "compressed fp8": (CompressedFp8(), 256, "fp8_moe"),
    "mxfp4": (Mxfp4(), 64, "mxfp4_moe"),
    "compressed int4": (Int4("compressed-tensors", 32), 64, "int4_moe"),
    "compressed int4, zeros": (Int4("compressed-tensors", 32, zeros=True), 64, "int4_moe"),
    "gptq": (Int4("gptq", 64), 128, "int4_moe"),
    "awq": (Int4("awq", 32, zeros=True), 64, "int4_moe"),
}

# Tensor parallelism cuts through their groups, so vLLM halves those, and holds them as bytes.
CUT = {
    "gptq, cut": (Int4("gptq", 64), 64, "int4_moe"),
    "awq, cut": (Int4("awq", 64, zeros=True), 64, "int4_moe"),
}


@pytest.mark.parametrize(
    ("case", "expert_parallel"),
    [*((c, False) for c in CASES | CUT), *((c, True) for c in ("fp8", "mxfp4", "gptq"))],
)
def test_sharded_experts_add_up(case, expert_parallel, tmp_path, log):
    form, inner, operator = (CASES | CUT)[case]
    weights, options = Checkpoint(form, inner), {"enable_expert_parallel": expert_parallel}

    with loaded(weights, qwen(form, inner), tmp_path, **options) as (model, config):
        weights.assert_served(model, config)

    assert any(line.endswith(f" with {operator}") for line in log)


@pytest.mark.parametrize(("inner", "ranks", "block"), [(128, 2, 64), (128, 4, 32)])
def test_fp8_blocks_shrink_with_a_ranks_share(inner, ranks, block, tmp_path, monkeypatch):
    weights = Checkpoint(form := Fp8(), inner)
    with_options(monkeypatch, tp_size=ranks)

    # Of four ranks, our two stand for the first half.
    for matrices in weights.experts.values():
        matrices[2][0].view(torch.uint8)[:, 2 * block :] = 0

    with loaded(weights, qwen(form, inner), tmp_path) as (model, config):
        assert mlp(model).experts.routed_experts.w2_weight_scale_inv.shape[1] == HIDDEN // block
        weights.assert_served(model, config, block=block)


def test_fp8_experts_cast_to_powers_of_two_if_vllm_would(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "is_deep_gemm_e8m0_used", lambda: True)
    weights = Checkpoint(form := Fp8(), 256)

    with loaded(weights, qwen(form, 256), tmp_path) as (model, config):
        right, wrong = (
            distance(*weights.results(model, config, pow2_scale=p)[1:]) for p in (True, False)
        )

    assert right < wrong / 2


SITU = {"activation": "situ", "activation_situ_beta": 0.5}


@pytest.mark.parametrize(
    ("case", "theirs", "ours"),
    [
        ("fp8", {"swiglu_limit": 0.5}, {"activation": "clamped_silu", "limit": 0.5}),
        ("mxfp4", {"swiglu_limit": 0.5}, {"activation": "clamped_silu", "limit": 0.5}),
        ("gptq", SITU, {"activation": "situ", "gate_cap": 0.5, "up_cap": None}),
        (
            "mxfp4",
            SITU | {"activation_situ_linear_beta": 1.0},
            {"activation": "situ", "gate_cap": 0.5, "up_cap": 1.0},
        ),
    ],
)
def test_the_models_activation_is_used(case, theirs, ours, tmp_path, monkeypatch):
    with_options(monkeypatch, **theirs)
    weights = Checkpoint(*(sizes := CASES[case][:2]))

    with loaded(weights, qwen(*sizes), tmp_path) as (model, config):
        weights.assert_served(model, config, **ours)


def test_shared_experts_and_the_routed_scaling_count_once(tmp_path, monkeypatch):
    monkeypatch.delenv(plugin.WARM_UP)
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
    sizes |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    weights = Checkpoint(Fp8(), 256)

    with host.configured(DEEPSEEK._replace(changes=DEEPSEEK.changes | sizes), tmp_path) as config:
        fill(model := loading.initialize_model(config))
        weights.load(model)
        Checkpoint(Fp8(), 256, ["shared_experts."]).load(model)
        finish(model, config)
        x, got, want = weights.results(model, config)
        shared = tensor_model_parallel_all_reduce(mlp(model).shared_experts(x))

        assert served(model)
        assert distance(got, 2.5 * want + shared) < 2**-5 < distance(got, 2.5 * want) / 2


@pytest.mark.parametrize("case", ["fp8", "compressed int4, zeros", "gptq", "awq, cut"])
def test_experts_are_reloaded_in_place_and_saved(case, tmp_path):
    form, inner, _ = (CASES | CUT)[case]
    new = Checkpoint(form, inner)

    with loaded(Checkpoint(form, inner), qwen(form, inner), tmp_path) as (model, config):
        assert_reloads_and_save(model, config, new, tmp_path)

    with restored(qwen(form, inner), tmp_path) as (model, config):
        new.assert_served(model, config)


def assert_reloads_and_save(model, config, new, folder):
    before = [parameter.data_ptr() for parameter in mlp(model).parameters()]
    reload.initialize_layerwise_reload(model)
    new.load(model)
    reload.finalize_layerwise_reload(model, config.model_config)
    ShardedStateLoader.save_model(mlp(model), str(folder))

    assert {parameter.data_ptr() for parameter in mlp(model).parameters()} == {*before}


@contextlib.contextmanager
def restored(model, folder):
    with host.configured(model, folder) as config:
        built = loading.initialize_model(config)
        ShardedStateLoader(LoadConfig("sharded_state")).load_weights(
            mlp(built), config.model_config
        )
        finish(built, config)

        yield built, config


@pytest.mark.parametrize(
    "form",
    [
        Int4("compressed-tensors", 32),
        Int4("compressed-tensors", -1),
        Int4("compressed-tensors", 64, zeros=True),
        Int4("gptq", 64),
        Int4("awq", 32, zeros=True),
    ],
    ids=lambda form: f"{form.layout}-{form.group}",
)
def test_sharded_int4_linears_add_up(form, tmp_path, monkeypatch, log):
    def assert_served(model, weights):
        gate, up, down = weights.experts[""]
        inside = F.silu(reference.int4_linear(x, gate)) * reference.int4_linear(x, up)

        assert distance(mlp(model)(x), reference.int4_linear(inside, down)) < 2**-7

    if form.layout == "awq":
        form.config["modules_to_not_convert"] = ["self_attn"]

        # That is vLLM's choice on CUDA.
        monkeypatch.setattr(auto_awq, "AutoAWQLinearMethod", auto_awq.AutoAWQMarlinLinearMethod)

    sizes = {"hidden_size": HIDDEN, "intermediate_size": 128, "head_dim": 64, "vocab_size": 64}
    x, dense = randn(3, HIDDEN), qwen(form, 128)._replace(family="Qwen3", changes=ATTENTION | sizes)
    first, second = (Checkpoint(form, 128, [""]) for _ in range(2))

    with loaded(first, dense, tmp_path) as (model, config):
        assert_reloads_and_save(model, config, second, tmp_path)
        assert_served(model, second)

        if form.layout == "awq":
            traced = torch.compile(mlp(model).gate_up_proj, fullgraph=True, backend="aot_eager")

            assert torch.equal(traced(x)[0], mlp(model).gate_up_proj(x)[0])

    with restored(dense, tmp_path) as (model, _):
        assert_served(model, second)

    assert log == ["ntops_quant serves INT4 linear layers with int4_linear"]


@pytest.mark.parametrize("layout", ["gptq", "compressed-tensors"])
def test_vllm_itself_refuses_act_order(layout, tmp_path):
    form = Int4(layout, 32)

    if layout == "gptq":
        form.config["desc_act"] = True
    else:
        form.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    with (
        pytest.raises(ValueError, match=r"desc_act|actorder"),
        host.configured(qwen(form, 128), tmp_path),
    ):
        pass


@pytest.mark.parametrize(("case", "declared"), [("fp8", True), ("mxfp4", True), ("gptq", False)])
def test_experts_of_any_format_add_their_biases(case, declared, tmp_path, monkeypatch):
    with_options(monkeypatch, has_bias=declared)
    weights = Checkpoint(*(sizes := CASES[case][:2]))
    gate_up, down = randn(EXPERTS, 2 * sizes[1]), randn(EXPERTS, HIDDEN)

    with host.configured(qwen(*sizes), tmp_path, enable_expert_parallel=True) as config:
        weights.load(model := loading.initialize_model(config))
        layer = mlp(model).experts.routed_experts
        layer.w13_bias.copy_(gate_up[layer._expert_map >= 0])
        layer.w2_bias.copy_(down[layer._expert_map >= 0])
        finish(model, config)
        weights.assert_served(model, config, gate_up_bias=gate_up, down_bias=down)


def test_a_reload_may_not_bring_biases_that_graphs_would_leave_out(tmp_path):
    weights = Checkpoint(*(sizes := CASES["gptq"][:2]))

    with loaded(weights, qwen(*sizes), tmp_path) as (model, config):
        mlp(model).experts.routed_experts.w2_bias.fill_(1)

        with pytest.raises(RuntimeError, match="must have no biases"):
            finish(model, config)


def test_batch_invariance_reaches_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "envs", types.SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    weights, moe, asked = Checkpoint(form := Fp8(), 256), ntops_quant.moe, []
    monkeypatch.setattr(ntops_quant, "moe", lambda *a, **k: asked.append(k) or moe(*a, **k))

    with loaded(weights, qwen(form, 256), tmp_path) as (model, config):
        weights.assert_served(model, config)

    assert [options["batch_invariant"] for options in asked] == [True]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu"}, "the activation gelu"),
        ({"swiglu_alpha": 1.702}, "the activation silu"),
        ({"apply_router_weight_on_input": True}, "apply to the input"),
    ],
)
def test_other_experts_are_left_with_a_reason(options, reason, tmp_path, monkeypatch, log):
    with_options(monkeypatch, **options)

    with host.configured(qwen(Fp8(), 256), tmp_path) as config:
        assert not served(loading.initialize_model(config))

    assert [line.endswith(reason) for line in log] == [True]


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("fp8", "block-FP8 experts"),
        ("gptq", "INT4 experts"),
        ("mxfp4", "MXFP4 experts beyond gpt-oss"),
    ],
)
@pytest.mark.parametrize("ahead", [False, True])
def test_all_serves_what_the_table_says(case, kind, ahead, tmp_path, monkeypatch, log):
    assert {kind, "INT4 linear layers"} <= set(plugin.BY_DEFAULT)

    monkeypatch.setitem(plugin.BY_DEFAULT, kind, ahead)
    monkeypatch.setattr(layers, "_on_hopper", lambda: True)
    monkeypatch.setenv(plugin.SWITCH, "all")

    with host.configured(qwen(*CASES[case][:2]), tmp_path) as config:
        assert served(loading.initialize_model(config)) is ahead

    assert [f"name {CASES[case][2]} in" in line for line in log] == [True] * (not ahead)
