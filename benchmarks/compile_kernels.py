"""Compiles the Triton kernels for real GPUs, on any machine, and prints their registers and spills.

The launchers run as usual, but on a stand-in driver that builds each kernel and does not start it. The exit
status is 1 if a kernel needs more shared memory than every such GPU has, or spills. The edge backward kernel
on Hopper's large tiles is the exception: it trades a bounded spill for far fewer barriers.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from pyg_dense import Clouds
from pyg_dense.nn.linear_norm import LinearNorm
from pyg_dense.ops import backend, edge_mlp, walk
from pyg_dense.ops.attention import attend
from pyg_dense.ops.curve_gate import apply_gate
from pyg_dense.ops.curve_pooling import pool_curves
from pyg_dense.ops.curve_starts import curve_starts
from pyg_dense.ops.edge_mlp.constants import GRAM, MAX, MEAN, MOMENTS, PROJECT
from pyg_dense.ops.edge_mlp.triton_kernels import edge_backward, edge_forward
from pyg_dense.ops.edge_terms import compute_edge_terms
from pyg_dense.ops.linear import apply_linear_and_sum, apply_linear_norm
from pyg_dense.ops.norm import Moments
from pyg_dense.ops.norm.triton_kernels import fold_running
from pyg_dense.ops.norm_activation import apply_norm
from pyg_dense.ops.sample.triton_kernels import find_outermost, fps
from pyg_dense.ops.search.triton_kernels import ball, knn
from pyg_dense.ops.weighted_gather import gather_weighted

HOPPER_BACKWARD_SPILL = 512  # Bytes for each thread.
SHARED_MEMORY = 99 * 1024  # Of sm_86 and sm_89, the smallest since sm_80.


def launch_search(quick: bool) -> None:
    cases = [(1024, 3, 21), (20_000, 3, 16), (1024, 64, 100)]
    for size, width, k in cases + (
        [] if quick else [(2048, 3, 33), (2048, 3, 100), (20_000, 3, 33), (999, 3, 400)]
    ):
        x, clouds = torch.rand(size, width), Clouds.from_sizes([size])
        knn(x, x, clouds, clouds, k, True)
    clouds, samples = Clouds.from_sizes([1024, 5000, 20_000]), Clouds.from_sizes([9, 9, 9])
    pos = torch.rand(clouds.num_points, 3)
    fps(pos, clouds, samples, torch.zeros(3, dtype=torch.long))
    ball(pos, pos, clouds, clouds, 0.1, 20)
    knn(pos[:27], pos, samples, clouds, 3, False)


def launch_curves(width: int, k: int) -> None:
    z, index, clouds = torch.rand(99, width), torch.zeros(99, k, dtype=torch.long), Clouds.from_sizes([99])
    walker = walk.Walker(torch.rand(3, 2 * width), torch.rand(2, 3), torch.empty(0, 3), [1e-5, 1e-5])
    start, _ = curve_starts(z[:, 0], clouds, 9)
    walk.walk(z.requires_grad_(), index, start, start >= 0, walker, 2)[0].sum().backward()
    apply_gate(z, z[:1])[0].sum().backward()
    for mask in (None, torch.ones(1, 33, dtype=torch.bool)):
        pool_curves(z.view(1, 33, 3, width), z[:1], mask)[0].sum().backward()


def launch_per_point_ops(dtype: torch.dtype) -> None:
    x, geometry = torch.rand(99, 32, dtype=dtype, requires_grad=True), torch.rand(99, 9)
    torch.add(
        *compute_edge_terms(geometry, geometry, torch.rand(32, 9), torch.rand(32), x, x)
    ).sum().backward()
    gather_weighted(x, torch.zeros(99, 3, dtype=torch.long), torch.rand(99, 3)).sum().backward()
    find_outermost(torch.rand(99, 3), torch.tensor([0, 99]), 1e-5, torch.empty(1, dtype=torch.long))


def launch_attention(width: int, dtype: torch.dtype, masked: bool) -> None:
    query, key = torch.rand(99, width, dtype=dtype, requires_grad=True), torch.rand(1, 9, width)
    mask = torch.ones(1, 9, dtype=torch.bool) if masked else None
    attend(query, key, key, mask, Clouds.from_sizes([99])).sum().backward()


def launch_norms() -> None:
    block = LinearNorm(16, 16)
    for pivot in (None, torch.rand(16)):
        block.fold_norm(Moments(torch.rand(17, 16), 99, pivot))[0].sum().backward()
    for bias in (None, torch.rand(16)):
        fold_running(torch.rand(16, 16), bias, *torch.rand(4, 16), 1e-5, torch.empty(16, 16), torch.empty(16))


def launch_norm_activation(num_rows: int, width: int, dtype: torch.dtype) -> None:
    block, x = LinearNorm(width, width), torch.empty(num_rows, width, dtype=dtype, requires_grad=True)
    for residual in (None, x):
        apply_norm(x, block.norm, residual, 0.2).sum().backward()
        if dtype == torch.bfloat16:
            apply_linear_norm(x, block.lin.weight, None, block.norm, residual, 0.2)
    for bias in (None, block.norm.bias):
        y, sums = apply_linear_and_sum(x, block.lin.weight, bias)
        apply_norm(y, block.norm, None, 0.2, sums).sum().backward()


def launch_edges(width: int, depth: int, reduce: int, bf16: bool, k: int = 20) -> None:
    x, index = torch.rand(99, width), torch.zeros(99, k, dtype=torch.long)
    projection = torch.rand((k, 64 if depth else 128, width) if reduce == PROJECT else (0, 0, width))
    inputs = (x, x, torch.rand(depth, width, width), torch.rand(depth, width), projection, torch.rand(99))
    out, argmax = edge_mlp.custom_ops.allocate_outputs(x, projection, k, 0, reduce, "triton")
    edge_forward(inputs, index, reduce, 0.2, bf16, out, argmax)
    edge_backward(inputs, index, reduce, 0.2, bf16, out, argmax, list(inputs))


def launch_quick() -> None:
    launch_search(quick=True)
    launch_curves(16, 20)
    launch_per_point_ops(torch.bfloat16)
    launch_attention(8, torch.bfloat16, masked=True)
    launch_norms()
    launch_norm_activation(16384, 512, torch.bfloat16)
    for depth, reduce in enumerate((MAX, PROJECT, MEAN)):
        launch_edges(16, depth, reduce, bf16=True)
    launch_edges(80, 2, MEAN, bf16=False)


def launch_all() -> None:
    launch_search(quick=False)
    for dtype in (torch.float32, torch.bfloat16):
        launch_per_point_ops(dtype)
    launch_norms()
    for options in product((99, 16384), (1, 16, 68, 512), (torch.float32, torch.bfloat16)):
        launch_norm_activation(*options)
    for width, k in product((16, 32, 64, 128, 256), (16, 32)):
        launch_curves(width, k)
    for options in product((8, 16, 32, 64), (torch.float32, torch.bfloat16, torch.float16), (False, True)):
        launch_attention(*options)
    for bf16, depth, width in product((False, True), range(3), (16, 32, 48, 64, 128, 256)):
        reductions = [MAX, MEAN, GRAM] + [MOMENTS] * (depth == 0)
        for reduce in reductions + [PROJECT] * edge_mlp.is_narrow(width, depth, bf16):
            launch_edges(width, depth, reduce, bf16)
    # The wide kernels take the width and the depth at run time, but not the ranks.
    for bf16, reduce, width, k in product(
        (False, True), (MAX, MEAN, GRAM), (16, 80, 128), (8, 16, 32, 64, 128)
    ):
        launch_edges(width, 3, reduce, bf16, k)


def read_resource_usage(kernel: triton.compiler.CompiledKernel) -> tuple[int, int]:
    """Registers for each thread, and bytes spilled."""
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return int(registers), int(stack)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--quick", action="store_true", help="one configuration of each kernel")
    options = parser.parse_args()
    launch, fits = JITFunction.run, {}

    def build(function: JITFunction, *args: object, warmup: bool, **keywords: object) -> None:
        kernel = launch(function, *args, warmup=True, **keywords)
        if kernel.hash not in fits:
            (registers, spilled), shared = read_resource_usage(kernel), kernel.metadata.shared
            arguments = dict(zip(function.arg_names, args, strict=False)) | keywords
            has_large_tile = kernel.metadata.target.arch == 90 and arguments.get("TARGETS", 0) >= 32
            max_spill = HOPPER_BACKWARD_SPILL if kernel.name == "_backward" and has_large_tile else 0
            fits[kernel.hash] = (
                spilled <= max_spill
                and shared <= SHARED_MEMORY
                and registers * kernel.metadata.num_warps <= 2048
            )
            constants = " ".join(f"{name}={value}" for name, value in arguments.items() if name.isupper())
            figures = f"{registers:3} registers {spilled:5} spilled {shared:6} shared"
            print(f"sm_{kernel.metadata.target.arch} {figures}  {kernel.name} {constants}", flush=True)

    JITFunction.run, backend._INTERPRETED = build, True
    backend.set_backend("triton")
    for arch in options.arch:
        driver = SimpleNamespace(
            get_current_device=lambda arch=arch: arch,
            get_current_stream=lambda _: 0,
            get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
        )
        triton.runtime.driver.set_active(driver)
        (launch_quick if options.quick else launch_all)()
    print(f"{sum(fits.values())} of {len(fits)} kernels fit (Triton {triton.__version__})")
    sys.exit(not all(fits.values()))


if __name__ == "__main__":
    main()
