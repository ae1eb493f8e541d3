"""The hooks through which transformers' `from_pretrained` and `save_pretrained` reach us."""

import logging
from typing import Any

import torch
from transformers import modeling_utils
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from ntops_quant.integrations.transformers import experts, grouped, report, rules, saving, skeleton

_LOGGER = logging.getLogger("ntops_quant")

register_quantization_config(saving.METHOD)(saving.Config)


class NothingQuantized(Exception):
    """Stops a load before any weight is read, so that transformers can do it alone."""


@register_quantizer(saving.METHOD)
class Quantizer(HfQuantizer):
    """Its configuration may wrap a checkpoint's own as `declared`, and ask to `dequantize`."""

    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)

        # The loader then casts each tensor to its parameter's dtype, and we make those to match.
        self.pre_quantized = False

    def validate_environment(self, *_: Any, **options: Any) -> None:
        self._weights_only = options.get("weights_only", getattr(self, "_weights_only", True))

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        self._pending = model, dtype, options["checkpoint_files"]

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """This is the first hook that knows the model, the files and the renamings together."""
        if "_pending" not in vars(self):
            return conversions

        (model, dtype, files), settings = (
            self.__dict__.pop("_pending"),
            vars(self.quantization_config),
        )
        tensors: dict[str, torch.Tensor] = {}

        for file in files:
            tensors |= modeling_utils.load_state_dict(file, "cpu", self._weights_only, False)

        self._plan = skeleton.Skeleton(
            model, tensors, conversions, settings.get("declared", settings)
        )

        if not self._plan.weights and "declared" in settings:
            raise NothingQuantized

        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "A quantized checkpoint must be loaded whole; got `distributed_config`."
            )

        if settings.get("dequantize"):
            return self._plan.prepare(report.ASKED)

        return self._plan.prepare(None if dtype in rules.HALVES else f"the model runs in {dtype}")

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        plan = self.__dict__.pop("_plan")
        plan.finish()
        report.decoded(plan.decoded)
        report.looped(grouped.fuse(model))

        if self.declare(model) is None:
            del model.hf_quantizer
        else:
            model.is_quantized = True
            model.quantization_method = self.quantization_config.quant_method

        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[None, dict]:
        """`save_pretrained` calls this before it writes the configuration."""
        self.declare(model, warn=not getattr(model, "_hf_peft_config_loaded", False))

        return None, {}

    def declare(self, model: Any, warn: bool = False) -> Any:
        """Make the model's configuration describe its layers, and return that description."""
        config, warning = saving.describe(model)
        self.is_compileable = not any(isinstance(m, experts.LoopedExperts) for m in model.modules())

        if config is None:
            vars(model.config).pop("quantization_config", None)
        else:
            self.quantization_config = model.config.quantization_config = config

        if warn and warning:
            _LOGGER.warning(warning)

        return config


def attach(model: Any) -> None:
    """Make `save_pretrained` describe the layers, whose codes would else be taken for weights."""
    model.hf_quantizer = Quantizer(saving.Config())

    # A base model may be saved by the model around it, which would not warn.
    model.hf_quantizer.declare(model, warn=model.base_model is model)
