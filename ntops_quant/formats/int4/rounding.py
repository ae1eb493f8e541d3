"""Rounds weights to INT4 without calibration data, with the scales that lose least."""

import torch

# The trial scales, relative to the one that just spans a group.
_FACTORS = [1 + step / 40 for step in range(-5, 3)]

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

    def steps(scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        return (x / scale).round_().add_(zero).clamp_(0, 15).sub_(zero)

    def stored(scale: torch.Tensor) -> torch.Tensor:
        scale = scale.to(groups.dtype).float()

        return scale.masked_fill_(scale == 0, 2**-24)

    trials = []

    # A trial's codes give a better scale by least squares, which then gives the final codes.
    for factor in _FACTORS:
        scale = (span * factor).masked_fill_(span == 0, 2**-24)
        centred = (7.5 - (high + low) / 2 / scale).round().clamp(0, 15)
        zero = centred if zero_points else torch.full_like(scale, 8)
        weighted = importance * (codes := steps(scale, zero))
        fit = (weighted * x).sum(1, True) / (weighted * codes).sum(1, True)
        scale = stored(torch.where(fit.isfinite() & (fit != 0), fit, scale))
        error = steps(scale, zero).mul_(scale).sub_(x).square_().mul_(importance).sum(1, True)
        trials.append(torch.stack([error, scale, zero]))

    stacked = torch.stack(trials)
    _, scale, zero = stacked.take_along_dim(stacked[:, :1].argmin(0, True), 0)[0]

    return (steps(scale, zero) + zero).byte(), scale.to(groups.dtype), zero.byte()
