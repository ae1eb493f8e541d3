"""Quantizes SmolLM2 with the casts, and runs it on the kernels: python -m examples.smollm2.

Its hidden size, 576, is no multiple of 128, so FP8 has short blocks, and INT4 groups of 64.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, DynamicLayer

import ntops_quant
from ntops_quant.integrations.transformers import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS: tuple[str, ...] = ("bf16", "fp8", "mxfp4", "int4", "nvfp4")
WEIGHTS += ("mxfp4+fp8_per_group", "mxfp4+fp8_per_token", "int4+fp8_per_token")  # W4A8.
CACHES = ("bf16", "fp8", "e5m6")

# Two chapters of Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain).
TEXT = Path(__file__).with_name("alice.txt")
WINDOW = 1024


class QuantizedCacheLayer(DynamicLayer):
    """Holds bytes, with a scale for each token and head, and gives the attention their values."""

    def __init__(self, fmt: str) -> None:
        super().__init__()
        self.fmt, self.scales = fmt, DynamicLayer()

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        codes, scales = zip(self._encode(keys), self._encode(values), strict=True)

        return tuple(map(self._decode, super().update(*codes), self.scales.update(*scales)))

    def _encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        encode = ntops_quant.e5m6_encode if self.fmt == "e5m6" else ntops_quant.fp8_quant_per_token
        codes, scale = encode(x)

        return codes.view(torch.uint8), scale

    def _decode(self, codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if self.fmt == "e5m6":
            return ntops_quant.e5m6_decode(codes, scale)

        return ntops_quant.fp8_dequant(codes.view(torch.float8_e4m3fn), scale, block=(1, -1))


def load(weights: str, device: str, name: str = MODEL) -> Any:
    """The embedding, which is also the output layer, stays in bf16."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.to(device)

    if weights == "bf16":
        return model

    quantize, _, input_quant = weights.partition("+")
    model = convert(model, quantize=quantize)

    for layer in model.modules() if input_quant else ():
        if hasattr(layer, "spec"):
            layer.spec = layer.spec.but(input_quant=input_quant)

    return model


def new_cache(model: Any, fmt: str) -> Cache:
    count = model.config.num_hidden_layers
    layers: Any = [
        DynamicLayer() if fmt == "bf16" else QuantizedCacheLayer(fmt) for _ in range(count)
    ]

    return Cache(layers=layers)


def read_text(name: str = MODEL, windows: int = 4) -> torch.Tensor:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]

    return ids[: windows * WINDOW].view(windows, WINDOW)


@torch.no_grad()
def measure(model: Any, fmt: str, windows: torch.Tensor) -> dict[str, float]:
    """Return the perplexity, and the bytes of the weights and of a token in the cache."""
    losses = []

    for ids in windows.to(model.device)[:, None]:
        cache = new_cache(model, fmt)
        losses.append(float(model(ids, labels=ids, past_key_values=cache).loss))

    parts: list[Any] = [*cache.layers, *(getattr(layer, "scales", None) for layer in cache.layers)]
    cached = sum(part.keys.nbytes + part.values.nbytes for part in parts if part is not None)

    return {
        "perplexity": round(math.exp(sum(losses) / len(losses)), 3),
        "weight_bytes": sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        "cache_bytes_per_token": cached // windows.shape[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=WEIGHTS, default="fp8")
    parser.add_argument("--cache", choices=CACHES, default="bf16")
    parser.add_argument("--prompt", help="continue this text instead of measuring the perplexity")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add to the prompt")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    if device == "cpu":
        print("Without a GPU, a token takes minutes. `python -m benchmarks.perplexity` is quicker.")

    model = load(options.weights, device)

    if options.prompt is None:
        return print(measure(model, options.cache, read_text()))

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(options.prompt, return_tensors="pt").to(device)
    cache = new_cache(model, options.cache)
    ids = model.generate(**inputs, past_key_values=cache, max_new_tokens=options.tokens)
    print(tokenizer.decode(ids[0]))


if __name__ == "__main__":
    main()
