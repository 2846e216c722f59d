"""Which backend runs on which machine. CUDA devices here are only names: nothing is allocated on them."""

import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from small_models import MODELS
from torch.overrides import TorchFunctionMode

from pyg_dense import Clouds, set_backend
from pyg_dense.ops import backend
from pyg_dense.ops.numerics import gather_rows, supports_bf16

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def make_cuda_tensor(dtype=torch.float32):
    return SimpleNamespace(device=CUDA, dtype=dtype, is_cuda=True)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A T4 with a working tool chain."""
    pytest.importorskip("triton")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(backend, "_INTERPRETED", False)
    monkeypatch.setattr(backend, "_process_choices", [])
    monkeypatch.setattr(backend, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr("pyg_dense.ops.kernel_utils.triton_probe.launch_empty_kernel", lambda _: None)
    backend._probe_triton.cache_clear()
    backend._warn_once.cache_clear()
    yield monkeypatch
    backend._probe_triton.cache_clear()


def test_t4_runs_the_kernels_in_float32(machine):
    assert backend.select_backend(make_cuda_tensor()) == "triton"
    assert backend.select_backend(make_cuda_tensor(torch.bfloat16)) == "torch"


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("torch.cuda.get_device_capability", lambda _: (6, 0), "compute capability 6.0"),
        ("torch.version.hip", "6.4", "NVIDIA"),
        ("pyg_dense.ops.backend.sys", SimpleNamespace(platform="win32"), "Windows"),
        ("shutil.which", lambda _: None, "no C compiler"),
        ("pyg_dense.ops.backend.sysconfig", SimpleNamespace(get_path=lambda *_: "absent"), "Python.h"),
        ("pyg_dense.ops.kernel_utils.triton_probe.launch_empty_kernel", None, "cannot launch"),
    ],
)
def test_fallback_warns_once_and_explicit_backend_raises(machine, target, value, reason):
    machine.setattr(target, value)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert [backend.select_backend(make_cuda_tensor()) for _ in range(3)] == ["torch"] * 3
    (notice,) = [str(notice.message) for notice in notices]
    assert reason in notice and "faster" in notice
    with set_backend("triton"), pytest.raises(ValueError, match=reason):
        backend.select_backend(make_cuda_tensor())


def test_choice_is_a_constant_under_compile(machine):
    def scale(x):
        return x * len(backend.explain_backend(CUDA)[0]) * (2 if supports_bf16(CUDA) else 1)

    assert torch.compile(scale, fullgraph=True, backend="eager")(torch.ones(())) == len("triton")


def test_block_holds_for_its_own_thread(machine):
    barrier, observed = threading.Barrier(2, timeout=10), {}

    def run_block(name):
        with set_backend(name):
            barrier.wait()
            observed[name] = backend.explain_backend(CPU)[0]
            barrier.wait()

    set_backend("torch")
    threads = [threading.Thread(target=run_block, args=[name]) for name in ("numba", "auto")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert observed == {"numba": "numba", "auto": "numba"}
    assert backend.explain_backend(CPU)[0] == "torch"


@pytest.mark.parametrize("name", ["curvenet-segmenter", "drnet-classifier"])
def test_deterministic_gradients_repeat(name):
    device = CUDA if torch.cuda.is_available() else CPU
    model, pos = MODELS[name]().to(device), torch.rand(3, 200, 3, device=device)

    def compute_grads():
        torch.manual_seed(0)
        return torch.autograd.grad(model(pos).square().sum(), [*model.parameters()], allow_unused=True)

    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(compute_grads(), compute_grads(), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode_avoids_atomic_kernels(machine):
    machine.setattr("torch.are_deterministic_algorithms_enabled", lambda: True)
    assert backend.select_backend(make_cuda_tensor()) == "torch"
    assert backend.select_search_backend(make_cuda_tensor()) == "triton"


class RefuseFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != torch.float64, function
        return result


@pytest.mark.parametrize("name", MODELS)
def test_torch_backend_needs_no_float64(name):
    """Apple's MPS has none."""
    model, clouds = MODELS[name](), Clouds.from_sizes([40, 3, 25])
    with set_backend("torch"), RefuseFloat64():
        model(torch.rand(68, 3), clouds).sum().backward()
        assert model.eval()(torch.rand(68, 3), clouds).isfinite().all()


@pytest.mark.parametrize("sizes", [[3000, 3000], [3000, 5]])
def test_broadcast_gradient_is_summed_in_float32(sizes):
    clouds, x = Clouds.from_sizes(sizes), torch.ones(2, 4, dtype=torch.bfloat16, requires_grad=True)
    for out in (clouds.broadcast_to_points(x), gather_rows(x, clouds.batch)):
        (grad,) = torch.autograd.grad(out.sum(), x)
        assert torch.equal(grad[:, 0], torch.tensor(sizes).bfloat16())


def test_compile_selects_the_same_backend_as_eager_mode():
    def mark_numba(x):
        return x + (backend.select_backend(x) == "numba")

    assert torch.compile(mark_numba, fullgraph=True, backend="eager")(torch.zeros(1)) == 1
