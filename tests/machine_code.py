"""Compiles launches for sm_90 without a GPU, and reads what comes out."""

import ast
import re

import torch

from ntops_quant.runtime.compiler import offline
from ntops_quant.runtime.target import HOPPER
from tests.support import BF16


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(call):
    """Return the instructions of each kernel that `call` launches on `meta` tensors."""
    with offline.compiling() as kernels:
        call()

    assert kernels
    listings = [offline.machine_code(kernel) for kernel in kernels]

    for kernel, code in zip(kernels, listings, strict=True):
        assert kernel.metadata.shared <= HOPPER.shared_bytes
        assert not overwritten_operands(code)
        assert not mixes_rows(kernel)

    return listings


def count(code, pattern):
    return sum(bool(re.search(pattern, text)) for text in code.values())


def loops(code):
    for span in _spans(code):
        body = [text for at, text in code.items() if at in span]

        # A jump back over an exit returns from a slow path, and is no loop.
        if "EXIT" not in body:
            yield body


def product_loops(code):
    """Return the innermost loops that multiply."""
    products = {at for at, text in code.items() if "MMA" in text}
    spans = [span for span in _spans(code) if any(at in span for at in products)]
    inner = (s for s in spans if not any(o != s and o[0] in s and o[-1] in s for o in spans))

    # A wait's retry lies out of line, and jumps back into the loop.
    return [
        {at: text for at, text in code.items() if at in span}
        for span in inner
        if any("WARPGROUP.DEPBAR" in code.get(at, "") for at in span)
        and span[-1] < _last_exit(code)
    ]


def _spans(code):
    for end, text in code.items():
        if (branch := re.search(r"BRA.* 0x(\w+)", text)) and (start := int(branch[1], 16)) < end:
            yield range(start, end + 1)


def _last_exit(code):
    return max(at for at, text in code.items() if text.endswith("EXIT"))


def overwritten_operands(code):
    """List the instructions that write a register which a `wgmma` may still be reading."""
    found = []

    for body in loops(code):
        groups = [set()]  # The registers of each group in flight, and of the open one.

        for text in body * 2:
            name, _, operands = re.sub(r"^@\S+ ", "", text).partition(" ")

            if "GMMA" in name:
                if left := re.match(r"R\d+, R(\d+)", operands):
                    groups[-1].update(range(int(left[1]), int(left[1]) + 4))

                if "gsb0" in operands:
                    groups.append(set())
            elif name.startswith("WARPGROUP.DEPBAR"):
                groups = groups[-1 - int(operands.split()[-1], 16) :]
            elif written := re.match(r"R(\d+)", operands):
                width = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1

                if set().union(*groups) & set(range(int(written[1]), int(written[1]) + width)):
                    found.append(text)

    return found


def mixes_rows(kernel):
    """Say whether a reduction's lanes differ in bits of their numbers that are not adjacent.

    Triton 3.6 takes them to be adjacent, and so exchanges values with the wrong lanes.
    """
    text = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"(#\w+) = #ttg\.linear<.*lane = (\[.*\]), warp", text))
    pattern = r'(?s)"tt\.reduce".*?axis = (\d+).*?\}\) : \(tensor<[^,]*, ([^\n]*?#\w+)[}>]'

    def bits(axis, layout):
        for removed in re.findall(r"dim = (\d+)", layout):  # A slice lacks one axis of its parent.
            axis += axis >= int(removed)

        lanes = ast.literal_eval(layouts.get(layout.split()[-1], "[]"))

        return "".join("1" if lane[axis] else "0" for lane in lanes)

    return any("0" in bits(int(axis), at).strip("0") for axis, at in re.findall(pattern, text))
