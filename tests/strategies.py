"""Inputs for the property tests."""

import torch
from hypothesis import strategies as st

from tests.support import BF16, DEVICE, F16, F32, padded, transposed

DTYPES = st.sampled_from([BF16, F16, F32])
FORMATS = st.sampled_from(["e4m3", "e5m2"])


@st.composite
def activations(draw, multiple=1):
    """Draw a batch of matrices of any layout, whose rows differ widely in size; some are zero."""
    sizes = [*draw(st.lists(st.integers(1, 5), min_size=1, max_size=2))]
    width = multiple * draw(st.integers(1, 300 // multiple))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(DTYPES)
    low, high = (-26, 12) if dtype == F16 else (-135, 124)
    exponents = torch.randint(low, high, (*sizes, 1), generator=generator)
    x = torch.randn(*sizes, width, generator=generator) * 2.0 ** exponents.double()
    x *= torch.rand(*sizes, 1, generator=generator) > 0.1
    layout = draw(st.sampled_from([torch.clone, padded, transposed]))

    return layout(x.to(DEVICE, dtype))
