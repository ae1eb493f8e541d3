"""What a checkpoint says of one layer."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class QuantSpec:
    """All that decides a quantized layer's arithmetic, apart from its tensors.

    Attributes:
        format: A name in `registry.FORMATS`.
        block: The rows and the columns that share a scale, where -1 is the whole axis. A group of
            128 is `(1, 128)`. None leaves it to the shape of the scales.
        layout: The order of integer codes, as `pack_int4_weight` names it.
        zero_points: Whether the groups have them.
        act_order: Whether the columns of a group are scattered over the row.
        input_quant: How the inputs are cast: not at all, "fp8_per_group", "fp8_per_token", or
            "fp8_static" for a scale that the checkpoint stores.
        pow2_scale: Whether the inputs' scales are powers of two. None: if the weight's are E8M0.
        input_bound: The largest magnitude from which a token's scale is taken.
    """

    format: str
    block: tuple[int, int] | None = None
    layout: str = "compressed-tensors"
    zero_points: bool = False
    act_order: bool = False
    input_quant: str | None = None
    pow2_scale: bool | None = False
    input_bound: float | None = None

    def but(self, **changes: object) -> "QuantSpec":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]
