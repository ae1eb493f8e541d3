"""Assembles the pipelines: it edits what Gluon cannot say into the PTX, and picks a `ptxas`.

Both act only on kernels that carry `tag()`, which is thereby part of Triton's cache key.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton

from ntops_quant.runtime.compiler.hopper import layouts

_MARK = "ntops_quant pipeline"

# After this comment, the next TMA load gets the cache policy "evict first".
EVICT_FIRST, _POLICY = "// evict first", "0x12F0000000000000"

# Gluon makes warps meet before they wait for a stage, and before one thread arrives for them.
# Triton may count on those barriers for other uses of shared memory, so no code may: an epilogue
# begins with a barrier of its own. `tests/runtime/test_ordering.py` checks the edited PTX.
_PLAIN = r"(?:(?!.*(?:bar\.|barrier|\.shared|matrix|cp\.async|wgmma|\$L__BB|bra\b)).*\n)*?"
_MEET = r"\tbar\.sync\s+\d+, (?:128|256|512);\n"
_ARRIVE = r"\s*@%p\d+ (mbarrier\.arrive\S* _, \[[^\]]+\]), (?:4|8|16);"
_REWRITES = (
    (rf"{_MEET}(?={_PLAIN}\s*mbarrier\.try_wait)", ""),
    (
        rf"(?:{_MEET}({_PLAIN}))?{_MEET}({_PLAIN}){_ARRIVE}",
        r"\1\2\tbar.warp.sync -1;\n\t{ .reg .pred first; elect.sync _|first, -1; @first \3; }",
    ),
    # Triton 3.9 also makes two warpgroups meet once their products are done.
    (rf"(wgmma\.wait_group.*\n{_PLAIN})\tbar\.sync\s+\d+, 256;\n", r"\1"),
    (
        rf"({EVICT_FIRST}(?s:.*?)cp\.async\.bulk\.tensor\S*)([^;]*);",
        rf"\1.L2::cache_hint\2, {_POLICY};",
    ),
)


def rewritten(ptx: str) -> str:
    """Let each warp wait and arrive by itself, and add hints. Unmatched code stays right."""
    for pattern, replacement in _REWRITES:
        ptx = re.sub(pattern, replacement, ptx)

    return ptx


def ptxas() -> Any:
    """Return the newest assembler that Triton brings for the CUDA release of its `ptxas`.

    From 12.9 on, it interleaves a product's scaling with the next product better. The choice is
    made anew each time: `torch.compile` gives Triton another assembler, and with it newer PTX.
    """
    tools = [triton.knobs.nvidia.ptxas]

    with contextlib.suppress(RuntimeError):  # Some builds leave it out.
        tools.append(triton.knobs.nvidia.ptxas_blackwell)

    versions = {tuple(map(int, tool.version.split("."))): tool for tool in reversed(tools)}
    major = int(tools[0].version.split(".")[0])

    return versions[max(version for version in versions if version[0] == major)]


def ptx_version() -> int:
    """Triton 3.9 would write PTX for `ptxas` 13.4, with which the pipelines spill registers."""
    from triton.backends.nvidia import compiler  # A vendor's Triton may lack it.

    return compiler.ptx_get_version(triton.knobs.nvidia.ptxas.version)


def tag() -> str:
    rewrites = hashlib.sha256(repr(_REWRITES).encode()).hexdigest()[:8]

    return f"{_MARK}, ptxas {ptxas().version}, rewrites {rewrites}"


@contextlib.contextmanager
def assembling() -> Iterator[None]:
    from triton.backends.nvidia import compiler  # A vendor's Triton may lack it.

    stock = compiler.CUDABackend.make_cubin

    def make_cubin(backend: Any, ptx: str, *arguments: Any) -> bytes:
        if _MARK not in ptx:
            return stock(backend, ptx, *arguments)

        with mock.patch.object(compiler, "get_ptxas", return_value=ptxas()):
            return stock(backend, rewritten(ptx), *arguments)

    with mock.patch.object(compiler.CUDABackend, "make_cubin", make_cubin), layouts.converting():
        yield
