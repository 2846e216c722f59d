"""The reduction codes and size limits that the op shares with its kernels."""

MOMENTS, GRAM, MEAN, MAX, PROJECT = range(5)
REDUCTION_CODES = {"moments": MOMENTS, "gram": GRAM, "mean": MEAN, "max": MAX, "project": PROJECT}

# The widest MLPs that fit the Triton kernels' registers: by whether the products are in bf16, then by depth.
TRITON_NARROW = {False: {1: 64}, True: {1: 64, 2: 64}}
TRITON_WIDE_RANKS = 128  # The kernels for all other MLPs hold a target's edges in one tile.


def is_narrow(width: int, depth: int, bf16: bool) -> bool:
    return depth == 0 or width <= TRITON_NARROW[bf16].get(depth, 0)
