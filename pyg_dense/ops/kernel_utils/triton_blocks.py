"""Masked loads and stores of row-major matrices, and products of blocks."""

import triton
import triton.language as tl

# Without a stated limit, the assembler may spill to fit more programs on a multiprocessor.
LAUNCH_OPTIONS = {"num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}


def compute_block_size(width: int) -> int:
    """The smallest block that holds ``width`` values: a power of two, and at least the 16 of a product."""
    return max(triton.next_power_of_2(width), 16)


def has_warp_group_products() -> bool:
    """Whether the current GPU is a Hopper. The interpreter counts as one, since large tiles suit it."""
    return triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90


@triton.jit
def load_block(
    matrix: tl.tensor, row: tl.tensor, valid: tl.tensor, col: tl.tensor, C: tl.tensor
) -> tl.tensor:
    return tl.load(
        matrix + row[:, None] * C + col[None, :], mask=valid[:, None] & (col < C)[None, :], other=0.0
    )


@triton.jit
def load_row(matrix: tl.tensor, row: tl.tensor, col: tl.tensor, C: tl.tensor) -> tl.tensor:
    return tl.load(matrix + row * C + col, mask=col < C, other=0.0)


@triton.jit
def store_block(
    matrix: tl.tensor, row: tl.tensor, valid: tl.tensor, col: tl.tensor, value: tl.tensor, C: tl.tensor
) -> None:
    tl.store(matrix + row[:, None] * C + col[None, :], value, mask=valid[:, None] & (col < C)[None, :])


@triton.jit
def store_row(matrix: tl.tensor, row: tl.tensor, col: tl.tensor, value: tl.tensor, C: tl.tensor) -> None:
    tl.store(matrix + row * C + col, value, mask=col < C)


@triton.jit
def atomic_add_row(matrix: tl.tensor, row: tl.tensor, col: tl.tensor, value: tl.tensor, C: tl.tensor) -> None:
    tl.atomic_add(matrix + row * C + col, value, mask=col < C, sem="relaxed")


@triton.jit
def atomic_add_block(
    matrix: tl.tensor, row: tl.tensor, valid: tl.tensor, col: tl.tensor, value: tl.tensor, C: tl.tensor
) -> None:
    """Adds atomically. ``valid`` has the shape of ``value``, or broadcasts to it."""
    pointers = matrix + row[:, None] * C + col[None, :]
    tl.atomic_add(pointers, value, mask=valid & (col < C)[None, :], sem="relaxed")


@triton.jit
def cast_operand(block: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    return block.to(tl.bfloat16 if BF16 else tl.float32)


@triton.jit
def accumulate_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """``total + a @ b`` on tensor cores; unless ``BF16``, nearly as exact as float32."""
    if BF16:
        total = tl.dot(cast_operand(a, BF16), cast_operand(b, BF16), total)
    else:
        total = tl.dot(cast_operand(a, BF16), cast_operand(b, BF16), total, input_precision="tf32x3")
    return total


@triton.jit
def apply_leaky_relu(y: tl.tensor, sign: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """LeakyReLU if ``sign`` is ``y``; its gradient if ``sign`` is its output."""
    return tl.where(sign.to(tl.float32) > 0, y, y * slope)


@triton.jit
def multiply_blocks(a: tl.tensor, b: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    return accumulate_product(tl.zeros((a.shape[0], b.shape[1]), tl.float32), a, b, BF16)
