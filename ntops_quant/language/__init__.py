"""The dialect: what a pair may use besides NineToothed. `docs/dialect.md` describes each word."""

from ntops_quant.language import segments
from ntops_quant.language.functions import rowwise
from ntops_quant.language.tensors import (
    Pair,
    constants,
    contiguous,
    decoded,
    indexed,
    is_absent,
    named,
    optional,
)
from ntops_quant.language.views import block_scales, gathered, repeated
