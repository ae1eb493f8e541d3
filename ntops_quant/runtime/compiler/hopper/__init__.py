"""The Hopper back end: lowers a product loop to an explicit pipeline in Gluon."""

from ntops_quant.runtime.compiler.front import Program
from ntops_quant.runtime.compiler.hopper import decoded, stored
from ntops_quant.runtime.compiler.schedules import Pipeline
from ntops_quant.runtime.target import Target

Kernel = stored.Kernel | decoded.Kernel


def kernel(
    program: Program, schedule: Pipeline, target: Target, launch_dependents_early: bool
) -> Kernel:
    kind = decoded.Kernel if decoded.form.decodes(program) else stored.Kernel

    return kind(program, schedule, target, launch_dependents_early)
