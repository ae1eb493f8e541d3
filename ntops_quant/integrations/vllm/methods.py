"""Puts our method in front of the one that vLLM picks for a quantized layer.

vLLM's own keeps its parameters and loaders, so vLLM shards and loads, and adds up the ranks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.reload import inplace

from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.vllm import hooked, layers, sources
from ntops_quant.integrations.vllm.packed import Packed
from ntops_quant.integrations.vllm.sources import Source

_SAVE, _FINALIZE = ShardedStateLoader.save_model, inplace.finalize_model_weights


class Method:
    noun: ClassVar[str]  # In the log.
    suffix: ClassVar[str]  # Of the operators' names, and its key in `--quantization-config`.
    prefixes: ClassVar[tuple[str, ...]]  # Of each weight's parameters.

    supports_pre_processed_weights = False

    def __init__(self, stock: Any, source: Source, dtype: torch.dtype) -> None:
        vars(self).update(vars(stock))
        self._stock, self._source, self._dtype = stock, source, dtype
        self._packed = [Packed(source, prefix, dtype) for prefix in self.prefixes]
        self._options: dict[str, Any] = {
            "input_quant": source.spec.input_quant,
            "pow2_scale": bool(source.spec.pow2_scale),
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }

    @classmethod
    def names(cls, source: Source) -> tuple[str, str]:
        """Return the kind of layer, and the operator that serves it."""
        kind, name = source.kind, source.spec.format

        if source.spec.input_quant and FORMATS[name].decodes:
            kind = f"{name.upper()} {{}} with FP8 inputs"

        return kind.format(cls.noun), f"{name}_{cls.suffix}"

    @staticmethod
    def shapes(source: Source, layer: Any) -> list[tuple[int, int]]:
        """Return `(N, K)` of each weight on this rank."""
        raise NotImplementedError

    @staticmethod
    def obstacles(source: Source, layer: Any) -> Mapping[str, object]:
        raise NotImplementedError

    @staticmethod
    def traits(layer: Any) -> list[str]:
        """Return the entries of `BY_DEFAULT` that hold for the layer, beyond its kind."""
        return []

    def trial(self, layer: Any, device: torch.device) -> tuple[Any, Callable[[int], Any], int]:
        """Return what else chooses the kernels, a call for so many tokens, and the most tokens."""
        raise NotImplementedError

    def prepare(self, layer: Any) -> None:
        """Do what has to follow the first packing."""

    def check(self, layer: Any) -> None:
        """Check parameters that were copied in, already packed."""
        for weight in self._packed:
            weight.check(layer)

    def quantize(self, layer: Any) -> None:
        """Have vLLM's online method quantize the layer, and leave it like a loaded checkpoint."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._source.online:
            # vLLM calls an online method as each layer arrives, and once more for the model.
            if getattr(layer, "_already_called_process_weights_after_loading", False):
                return

            self.quantize(layer)

        reloading = bool(self._packed[0].names)

        for weight in self._packed:
            weight.pack(layer)

        if not reloading:
            self.prepare(layer)

        tensors = [tensor for weight in self._packed for tensor in weight.tensors(layer)]
        key, call, most = self.trial(layer, tensors[0].device)
        forms = ((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
        layers.runs(*self.names(self._source))

        with torch.no_grad():
            layers.warm_up((key, self._source.spec, self._dtype, *forms), call, most)

        for weight in self._packed:
            weight.forget(layer)


def take_over(module: Any, ours: type[Method]) -> None:
    """Serve the layers whose methods this module of vLLM resolves."""
    stock = module.resolve_quant_method

    def resolve(config: Any, layer: Any, prefix: str) -> Any:
        method = stock(config, layer, prefix)
        source = sources.of(method, layer)

        if source is None or ours.names(source)[1] not in hooked:
            return method

        layers.accounted.add(layer)

        # vLLM honours such a wish as it picks a kernel. Only an online method shows it to us.
        if not source.online and (asked := _asked(config, layer, prefix, ours.suffix)):
            source = sources.with_inputs(source, asked.activation)

        shapes, dtype = ours.shapes(source, layer), layer.params_dtype
        unfit = (FORMATS[source.spec.format].obstacle(source.spec, *shape) for shape in shapes)
        obstacles = {reason: True for reason in unfit if reason} | {
            **source.obstacles,
            **ours.obstacles(source, layer),
            f"the activations are {dtype}": dtype.itemsize != 2,
        }

        if not layers.serves(*ours.names(source), obstacles, *ours.traits(layer)):
            return method

        classes: Any = ours, type(method)

        return _in_front(*classes)(method, source, dtype)

    module.resolve_quant_method = resolve
    ShardedStateLoader.save_model = staticmethod(_save)
    inplace.finalize_model_weights = _finalize_packed_reload


def _asked(config: Any, layer: Any, prefix: str, kind: str) -> Any:
    """Return the layer's entry in `--quantization-config`, if that sets an `activation`."""
    if (online := config.online_quantization_config) is None:
        return None

    spec = getattr(online.args, kind)

    if online.args.targets:
        target = online._resolve_targets_quant_method_metadata(prefix, type(layer))
        spec = target and target[3]

    return spec if spec and "activation" in spec.fields_set else None


@functools.cache
def _in_front(ours: type, stock: type) -> type:
    # vLLM's loaders go by the name of the class, as when they transpose a checkpoint's tensors.
    return type(stock.__name__, (ours, stock), {"__module__": ours.__module__})


def _served(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, Method]]:
    for layer in model.modules():
        if isinstance(method := vars(layer).get("quant_method"), Method):
            yield layer, method


def _save(model: torch.nn.Module, *arguments: Any, **options: Any) -> None:
    """vLLM loads a sharded state into layers that are not yet packed, so it is saved unpacked.

    Any other `state_dict` stays packed: the offloader runs a layer on a copy of one.
    """
    with contextlib.ExitStack() as hooks:
        for layer, method in _served(model):
            # Torch marks a hook with an attribute, which a bound method cannot take.
            for hook in (functools.partial(weight.unpack_state) for weight in method._packed):
                hooks.enter_context(layer.register_state_dict_post_hook(hook))

        _SAVE(model, *arguments, **options)


def _finalize_packed_reload(model: torch.nn.Module) -> None:
    """With `is_checkpoint_format=False`, vLLM has copied into the packed tensors directly."""
    for layer, method in _served(model):
        method.check(layer)

    _FINALIZE(model)
