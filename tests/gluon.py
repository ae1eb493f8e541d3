"""Runs the Hopper back end's Gluon source on the CPU, with the real `hopper/device.py`.

Arithmetic is Triton's interpreter's, and layouts mean nothing. Each role is a generator that pauses
at its mbarriers. What is asynchronous happens as late as it may: a copy lands when its stage is
awaited, and a product reads its operands when it is awaited, by when the loader has spoiled any
stage that was released.
"""

import functools
import inspect
import math
import re
from types import SimpleNamespace as Namespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from ntops_quant import runtime
from ntops_quant.runtime.compiler import generate, launch
from ntops_quant.runtime.compiler.hopper import launching

_DTYPES = {
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.int32: tl.int32,
}
_copies, _stores = [], []  # Those of `cp.async` and of TMA that have not landed.
_running = []  # The products of operands in registers, which only one role makes.


class Shared:
    def __init__(self, dtype, data):
        self.dtype, self.data = dtype, data

    def index(self, i):
        i = _number(i)
        assert 0 <= i < len(self.data), "a slot outside its ring"

        return self.data[i] if self.dtype == tl.int64 else Shared(self.dtype, self.data[i])

    def permute(self, order):
        return Shared(self.dtype, self.data.transpose(order))

    def slice(self, start, length):
        return Shared(self.dtype, self.data[start : start + length])

    def reinterpret(self, dtype, shape, layout):
        return Shared(dtype, self.data.reshape(shape))

    _reinterpret = reinterpret

    def load(self, layout=None):
        handle = stock.TensorHandle(self.data.copy(), self.dtype)

        return tl.tensor(handle, tl.block_type(self.dtype, list(self.data.shape)))

    def store(self, value):
        assert value.dtype == self.dtype and value.handle.data.shape == self.data.shape
        self.data[...] = value.handle.data

    def spoil(self):
        self.data.view(np.uint8).fill(255)


class Barrier:
    def init(self, count):
        self.count = self.pending = count
        self.phase, self.bytes, self.landing = 0, 0, []

    def arrive(self, count=1):
        self.pending -= count
        assert self.pending >= 0, "too many arrivals"

    def expect(self, size):
        self.bytes += size
        self.arrive()

    def wait(self, phase):
        while True:
            if not (self.pending or self.bytes):
                while self.landing:
                    self.landing.pop()()

                self.phase, self.pending = self.phase ^ 1, self.count

            if self.phase != _number(phase):
                break

            yield "blocked"

        yield "moved"


class Descriptor:
    def __init__(self, real):
        self.base, self.block_shape, self.layout = real.base, real.block_shape, None
        self.dtype = _DTYPES[real.base.dtype]
        bits = getattr(torch, f"int{8 * real.base.itemsize}")
        data = real.base.view(bits).as_strided(real.shape, real.strides).numpy()
        self.data = data.view(stock._get_np_dtype(self.dtype))

    def overlap(self, corner):
        """Return the part of a box that lies in the tensor: there, and in the box."""
        corner, there, here = list(map(_number, corner)), [], []
        assert corner[-1] * self.data.itemsize % 16 == 0, "TMA needs an aligned corner"

        for first, size, bound in zip(corner, self.block_shape, self.data.shape, strict=True):
            places = np.arange(size)[
                (np.arange(size) + first >= 0) & (np.arange(size) + first < bound)
            ]
            there.append(places + first)
            here.append(places)

        return np.ix_(*there), np.ix_(*here)


def _number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def _allocate(dtype, shape, layout):
    if dtype == tl.int64:
        return Shared(dtype, [Barrier() for _ in range(math.prod(shape))])

    memory = Shared(dtype, np.empty(shape, stock._get_np_dtype(dtype)))
    memory.spoil()

    return memory


def _load_box(source, corner, barrier, slot):
    box, (there, here) = np.zeros(source.block_shape, source.data.dtype), source.overlap(corner)
    box[here] = source.data[there]
    assert slot.data.shape == box.shape
    slot.spoil()
    barrier.bytes -= box.nbytes
    barrier.landing.append(functools.partial(np.copyto, slot.data, box))


def _store_box(output, corner, buffer):
    there, here = output.overlap(corner)
    _stores.append(lambda: output.data.__setitem__(there, buffer.data[here]))


def _store_wait(pending):
    while _stores:
        _stores.pop(0)()


def _copy(slot, pointers, mask):
    slot.spoil()
    _copies.append(functools.partial(slot.store, tl.load(pointers, mask)))


def _copies_arrive(barrier, increment):
    barrier.landing += _copies
    _copies.clear()
    barrier.arrive(0 if increment else 128)


