"""Rounds weights to INT4 without calibration data, with the scales that lose least."""

import torch

# The trial scales, relative to the one that just spans a group.
_FACTORS = [1 + step / 80 for step in range(-12, 8)]

_AT_ONCE = 1 << 18  # The trials of so many weights stay in a CPU's cache.


def quantize(weight: torch.Tensor, group: int, zero_points: bool) -> list[torch.Tensor]:
    """Return unsigned codes `[N, K]`, and scales and zero points `[N, K / group]`."""
    groups = weight.reshape(-1, group)
    batches = groups.split(max(1, _AT_ONCE * (1 if weight.is_cpu else 64) // group))
    results = zip(*(_search(batch, zero_points) for batch in batches), strict=True)

    return [torch.cat(parts).view(len(weight), -1) for parts in results]


def _search(groups: torch.Tensor, zero_points: bool) -> tuple[torch.Tensor, ...]:
    x = groups.float()
    low, high = x.amin(1, True).clamp(max=0), x.amax(1, True).clamp(min=0)

    # Without a zero point, a scale's sign gives the code -8 to the side that reaches further.
    span = (high - low) / 15 if zero_points else torch.where(high > -low, high, low) / -8

    # An error in a large weight costs a model more than one in a small weight.
    importance = x.square() + x.square().mean(1, True)

    def rounded(scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        return (x / scale).round_().add_(zero).clamp_(0, 15)

    # The codes are rounded against the scales as they are stored.
    scales = torch.stack([(span * factor).to(groups.dtype).float() for factor in _FACTORS])
    scales = scales.masked_fill(scales == 0, 2**-24)
    zeros, errors = torch.full_like(scales, 8), []

    # Each scale is tried with the two zero points that centre the group best.
    if zero_points:
        below = (7.5 - (high + low) / 2 / scales).floor()
        scales, zeros = torch.cat([scales, scales]), torch.cat([below, below + 1]).clamp(0, 15)

    for scale, zero in zip(scales, zeros, strict=True):
        error = rounded(scale, zero).sub_(zero).mul_(scale).sub_(x)
        errors.append(error.square_().mul_(importance).sum(1, True))

    best = torch.stack(errors).argmin(0, True)
    scale, zero = scales.gather(0, best)[0], zeros.gather(0, best)[0]

    return rounded(scale, zero).byte(), scale.to(groups.dtype), zero.byte()
