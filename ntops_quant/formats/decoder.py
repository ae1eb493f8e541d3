"""What the weight-only GEMM needs to know of a format of packed weights."""

from typing import NamedTuple

from ntops_quant.language.functions import DeviceFunction


class WeightFormat(NamedTuple):
    """The codes are in the order of `runs.py`. A run of scales serves `group` columns."""

    name: str
    group: int
    scale_words: int  # For 16 rows and one group. Their zero points, if any, take 8.
    decode: (
        DeviceFunction  # From tiles of codes, scales, zero points and rows' scales to `[rows, K]`.
    )
    rescale: DeviceFunction | None = (
        None  # Applies the rows' scales to the sums, if `decode` did not.
    )
    widen: DeviceFunction | None = None  # Brings the activations to the decoded weights' dtype.
