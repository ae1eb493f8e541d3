"""Makes a kernel read one row past its input, which `scripts/sanitize.sh` must notice."""

import types

import torch

import ntops_quant

if __name__ == "__main__":
    x = torch.ones(8, 128, device="cuda")
    longer = types.SimpleNamespace(
        __cuda_array_interface__=x.__cuda_array_interface__ | {"shape": (9, 128)}
    )
    ntops_quant.fp8_quant_per_group(torch.as_tensor(longer, device="cuda"))
    torch.cuda.synchronize()
