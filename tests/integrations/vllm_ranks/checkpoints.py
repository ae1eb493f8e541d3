"""Small checkpoints of every format, and the models of vLLM that load them."""

import contextlib

import torch
from vllm.config import LoadConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import ShardedStateLoader, reload
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.models import qwen3_moe

import ntops_quant
from benchmarks.engine.models import FP8, MODELS
from ntops_quant import reference
from ntops_quant.integrations.vllm import methods
from tests.integrations.vllm_ranks import host
from tests.integrations.vllm_ranks.fixtures import ATTENTION, distance, finish
from tests.support import E4M3, assert_same_bits, randn, random_bytes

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


def modelopt(algorithm):
    ignored = ["*self_attn*", "*mlp.gate", "lm_head"]

    return {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "group_size": 16,
        "ignore": ignored,
    }


class CompressedFp8(Fp8):
    names = "weight", "weight_scale"
    config = compressed(
        "float-quantized",
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
        {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True},
    )


class ModelOptFp8(Fp8):
    config = modelopt("FP8_PB_WO")

    def stored(self, matrix):
        return {"weight": matrix[0], "weight_scale": matrix[1][:, None, :, None]}


class ChannelFp8(Fp8):
    """Each projection of a "tensor" has a scale of its own, so the fused ones' differ."""

    names, cast = ("weight", "weight_scale"), "fp8_per_token"

    def __init__(self, method, strategy, cast=True):
        self.method, self.by_tensor = method, strategy == "tensor"
        weights = {"num_bits": 8, "type": "float", "strategy": strategy}
        inputs = weights if self.by_tensor else weights | {"strategy": "token", "dynamic": True}
        self.config = {
            "fp8": {"quant_method": "fp8", "activation_scheme": "static"},
            "modelopt": modelopt("FP8" if self.by_tensor else "FP8_PER_CHANNEL_PER_TOKEN"),
            "compressed": compressed("float-quantized", weights, inputs if cast else None),
        }[method]
        self.cast = self.cast if cast else None

    def matrix(self, n, k):
        scales = (0.05 + torch.rand(1 if self.by_tensor else n, 1)) / 256

        return (randn(n, k) * 64).to(E4M3), scales.expand(n, 1)

    def stored(self, matrix):
        codes, scales = matrix

        if self.by_tensor:
            return super().stored((codes, scales[0, 0])) | {"input_scale": torch.tensor(0.01)}

        return super().stored((codes, scales[:, 0] if self.method == "modelopt" else scales))

    def weight(self, codes, scales):
        return reference.weights.Fp8(codes, scales, (1, -1))


