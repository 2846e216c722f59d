"""The limit on a norm's partial sums, which the kernels of ``ops.linear`` also write."""

MAX_PARTIAL_SUMS = 128
