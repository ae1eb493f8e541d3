"""Builds and launches kernels: the only code that knows the toolchain's insides."""

from ntops_quant.runtime.compiler import storage

storage.import_ninetoothed()

from ntops_quant.runtime.compiler.launch import kernel
from ntops_quant.runtime.compiler.schedules import Loop, Pipeline
from ntops_quant.runtime.compiler.tma import fits_descriptor
from ntops_quant.runtime.dispatch.entry import public
from ntops_quant.runtime.dispatch.recording import empty, is_captured
from ntops_quant.runtime.dispatch.table import forget_plans
from ntops_quant.runtime.dispatch.warm_up import warm_up
from ntops_quant.runtime.fallbacks import report_fallback
from ntops_quant.runtime.mode import computes
from ntops_quant.runtime.target import Target, target_of
