"""Builds and launches kernels: the only code that knows NineToothed's or Triton's insides."""

from ntops_quant.runtime.launch import kernel
from ntops_quant.runtime.target import Target, target_of
from ntops_quant.runtime.tma import descriptor, fits_descriptor

__all__ = ["Target", "descriptor", "fits_descriptor", "kernel", "target_of"]
