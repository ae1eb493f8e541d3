"""What the weight-only GEMM needs to know of a format of packed weights."""

from typing import NamedTuple

from ntops_quant.language.functions import DeviceFunction


class WeightFormat(NamedTuple):
    """Weights are packed in runs of 16 rows by 64 columns. A row also has a scale of its own."""

    code_words: int  # In one run.
    scale_words: int
    decode: DeviceFunction  # From tiles of codes, scales and rows' scales to `[rows, K]` weights.
    rescale: DeviceFunction | None  # Applies the rows' scales to the sums, unless `decode` did.
    widen: DeviceFunction | None  # Brings the activations to the dtype of the decoded weights.
