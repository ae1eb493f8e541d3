"""vLLM's entry point. It stands outside the package, so that switched off it imports nothing."""

import os


def register() -> None:
    if os.environ.get("NTOPS_QUANT_VLLM", "").strip():
        from ntops_quant.integrations import vllm

        vllm.install()
