"""What differs between the supported releases of Torch and Triton. No other code asks for them."""

import triton

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
