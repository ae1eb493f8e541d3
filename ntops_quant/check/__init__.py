"""`python -m ntops_quant.check` compares each operator with its reference on the present device."""
