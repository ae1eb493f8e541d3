"""The dialect: all that a pair imports besides NineToothed and device functions."""

from ntops_quant.language.tensors import Pair, constants, contiguous, indexed

__all__ = ["Pair", "constants", "contiguous", "indexed"]
