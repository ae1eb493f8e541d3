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


def to_e2m1(values: torch.Tensor) -> torch.Tensor:
    # A tie goes down from an even code and up from an odd one.
    codes = 8 * values.signbit().int()

    for code in range(7):
        midpoint = (E2M1[code] + E2M1[code + 1]) / 2
        codes += values.abs() >= midpoint if code % 2 else values.abs() > midpoint

    return pack_nibbles(codes)


def from_e2m1(packed: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=packed.device)

    return table[unpack_nibbles(packed)]


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack((packed % 16, packed // 16), -1).flatten(-2).int()


def ceil_pow2(values: torch.Tensor) -> torch.Tensor:
    fraction, _ = torch.frexp(values)

    return torch.where(fraction == 0.5, values, divide(values, fraction))


def divide(dividend: torch.Tensor | float, divisor: torch.Tensor | float) -> torch.Tensor:
    """Divide in fp32, correctly rounded: given a plain number, Torch may use a reciprocal."""
    device = next(side.device for side in (dividend, divisor) if isinstance(side, torch.Tensor))

    return torch.as_tensor(dividend, device=device) / torch.as_tensor(divisor, device=device)


def block_amax(x: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """Return the largest magnitude in each block of the last two axes."""
    largest = x.float().abs()

    for axis, size in _blocked_axes(x.shape, block):
        lines = largest.movedim(axis, -1)
        lines = torch.nn.functional.pad(lines, (0, -lines.shape[-1] % size))
        largest = lines.unflatten(-1, (-1, size)).amax(-1).movedim(-1, axis)

    return largest


def per_element(scales: torch.Tensor, shape: torch.Size, block: tuple[int, int]) -> torch.Tensor:
    """Give each element of a tensor of `shape` the fp32 scale of its block."""
    scales = from_e8m0(scales) if scales.itemsize == 1 else scales.float()

    for axis, size in _blocked_axes(shape, block):
        scales = scales.index_select(axis, torch.arange(shape[axis], device=scales.device) // size)

    return scales


def _blocked_axes(shape: torch.Size, block: tuple[int, int]) -> list[tuple[int, int]]:
    axes = [(axis, block[axis]) for axis in (-2, -1) if block[axis] != 1]

    return [(axis, shape[axis] if size == -1 else size) for axis, size in axes]