def _product(left, right, start, use_acc=True, is_async=True):
    @functools.cache
    def result():
        operand = left.load() if isinstance(left, Shared) else left
        total = None if not _number(use_acc) else start if isinstance(start, tl.tensor) else start()

        return tl.dot(operand, right.load(), total)

    _running.extend([result] * (not isinstance(left, Shared)))

    return result


def _wait(pending, kept):
    while len(_running) > pending:
        _running.pop(0)()

    values = tuple(value if isinstance(value, tl.tensor) else value() for value in kept)

    return values if len(values) > 1 else values[0]


def _assembly(text, constraints, operands, *_, **__):
    if text.startswith("fma.rn.f32 $0, $1, $2, $3;"):
        return tl.fma(*operands)

    if waits := re.match(r"wgmma.wait_group.sync.aligned (\d+)", text):
        return _wait(int(waits[1]), [tl.full((), 0, tl.int32)])

    assert re.search(r"griddepcontrol|^//|^bar\.warp|%smid|prefetch|ld\.volatile", text), text

    return tl.full((), 0, tl.int32)


def _specialize(roles, warps, registers):
    """The loader is last. It runs as far ahead as it can before each step of another role."""
    *others, loader = (role(*arguments) for role, arguments in roles)

    while others:
        while next(loader, "blocked") == "moved":
            pass

        states = [(role, next(role, "ended")) for role in others]
        assert any(state != "blocked" for _, state in states), "deadlock"
        others = [role for role, state in states if state != "ended"]

    assert next(loader, "ended") == "ended" and not _stores, "work is left when the kernel ends"


def _nothing(*arguments, **options):
    return None


class _Language(Namespace):
    def __getattr__(self, name):
        return _nothing if name.endswith(("Layout", "barrier")) else getattr(tl, name)


gl = _Language(
    shared_memory_descriptor=Shared,
    allocate_shared_memory=_allocate,
    warp_specialize=_specialize,
    inline_asm_elementwise=_assembly,
    to_tensor=lambda value: tl.core.to_tensor(value),
    convert_layout=lambda value, layout: value,
    arange=lambda start, end, layout: tl.arange(start, end),
    zeros=lambda shape, dtype, layout: tl.zeros(shape, dtype),
)
gluon = Namespace(jit=triton.jit, constexpr_function=lambda function: function)
mbarrier = Namespace(**vars(Barrier), MBarrierLayout=_nothing)
hopper = Namespace(
    fence_async_shared=_nothing,
    warpgroup_mma=_product,
    warpgroup_mma_wait=_wait,
)
tma = Namespace(
    tensor_descriptor=Descriptor,
    store_wait=_store_wait,
    **dict.fromkeys(["async_load", "async_copy_global_to_shared"], _load_box),
    **dict.fromkeys(["async_store", "async_copy_shared_to_global"], _store_box),
)
async_copy = Namespace(
    mbarrier_arrive=_copies_arrive,
    **dict.fromkeys(["async_load", "async_copy_global_to_shared"], _copy),
)


def _module(source):
    source = re.sub(r"(?m)^from (triton\.experimental|\S+hopper import device).*", "", source)
    source = source.replace("mbarrier.wait(", "yield from mbarrier.wait(")
    source = re.sub(r"(nq_device\.release\(.*)", r"\1; yield 'moved'", source)

    return generate.execute(
        f"from {__name__} import async_copy, gl, gluon, hopper, mbarrier, tma\n{source}"
    )


def emulate(monkeypatch, edit=lambda source: source, processors=2):
    """Give CPU launches that have a pipeline to the Hopper back end, and return their sources.

    `edit` may plant a fault in a kernel or in the device functions.
    """
    from ntops_quant.runtime.compiler.hopper import device  # An older Triton has no Gluon.

    functions, sources = Namespace(**_module(edit(inspect.getsource(device)))), []
    describe = launching.descriptor

    def execute(source):
        sources.append(source)
        module = _module(edit(source))
        module["nq_device"] = functions

        return module

    def kernel(premake, target, **options):
        if not options.get("pipeline"):
            return launch.kernel(premake, target, **options)

        # Few processors make each program take several tiles.
        target = target._replace(ptx=True, processors=processors)

        return launch.kernel.__wrapped__(premake, target, **options)

    _copies.clear()
    _stores.clear()
    _running.clear()
    monkeypatch.delenv("NTOPS_QUANT_PORTABLE", raising=False)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    monkeypatch.setattr(runtime, "kernel", kernel)
    monkeypatch.setattr(launching, "execute", execute)
    monkeypatch.setattr(launching, "descriptor", lambda *x, **y: Descriptor(describe(*x, **y)))

    return sources
