"""Tells the user of a command why its first step is slow."""

import functools
import sys
from typing import Any

import torch

from pyg_dense.ops.backend import explain_backend


def announce_compilation(device: torch.device) -> None:
    """From now on, prints one line when a kernel for ``device`` is compiled and not read from the cache."""
    _install_listener(explain_backend(device)[0])


@functools.cache
def _install_listener(backend: str) -> None:
    if backend == "triton":
        from triton import knobs

        def on_compiled(*, cache_hit: bool, **_: Any) -> None:
            if not cache_hit:
                _print_notice()

        knobs.compilation.listener = on_compiled
    elif backend == "numba":
        from numba.core import event

        class CompileListener(event.Listener):
            def on_start(self, _: event.Event) -> None:
                _print_notice()

            def on_end(self, _: event.Event) -> None:
                pass

        event.register("numba:compile", CompileListener())


@functools.cache
def _print_notice() -> None:
    print("Compiling kernels, which takes up to a minute. Later runs read the cache.", file=sys.stderr)
