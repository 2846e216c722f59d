"""The numba backend's disk cache and threads, and the private interfaces that they use."""

import ctypes
import errno
import importlib
import os
import sys
import threading

import numba
import numpy as np
import pytest
import torch

from pyg_dense import Clouds, nn
from pyg_dense.ops.kernel_utils import numba_threads
from pyg_dense.ops.kernel_utils.numba_jit import jit_inline
from pyg_dense.ops.search import search_self_knn

CALLER = """
from pyg_dense.numba_test_callee import get_value
from pyg_dense.ops.kernel_utils.numba_jit import jit_kernel

@jit_kernel
def add_value(x):
    return x + get_value()
"""
CALLEE = """
from pyg_dense.ops.kernel_utils.numba_jit import jit_inline

@jit_inline
def get_value():
    return {value}
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Imports a kernel as a new process would. Its callee is in another file and returns ``value``."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_modules(value=1):
        for name, source in (("callee", CALLEE.format(value=value)), ("caller", CALLER)):
            (tmp_path / f"{name}.py").write_text(source)
            spec = importlib.util.spec_from_file_location(
                f"pyg_dense.numba_test_{name}", tmp_path / f"{name}.py"
            )
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, spec.name, module)
            spec.loader.exec_module(module)
        return module.add_value

    return import_modules


def assert_cache_hit(kernel):
    assert kernel(1) == 2
    assert kernel.stats.cache_hits, "numba's private cache interface has changed: update numba_jit.py"


@pytest.mark.parametrize("subdirectory", ["", "shared"])
def test_kernels_are_cached(import_kernel, tmp_path, monkeypatch, subdirectory):
    if subdirectory:
        monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / subdirectory))
    assert import_kernel()(1) == 2
    assert list((tmp_path / subdirectory).rglob("*.nbc"))
    assert_cache_hit(import_kernel())


def test_changed_callee_invalidates_the_cache(import_kernel):
    assert [import_kernel(value)(1) for value in (1, 5)] == [2, 6]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", ["emptied", "truncated", "zeroed_block"])
def test_damaged_cache_entry_is_replaced(import_kernel, tmp_path, suffix, damage):
    import_kernel()(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    data = path.read_bytes()
    cut = len(data) // 4
    damaged = {
        "emptied": b"",
        "truncated": data[:cut],
        "zeroed_block": data[:cut] + bytes(cut) + data[2 * cut :],
    }
    path.write_bytes(damaged[damage])
    kernel = import_kernel()
    assert kernel(1) == 2 and not kernel.stats.cache_hits
    assert_cache_hit(import_kernel())


@pytest.mark.parametrize(("function", "code"), [("makedirs", errno.EROFS), ("replace", errno.ENOSPC)])
def test_kernels_run_on_a_read_only_or_full_disk(import_kernel, tmp_path, monkeypatch, function, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, function, fail)
    assert import_kernel()(1) == 2
    assert not list(tmp_path.rglob("*.nb*"))


def test_inline_functions_have_no_reference_counting():
    """If the function can allocate, the meaning of the private ``_nrt`` option has changed."""
    allocate = jit_inline(lambda: np.empty(1))
    with pytest.raises(Exception, match="NRT"):
        numba.njit(lambda: allocate())()


@pytest.fixture
def set_num_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


def assert_tasks_run_concurrently():
    barrier = threading.Barrier(2, timeout=20)
    assert sorted(numba_threads.run_tasks(barrier.wait, [(), ()])) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        numba_threads.run_tasks(divmod, [(1, 1), (1, 0)])


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs OpenMP"
)
def test_tasks_run_on_the_openmp_team_of_torch(set_num_threads):
    assert numba_threads._find_openmp_parallel(), (
        "torch no longer links GOMP_parallel: update numba_threads.py"
    )
    set_num_threads(2)
    assert_tasks_run_concurrently()


@pytest.mark.parametrize("error", [OSError, AttributeError])
def test_tasks_run_without_openmp_as_on_windows_and_macos(set_num_threads, monkeypatch, error):
    def fail(*args):
        raise error

    monkeypatch.setattr(ctypes, "CDLL", fail)
    monkeypatch.setattr(numba_threads, "_openmp_parallel", numba_threads._find_openmp_parallel())
    set_num_threads(2)
    assert_tasks_run_concurrently()


@pytest.mark.parametrize("width", [3, 8])
def test_search_is_independent_of_the_thread_count(set_num_threads, width):
    x, clouds = torch.randn(21_000, width).cumsum(0), Clouds.from_sizes([1000, 20_000])
    results = []
    for num_threads in (1, 3):
        set_num_threads(num_threads)
        results.append(search_self_knn(x, clouds, 9).index)
    assert torch.equal(*results)


def test_gradients_repeat_bit_for_bit(set_num_threads):
    first, second = nn.ADPGConv(3, 32, depth=2), nn.CurveConv(32, 32, num_curves=300)
    pos, clouds = torch.rand(900, 3), Clouds.from_sizes([300, 600])
    parameters = [*first.parameters(), *second.parameters()]

    def compute_grads():
        x, error = first(pos, clouds, return_error=True)
        return torch.autograd.grad(second(x, pos, clouds).square().sum() + error, parameters)

    set_num_threads(3)
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # It also fills uninitialized tensors with NaN.
    try:
        assert all(map(torch.equal, compute_grads(), compute_grads()))
    finally:
        torch.use_deterministic_algorithms(previous)
