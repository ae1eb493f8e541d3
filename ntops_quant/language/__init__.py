"""The dialect: what a pair may use besides NineToothed. `docs/dialect.md` describes each word."""

from ntops_quant.language import segments
from ntops_quant.language.functions import rowwise
from ntops_quant.language.tensors import (
    Pair,
    constants,
    contiguous,
    decoded,
    indexed,
    named,
    optional,
)
from ntops_quant.language.views import block_scales, gathered, repeated

__all__ = [
    "Pair",
    "block_scales",
    "constants",
    "contiguous",
    "decoded",
    "gathered",
    "indexed",
    "named",
    "optional",
    "repeated",
    "rowwise",
    "segments",
]
