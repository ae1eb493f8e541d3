"""Random FP8 expert weights, by block or by channel, which every side reads as they are."""

from typing import Any, NamedTuple

import torch

from benchmarks.harness.case import cached, own_generator

BLOCK = [128, 128]


class Projection(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes


@cached(2)
def projection(
    experts: int, n: int, k: int, device: torch.device, by_channel: bool = False
) -> Projection:
    """All input sets share it: it is many times the L2 cache, and they choose other experts."""
    options: dict[str, Any] = {"device": device, "generator": own_generator(k, device)}
    codes = torch.empty((experts, n, k), dtype=torch.float8_e4m3fn, device=device)

    for some in codes.split(32):
        some.copy_(torch.randn(some.shape, dtype=torch.bfloat16, **options))

    blocks = (n, 1) if by_channel else (n // 128, k // 128)

    return Projection(codes, (torch.rand(experts, *blocks, **options) + 0.5) / k**0.5)


def tma_aligned(scales: torch.Tensor) -> torch.Tensor:
    """Lay activation scales out as DeepGEMM reads them: column-major, in columns of 16 bytes."""
    rows = len(scales)

    return scales.new_empty_strided(scales.shape, (1, rows + -rows % 4)).copy_(scales)
