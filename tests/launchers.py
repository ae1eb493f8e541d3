"""Stands in for Triton's launcher on the CPU, so that plans are recorded and replayed there."""

import ctypes
import dataclasses
import types

import torch
import triton

from ntops_quant.runtime import compat
from ntops_quant.runtime.compiler import interpreter
from ntops_quant.runtime.dispatch import device, launcher, memory

STREAM, HANDLE = 7000, 9000
INTERPRET = interpreter.run


@dataclasses.dataclass
class Descriptor:
    """What Triton's and Gluon's have in common."""

    base: torch.Tensor
    block_shape: list


def at(value, like):
    """Return `like`, moved to the address that a launcher got for it."""
    if hasattr(like, "block_shape"):
        return dataclasses.replace(like, base=at(value.address, like.base))

    if not isinstance(like, torch.Tensor) or isinstance(value, torch.Tensor):
        return value

    if not like.numel():
        return like

    data = (ctypes.c_byte * len(memory.extent(like))).from_address(value)

    return torch.frombuffer(data, dtype=like.dtype).as_strided(like.shape, like.stride())


def encoded(value):
    if not hasattr(value, "block_shape"):
        return value

    return triton.runtime.driver.active.utils.fill_tma_descriptor(value.base.data_ptr(), 0)


class Flat:
    """As NVIDIA's in Triton 3.6. `run` takes the stream and the kernel's arguments."""

    def __init__(self, run):
        def launcher(grid, stream, handle, *values):
            run(stream, values)

        self.launch = lambda *arguments: launcher(*map(encoded, arguments))

    def __call__(self, *arguments):
        self.launch(*arguments)


class Nested:
    """As AMD's in Triton 3.8: a flag comes first, and the kernel's arguments are one list."""

    def __init__(self, run):
        def launcher(cooperative, grid, stream, handle, values):
            run(stream, values)

        self.launch = lambda *arguments: launcher(*arguments[:-1], [*map(encoded, arguments[-1])])

    def __call__(self, grid, stream, handle, *values):
        self.launch(False, grid, stream, handle, values)


class Bare:
    """A fork's, with no function behind it."""

    def __init__(self, run):
        self._run = run

    def __call__(self, grid, stream, handle, *values):
        self._run(stream, values)


class Opaque(Flat):
    """A fork's, which takes the tensors' addresses before it calls its function."""

    def __call__(self, *arguments):
        self.launch(*(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments))


def install(monkeypatch, kind=Flat):
    """Return the stream of each launch, each encoded descriptor's address, and the held scratch."""
    seen = types.SimpleNamespace(streams=[], encoded=[], stream=STREAM, capturing=False, held={})

    def fill(address, _):
        seen.encoded.append(address)

        return types.SimpleNamespace(address=address)

    def launch(function, grid, arguments):
        def run(stream, values):
            seen.streams.append(stream)
            INTERPRET(function, grid, list(map(at, values, arguments)))

        def jit_run(*values, grid, warmup):
            compiled.run(grid[0], seen.stream, compiled.function, *values)

        compiled = types.SimpleNamespace(run=kind(run), function=HANDLE)

        with compat.using_driver(driver):
            launcher.launch(types.SimpleNamespace(run=jit_run), compiled, grid, arguments, {})

    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def reserve(size, stream):
        block = torch.full((size,), 255, dtype=torch.uint8)
        seen.held[block.data_ptr()] = block

        return block.data_ptr()

    def release(address):
        if address:
            del seen.held[address]

    driver = types.SimpleNamespace(utils=types.SimpleNamespace(fill_tma_descriptor=fill))
    functions = allocate, lambda: None, lambda _: seen.stream, lambda: seen.capturing
    monkeypatch.setattr(interpreter, "run", launch)
    monkeypatch.setattr(device, "functions", lambda: device.Functions(*functions, reserve, release))

    return seen
