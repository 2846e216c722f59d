import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Without a GPU the Triton kernels run in its interpreter, which must be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from pyg_dense import set_backend
from pyg_dense.ops.numerics import supports_bf16

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

GPU = torch.cuda.is_available()
BACKENDS = [
    ("numba", "cpu"),
    ("torch", "cpu"),
    ("torch_cluster", "cpu"),
    ("triton", "cuda" if GPU else "cpu"),
    ("torch", "cuda"),
    ("torch_cluster", "cuda"),
]


def pytest_addoption(parser):
    default = Path(__file__).parent / "data"
    parser.addoption("--reference-dir", default=str(default), help="directory of whole-model reference cases")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _use(name, device):
    if device == "cuda" and not GPU:
        pytest.skip("needs a GPU")
    if name != "torch" and importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")
    with set_backend(name):
        yield name, torch.device(device)


@pytest.fixture(params=BACKENDS, ids="-".join)
def backend(request):
    """Selects each backend in turn, and gives its name and device."""
    yield from _use(*request.param)


@pytest.fixture(params=[BACKENDS[0], BACKENDS[3]], ids="-".join)
def fused_backend(request):
    """The backends that have fused kernels."""
    yield from _use(*request.param)


@pytest.fixture
def triton_device():
    """Selects Triton, and gives its device."""
    for _, device in _use(*BACKENDS[3]):
        yield device


@pytest.fixture
def bf16_products(triton_device, monkeypatch):
    """Makes the Triton kernels round their operands as under autocast, in the interpreter too."""
    if GPU and not supports_bf16(triton_device):
        pytest.skip("needs a GPU with bfloat16")
    for module in ("edge_mlp", "linear"):
        monkeypatch.setattr(f"pyg_dense.ops.{module}.is_bf16_autocast_enabled", lambda _: True)
    if not GPU:  # The interpreter would multiply the bit patterns as integers.
        from triton.language import float32
        from triton.runtime.interpreter import InterpreterBuilder

        dot = InterpreterBuilder.create_dot

        def create_float32_dot(self, a, b, *rest):
            return dot(self, self.cast_impl(a, float32), self.cast_impl(b, float32), *rest)

        monkeypatch.setattr(InterpreterBuilder, "create_dot", create_float32_dot)
    return triton_device


@pytest.fixture
def real_data():
    directory = os.environ.get("PYG_DENSE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs real data: set PYG_DENSE_DATA to its directory")
    return Path(directory)
