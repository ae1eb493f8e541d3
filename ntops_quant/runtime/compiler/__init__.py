"""From a pair to a kernel: the only code that knows NineToothed's and Triton's insides."""
