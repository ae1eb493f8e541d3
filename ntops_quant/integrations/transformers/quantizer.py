"""The hooks through which transformers' `from_pretrained` reaches us."""

from typing import Any

import torch
from transformers import modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from ntops_quant import checks
from ntops_quant.formats.config import METHOD
from ntops_quant.integrations.transformers import (
    accounting,
    describing,
    experts,
    layers,
    report,
    skeleton,
)

register_quantization_config(METHOD)(describing.Config)


class NothingQuantized(Exception):
    """Stops a load before any weight is read, so that transformers can do it alone."""


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Its configuration may wrap a checkpoint's own as `declared`, and ask to `dequantize`."""

    is_trainable = False
    is_compileable = True
    origin: accounting.Origin | None = None

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.pre_quantized = False  # The loader then reads a tensor only when it is asked to.

    def validate_environment(self, *_: Any, **options: Any) -> None:
        self._weights_only = options.get("weights_only", getattr(self, "_weights_only", True))

    # These come before transformers looks for the files: the first in 5.17, the second in 5.27.
    update_tp_plan = update_attn_implementation = staticmethod(describing.unguarded)

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        self._pending = model, dtype, options["checkpoint_files"]

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """This is the first hook that knows the model, the files and the renamings together."""
        if "_pending" not in vars(self):
            return conversions

        model, dtype, files = self.__dict__.pop("_pending")
        settings = vars(self.quantization_config)
        config, tensors = settings.get("declared", settings), dict[str, torch.Tensor]()

        for file in files:
            tensors |= modeling_utils.load_state_dict(file, "cpu", self._weights_only, False)

        plan = skeleton.Skeleton(model, tensors, conversions, config)

        # A configuration that claims codes has its tensors accounted for, even if none is found.
        if plan.weights or config:
            self._plan = plan, config, accounting.unused(plan)
            accounting.check_complete(plan)

        if not plan.weights and "declared" in settings:
            raise NothingQuantized

        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "A quantized checkpoint must be loaded whole; got `distributed_config`."
            )

        if settings.get("dequantize"):
            return plan.prepare(report.ASKED)

        return plan.prepare(None if dtype in checks.HALVES else f"the model runs in {dtype}")

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        plan, config, spare = self.__dict__.pop("_plan")
        plan.finish()
        report.layers("dequantizes {}", plan.decoded)
        report.layers("runs {} one at a time, slowly", plan.looped)

        if not layers.ours(model):
            del model.hf_quantizer, model.config.quantization_config

            return model

        self.origin = accounting.origin(plan, config, describing.specs(model), spare)
        attach(model)
        model.is_quantized, model.quantization_method = True, self.quantization_config.quant_method

        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True


def attach(model: Any) -> None:
    """Describe a model's layers in its configuration.

    Unpickling the quantizer imports this package, so that a copy is saved rightly too.
    """
    config = describing.declare(model, describing.describe(model))

    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(config)

    slow = experts.LoopedExperts, layers.Unpacked
    model.hf_quantizer.quantization_config = config
    model.hf_quantizer.is_compileable = not any(isinstance(m, slow) for m in model.modules())
