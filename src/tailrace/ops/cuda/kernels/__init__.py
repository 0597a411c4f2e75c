"""Triton kernels. They are compiled without contraction, so each rounding is one written here."""
