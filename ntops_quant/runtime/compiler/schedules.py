"""How a back end runs a product loop. No schedule changes what the pair computes."""

from typing import NamedTuple


class Loop(NamedTuple):
    """The Triton back end's schedule."""

    swap: bool = False  # Compute the transposed product, so that few rows fill a tensor core.
    heights: tuple[int, ...] = ()  # A tile of a segment takes the lowest that holds its rows.
    overlap: bool = True  # Whether a step's products run while its later operands are decoded.
    band: int = 1  # The rows of the grid that the tiles go across at a time.
    ahead: bool = False  # Load the tiles of computed operands a step early, into registers.
    early: bool = True  # Load the epilogue's columns before a short loop, into registers.
    registers: int | None = None  # The most that a thread may take, so that more programs fit.


class Pipeline(NamedTuple):
    """The Hopper back end's schedule."""

    groups: int  # The warpgroups that multiply, one above the other.
    steps: int  # The loop's steps in one stage.
    stages: int
    band: int
    resident: int = 1  # Two programs of one warpgroup fit an SM, and hide each other's epilogues.
    evict_first: bool = False  # L2 need not keep right operands that are read about once.

    # A program takes so many tiles of one row of the grid in turn, and finds their rows once. If
    # the stages hold all of K a whole number of times, the left operand also stays in them.
    run: int = 1

    # The steps of a program's first right operands that L2 fetches while the kernel before runs.
    # That kernel must not write what says where they lie, such as a table of tiles.
    prefetch_steps: int = 0

    # TMA loads a segment's rows, and with its last tile whatever rows follow. Copying just the
    # segment's reads less, but takes each row's address, and a fence before each stage's products.
    whole_tiles: bool = False

    # These are for a right operand that is decoded. The warpgroups then stand side by side.
    heights: tuple[int, ...] = ()  # As in `Loop`.
    persistent: bool = True  # Without it, each tile has a program to itself.
    part: int = 128  # The most rows of one `wgmma`.
