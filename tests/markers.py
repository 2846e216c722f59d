"""Decorators that mark only the Triton case of a test as slow, where it runs in the interpreter."""

import pytest
from conftest import BACKENDS, GPU


def _parametrize_backends(fixture_name, names):
    cases = [
        pytest.param(case, id="-".join(case), marks=[pytest.mark.slow] * (case[0] == "triton" and not GPU))
        for case in BACKENDS
        if names is None or case[0] in names
    ]
    return pytest.mark.parametrize(fixture_name, cases, indirect=True)


backends_with_slow_interpreter = _parametrize_backends("backend", None)
fused_backends_with_slow_interpreter = _parametrize_backends("fused_backend", ("numba", "triton"))
