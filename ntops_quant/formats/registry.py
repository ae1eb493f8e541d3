"""The weight formats. A new one is a folder, and an entry here."""

from collections.abc import Callable

from ntops_quant import checks
from ntops_quant.formats.format import Format, StoredWeight
from ntops_quant.formats.fp8.checkpoint import Fp8
from ntops_quant.formats.int4.checkpoint import Int4
from ntops_quant.formats.mxfp4.checkpoint import Mxfp4
from ntops_quant.formats.nvfp4.checkpoint import Nvfp4
from ntops_quant.formats.spec import QuantSpec

# They are asked in this order, and MXFP4 refuses any bytes that have no scales by a usual name.
FORMATS: dict[str, Format] = {fmt.default.format: fmt for fmt in (Fp8(), Mxfp4(), Int4(), Nvfp4())}

_INPUT_SCALES = (
    *(".activation_scale", "_activation_scale", ".input_scale", "_input_scale"),
    *(".input_global_scale", ".scale_input", ".qscale_act"),
)


def recognise(stored: StoredWeight, declared: Callable[[Format], QuantSpec]) -> StoredWeight:
    """Find the format of a checkpoint's codes, and the tensors that belong to them."""
    stored.take("input scale", *_INPUT_SCALES)

    for fmt in FORMATS.values():
        if fmt.recognise(stored, declared(fmt)):
            stored.obstacle = stored.obstacle or fmt.obstacle(stored.spec, *stored.shape[-2:])

            return stored

    got = ", ".join(
        f"{role} in {t.dtype} of {tuple(t.shape)}" for role, t in stored.tensors.items()
    )
    checks.fail(stored.keys["codes"], f"hold plain weights, or one of {', '.join(FORMATS)}", got)
