"""Lets Triton's device functions run in Gluon, which otherwise refuses layouts that do not match.

A conversion is always right. Where the data already lies with the right threads, it is also free.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def converting() -> Iterator[None]:
    # An older Triton lacks these.
    from triton.experimental.gluon.language import AutoLayout
    from triton.experimental.gluon.language._semantic import GluonSemantic

    stock_broadcast, stock_split = GluonSemantic.broadcast_impl_value, GluonSemantic.split
    stock_full = GluonSemantic.full

    def broadcast(semantic: Any, left: Any, right: Any) -> Any:
        """The smaller operand takes the layout of the larger."""
        layouts = [getattr(value.type, "layout", AutoLayout()) for value in (left, right)]

        if layouts[0] != layouts[1] and not any(isinstance(x, AutoLayout) for x in layouts):
            if math.prod(left.type.shape) < math.prod(right.type.shape):
                left = semantic.convert_layout(left, layouts[1])
            else:
                right = semantic.convert_layout(right, layouts[0])

        return stock_broadcast(semantic, left, right)

    def split(semantic: Any, value: Any) -> Any:
        """Threads that hold the two halves trade places with the nearest other values of theirs."""
        layout = semantic.to_linear_layout(value.type.layout, list(value.type.shape))
        layout = getattr(layout, "value", layout)
        bases = {name: list(getattr(layout, name)) for name in ("lane_bases", "warp_bases")}
        own = list(layout.reg_bases)

        for others in bases.values():
            for i in (i for i, basis in enumerate(others) if basis[-1]):
                j = min(range(len(own)), key=lambda j: own[j][-2] or math.inf)
                others[i], own[j] = own[j], others[i]
                moved = dataclasses.replace(layout, reg_bases=own, **bases)
                value = semantic.convert_layout(value, moved)

        return stock_split(semantic, value)

    def full(semantic: Any, shape: Any, value: Any, dtype: Any, layout: Any = None) -> Any:
        return stock_full(semantic, shape, value, dtype, layout)

    with mock.patch.multiple(GluonSemantic, broadcast_impl_value=broadcast, split=split, full=full):
        yield