class Nvfp4:
    weight, cast = reference.weights.Nvfp4, None

    def __init__(self, method):
        self.divides = method == "compressed"
        form = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        self.config = (
            compressed("nvfp4-pack-quantized", form) if self.divides else modelopt("NVFP4")
        )

    def matrix(self, n, k):
        scales = random_bytes(n, k // 16, low=0x30, high=0x40).view(E4M3)

        return random_bytes(n, k // 2), scales, (0.05 + torch.rand(1)) / 16

    def stored(self, matrix):
        codes, scales, overall = matrix

        if self.divides:
            return {
                "weight_packed": codes,
                "weight_scale": scales,
                "weight_global_scale": 1 / overall,
            }

        stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall[0]}

        return stored | {"input_scale": torch.tensor(0.01)}


class Mxfp4(Fp8):
    names, config = ("weight", "weight_scale"), FP8 | {"store_dtype": "mxfp4"}
    weight, cast = reference.weights.Mxfp4, None

    def matrix(self, n, k):
        return random_bytes(n, k // 2), random_bytes(n, k // 32, low=120, high=124)


class CompressedMxfp4(Mxfp4):
    names = "weight_packed", "weight_scale"
    config = compressed(
        "mxfp4-pack-quantized",
        {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
    )


class Int4:
    """The matrices are in compressed-tensors' layout, and `stored` gives the checkpoint's."""

    weight, cast = reference.weights.Int4, None

    def __init__(self, layout, group, zeros=False, cast=False):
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
            inputs = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
            self.config = compressed("pack-quantized", form, inputs if cast else None)
            self.cast = "fp8_per_token" if cast else None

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


class Plain(Fp8):
    """For vLLM's online quantization."""

    names, config, cast = ("weight",), None, None

    def matrix(self, n, k):
        return (randn(n, k) / 8,)

    def weight(self, values):
        return reference.weights.Fp8(values, torch.ones_like(values[..., :1].float()), (1, -1))


def scaled_fp8_quant(x, scale):
    """vLLM's is a CUDA kernel."""
    return (x / scale).clamp(-448, 448).to(E4M3), scale


def qwen(form, inner):
    sizes = {"hidden_size": HIDDEN, "head_dim": 64, "num_experts": EXPERTS, "vocab_size": 64}
    sizes |= {"moe_intermediate_size": inner, "num_experts_per_tok": 2}
    model = MODELS["Qwen3-30B-A3B"]

    return model._replace(changes=ATTENTION | sizes, quantization=form.config)


def dense(form):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 256, "head_dim": 64, "vocab_size": 64}

    return qwen(form, 0)._replace(family="Qwen3", changes=ATTENTION | sizes)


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
            for projection, matrix in zip(PROJECTIONS[-len(matrices) :], matrices, strict=True)
            for name, tensor in self.form.stored(matrix).items()
        )

    def results(self, model, config, **options):
        """Return the input, the layer's result and the reference's. One route is padding."""
        x, layer = randn(2, HIDDEN), mlp(model).experts
        ids, weights = torch.tensor([[3, 0], [-1, 2]]), torch.rand(2, 2) + 0.5

        # vLLM's top-k is a CUDA kernel.
        layer.router.select_experts = lambda **_: (weights, ids.int())

        with set_forward_context(None, config):
            got = layer(hidden_states=x.clone(), router_logits=x)

        return x, got, self.expected(x, ids, weights, **options)

    def expected(self, x, ids, weights, **options):
        gate_up = each(torch.stack, [each(torch.cat, e[:-1]) for e in self.experts.values()])
        down = each(torch.stack, [e[-1] for e in self.experts.values()])
        block = {"block": options.pop("block")} if "block" in options else {}
        pair = (self.form.weight(*tensors, **block) for tensors in (gate_up, down))

        return reference.moe(x, ids, weights, *pair, input_quant=self.form.cast, **options)

    def assert_served(self, model, config, **options):
        # A rounding that differs may move an activation to the next FP8 code.
        limit = 2**-5 if self.form.cast else 2**-7

        assert distance(*self.results(model, config, **options)[1:]) < limit


@contextlib.contextmanager
def loaded(weights, model, folder, **options):
    with host.configured(model, folder, **options) as config:
        built = loading.initialize_model(config)
        # vLLM compiles its online quantization.
        with torch.compiler.set_stance("force_eager"):
            weights.load(built)

            if hasattr(mlp(built), "gate") and not model.quantization:
                built.load_weights([("model.layers.0.mlp.gate.weight", randn(EXPERTS, HIDDEN))])

            finish(mlp(built), config)

        yield built, config


def with_options(monkeypatch, **options):
    """Build the experts as a model with these options would."""
    build = qwen3_moe.FusedMoEFactory
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", lambda **given: build(**given | options))


def served(model):
    return isinstance(mlp(model).experts.routed_experts.quant_method, methods.Method)


def assert_reloads_and_save(model, config, new, folder):
    before = [parameter.data_ptr() for parameter in mlp(model).parameters()]
    reload.initialize_layerwise_reload(model)
    new.load(model)
    reload.finalize_layerwise_reload(model, config.model_config)
    layerwise = {name: tensor.clone() for name, tensor in mlp(model).state_dict().items()}

    # A direct reload loads into the packed tensors' memory.
    assert direct.reloads_directly(mlp(model))

    reload.start_reload(mlp(model))
    new.load(model)
    reload.finish_reload(mlp(model), config.model_config, torch.device("cpu"))

    for name, tensor in mlp(model).state_dict().items():
        # Not every checkpoint here has these, and they then stay uninitialised.
        if not any(part in name for part in ("gate.", "shape", "qzeros")):
            assert_same_bits(tensor, layerwise[name])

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
