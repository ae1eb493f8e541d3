"""The number formats, value by value."""

import torch

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_fp8(values: torch.Tensor, fmt: str) -> torch.Tensor:
    largest = torch.finfo(FP8[fmt]).max

    return values.clamp(-largest, largest).to(FP8[fmt])


def from_e8m0(scales: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan])

    return table.to(scales.device)[scales.view(torch.uint8).int()]


def from_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Decode two codes from each byte, the low nibble first."""
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=packed.device)

    return table[torch.stack((packed & 15, packed >> 4), -1).flatten(-2).int()]


def ceil_pow2(values: torch.Tensor) -> torch.Tensor:
    fraction, _ = torch.frexp(values)

    return torch.where(fraction == 0.5, values, divide(values, fraction))


def divide(dividend: torch.Tensor | float, divisor: torch.Tensor | float) -> torch.Tensor:
    """Divide in fp32, correctly rounded: given a plain number, Torch may use a reciprocal."""
    device = next(side.device for side in (dividend, divisor) if isinstance(side, torch.Tensor))

    return torch.as_tensor(dividend, device=device) / torch.as_tensor(divisor, device=device)


def per_element(scales: torch.Tensor, shape: torch.Size, block: tuple[int, int]) -> torch.Tensor:
    """Give each element of a matrix the fp32 scale of its block."""
    scales = scales if scales.dtype == torch.float32 else from_e8m0(scales)
    rows, columns = (
        torch.arange(length, device=scales.device) // (length if size == -1 else size)
        for length, size in zip(shape, block, strict=True)
    )

    return scales[rows][:, columns]
