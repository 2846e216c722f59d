"""The comparisons and timings of ``pyg-dense check``, which the tests and the benchmarks share."""
