"""How a grouped GEMM's tiles find their expert and rows."""

from typing import NamedTuple

from ninetoothed import Tensor

from ntops_quant.language import optional, segments
from ntops_quant.language.indices import Index


class Routing(NamedTuple):
    """A route is one of a token's `top_k` choices of expert. `kind` is one of:

    - "uniform": each expert has a run of equally many rows.
    - "ends": the rows are sorted by expert, and each tile searches where the experts end.
    - "table": likewise, but a kernel has listed the tiles.
    - "ids": each row is a route, and one tile spans them all.
    - "alone": likewise, but each route has a tile to itself.

    An expert's last tile has up to `most` rows, and its others `height`.
    """

    kind: str
    experts: int
    top_k: int
    map_size: int
    height: int
    most: int
    warp_size: int

    def tables(self) -> tuple[Tensor, ...]:
        """Declare what `segments` reads."""
        return (
            optional(Tensor(shape=(self.experts,), other=0, name="ends")),
            optional(Tensor(shape=(None, 4), other=0, name="table")),
            optional(Tensor(shape=(None, self.top_k), other=-1, name="ids")),
            optional(Tensor(shape=(self.map_size,), other=-1, name="expert_map")),
        )

    def segments(self, rows: Index, *tables: Tensor) -> segments.Segments:
        """`rows` counts those of all experts or, if they are "uniform", of one."""
        ends, table, ids, expert_map = tables

        if self.kind == "uniform":
            return segments.uniform(self.experts, rows, self.height, self.most)

        if self.kind == "ends":
            return segments.by_ends(ends, rows, self.height, self.most, self.warp_size)

        if self.kind == "table":
            return segments.by_table(table, self.most)

        find = segments.one_each if self.kind == "alone" else segments.by_routes

        return find(ids, expert_map, self.experts, self.most)

    def by_row(self) -> tuple[Tensor, ...]:
        """Declare the routes' weights on the input and on the result, and each sorted row's route.

        The rows of the input are found through `x_rows`, and those of the result through `y_rows`.
        """
        weights = (
            Tensor(shape=(None, self.top_k), name=f"{n}_weights") for n in ("input", "route")
        )
        orders = (Tensor(1, other=-1, name=name) for name in ("x_rows", "y_rows"))

        return tuple(map(optional, (*weights, *orders)))
