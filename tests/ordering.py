"""Proves from a pipeline's PTX, after our edits, that its uses of shared memory are ordered.

Each rule says that every path from one kind of instruction to another passes a third. Paths follow
both ways of each branch, so a rule holds for any sizes. `tests/gluon.py` checks the other half:
that the loading and the multiplying warps agree on stages, phases and counts.
"""

import re

# Those that order others must not be predicated, so their patterns start the line.
BARRIER = r"^(bar|barrier)\.sync"
WARP_BARRIER = rf"{BARRIER}|^bar\.warp\.sync"
FENCE = r"^fence\.proxy\.async"
WAIT = r"^mbarrier\.try_wait"
PRODUCTS_DONE = r"^wgmma\.wait_group\S* 0;"
BOX_READ = r"^cp\.async\.bulk\.wait_group\S* 0;"
COPIES_ARRIVE = r"^cp\.async\.mbarrier\.arrive"

ENTRY, EXIT = r"\.entry ", r"^ret;"
LOAD, STORE = r"\bld\.shared|ldmatrix", r"\bst\.shared|stmatrix"
PRODUCT = r"wgmma\.mma_async"
INIT, EXPECT = r"mbarrier\.init", r"mbarrier\.arrive\.expect_tx"
RELEASE = r"mbarrier\.arrive\.shared\S* _,"
RELEASE_FOR_ALL = rf"{RELEASE} \[.*\], \d+;"
BOX_LOAD, BOX_STORE = (rf"cp\.async\.bulk\.tensor\.\dd\.{to}" for to in ("shared", "global"))
COPY, OPERAND_COPY = r"cp\.async\.c[ag]\.", r"cp\.async\.c[ag]\..*, 0x10\b"

RULES = {
    # We delete barriers only at waits and releases. If none of those can lie between a store and
    # its nearest barriers, then Triton counted on no deleted one for any hazard of a store.
    "a store before a deleted barrier": (STORE, f"{WAIT}|{RELEASE}", BARRIER),
    "a store after a deleted barrier": (f"{WAIT}|{RELEASE}", STORE, BARRIER),
    "a store overtakes a load": (LOAD, STORE, BARRIER),
    "a load overtakes a store": (STORE, LOAD, BARRIER),
    # The result's way out, by TMA.
    "TMA reads a store without a fence": (STORE, BOX_STORE, FENCE),
    "TMA reads before all warps' fences": (FENCE, BOX_STORE, BARRIER),
    "TMA may still be reading": (BOX_STORE, f"{STORE}|{EXIT}", BOX_READ),
    "only one warp knows that TMA has read": (BOX_READ, STORE, BARRIER),
    # The ring of stages.
    "an mbarrier is used before it is set up": (INIT, WAIT, BARRIER),
    "TMA signals an mbarrier without a fence": (INIT, r"^barrier\.sync", FENCE),
    "a stage is read before it is full": (f"{ENTRY}|{RELEASE}", PRODUCT, WAIT),
    "a column is read after its release": (RELEASE, LOAD, f"{WAIT}|{BARRIER}"),
    "a stage is released twice": (RELEASE, RELEASE, WAIT),
    "a stage is released under a product": (PRODUCT, RELEASE, PRODUCTS_DONE),
    "a lane releases for lanes that still read": (f"{WAIT}|{LOAD}", RELEASE, WARP_BARRIER),
    "a warp releases for warps that still read": (
        f"{WAIT}|{LOAD}|{PRODUCTS_DONE}",
        RELEASE_FOR_ALL,
        BARRIER,
    ),
    "a stage is filled before it is empty": (
        f"{ENTRY}|{COPIES_ARRIVE}",
        f"{COPY}|{BOX_LOAD}|{EXPECT}",
        WAIT,
    ),
    "a stage is filled twice": (EXPECT, EXPECT, WAIT),
    "a stage does not count its copies": (COPY, f"{WAIT}|{EXIT}", COPIES_ARRIVE),
}
GATHER_RULES = {"wgmma reads a copy without a fence": (WAIT, PRODUCT, FENCE)}

# With decoded weights, a stage is released while the next one's products run. The emulator checks
# that each wait leaves no more of them running than that.
OVERLAP = r"wgmma\.wait_group\S* [1-9]"
OVERLAP_RULES = {
    "a stage is released twice": (RELEASE, RELEASE, f"{WAIT}|{PRODUCTS_DONE}"),
    "a stage is released under a product": (PRODUCT, RELEASE, f"{PRODUCTS_DONE}|^{OVERLAP}"),
}


def hazards(ptx, decodes=False):
    """Return the names of the rules that some path breaks."""
    lines, successors = _graph(ptx)
    rules = RULES | (GATHER_RULES if re.search(OPERAND_COPY, ptx) else {})
    rules |= OVERLAP_RULES if decodes else {}

    def matching(pattern):
        return {i for i, line in enumerate(lines) if re.search(pattern, line)}

    def broken(starts, ends, between):
        todo, seen = [j for i in starts for j in successors[i]], set()

        while todo:
            if (i := todo.pop()) not in seen and i not in between:
                seen.add(i)
                todo += successors[i]

        return bool(seen & ends)

    return [name for name, rule in rules.items() if broken(*map(matching, rule))]


def _graph(ptx):
    """Return the lines that touch shared memory or steer, and what may follow each."""
    lines = [" ".join(line.partition("//")[0].split()) for line in ptx.splitlines()]
    wanted = r"\.entry |^\$L__BB\w+:|\bbr[ax]|^ret;|bar|shared|matrix|cp\.async|wgmma|fence"
    lines = [line for line in lines if re.search(wanted, line)]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    table = re.findall(r"\$L__BB\w+", " ".join(re.findall(r"\.branchtargets[^;]*", ptx)))

    def following(i, line):
        if "brx" in line:
            return [labels[label] for label in table]

        if jump := re.search(r"\bbra\S* (\$L__BB\w+)", line):
            return [labels[jump[1]], *[i + 1] * line.startswith("@")]

        # Any other branch is a wait's own loop.
        assert "bra" not in line.replace(".", " ").split() or "waitLoop" in line, line

        return [i + 1] * (line != "ret;" and i + 1 < len(lines))

    return lines, [following(i, line) for i, line in enumerate(lines)]
