"""Triton kernels. They are compiled without automatic FMA fusion, so all rounding is explicit."""
