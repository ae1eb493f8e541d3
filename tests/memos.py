"""Has each of Triton's types worked out once, and each kernel disassembled once."""

import operator

import triton.language as tl
from triton.runtime import interpreter

from ntops_quant.runtime.compiler import offline


def remembered(function, key):
    known = {}

    def recall(*arguments):
        if (name := key(*arguments)) not in known:
            known[name] = function(*arguments)

        return known[name]

    return recall


def attributes(kind, key):
    """Return a function that gives the attributes which `kind`'s constructor sets."""
    initialize = kind.__init__

    def construct(*arguments):
        initialize(blank := object.__new__(kind), *arguments)

        return vars(blank)

    return remembered(construct, key)


def install():
    of_block = attributes(tl.block_type, lambda t, shape: (t.name, *map(operator.index, shape)))
    of_tensor = attributes(tl.tensor, lambda _, type: getattr(type, "name", type))

    def block_type(self, element_ty, shape):
        vars(self).update(of_block(element_ty, shape))

    def tensor(self, handle, type):
        vars(self).update(of_tensor(None, type), handle=handle, type=type)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda t: t.scalar.name)
    offline.machine_code = remembered(offline.machine_code, lambda kernel: kernel.asm["cubin"])
