"""Benchmarks: datasets, a load generator, the engines and servers that it drives, and reports."""
