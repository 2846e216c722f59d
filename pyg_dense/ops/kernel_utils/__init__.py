"""Vector types, threads, tiles and constants that the kernels of several ops share."""
