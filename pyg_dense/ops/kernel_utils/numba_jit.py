"""The decorators that compile kernels, and the disk cache of their machine code.

numba's own ``cache=True`` raises if no directory is writable or the disk is full, executes damaged entries,
and does not notice a change in a callee from another file. This module holds every use of numba's private
interfaces: the cache classes, ``Dispatcher._cache`` and the ``_nrt`` option.
"""

import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize

Array = np.ndarray


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls. It releases the GIL, and is cached on disk where possible."""
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)  # type: ignore[call-overload]
    dispatcher._cache = _KernelCache(function)
    return dispatcher


# Compiles a function that only kernels call, and that allocates nothing. Reference counting of its array
# arguments would cost more than its work, and the threads would contend for the counters.
jit_inline: Callable[[Callable[..., Any]], Any] = numba.njit(  # type: ignore[call-overload]
    error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class _KernelCache(caching.NullCache):
    """One checksummed entry for each signature, CPU and source version. Any failure is a cache miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(Exception):  # Unpickling a damaged file can raise any exception.
            backend, entry, key = self._locate_entry(signature, context.codegen())
            checksum, payload = entry.load(key)
            if checksum == hashlib.sha256(payload).digest():
                return backend.rebuild(context, pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError, RuntimeError):  # numba raises RuntimeError if no directory is writable.
            backend, entry, key = self._locate_entry(signature, result.codegen)
            if backend.check_cachable(result):
                payload = serialize.dumps(backend.reduce(result))
                entry.flush()  # Replaces a damaged index, which `save` would fail to read.
                entry.save(key, (hashlib.sha256(payload).digest(), payload))

    def _locate_entry(self, signature: Any, codegen: Any) -> tuple[Any, Any, str]:
        backend = caching.CompileResultCacheImpl(self._function)
        sources = sorted(_collect_sources(self._function.__module__, {}).items())
        versions = (numba.__version__, sys.implementation.cache_tag, codegen.magic_tuple())
        key = hashlib.sha256(repr((sources, versions, signature)).encode()).hexdigest()[:24]
        # The key holds no path, so installations that share NUMBA_CACHE_DIR also share their entries.
        root = numba.config.CACHE_DIR  # type: ignore[attr-defined]
        directory = os.path.join(root, "pyg_dense") if root else backend.locator.get_cache_path()
        os.makedirs(directory, exist_ok=True)
        return backend, caching.IndexDataCacheFile(directory, f"{self._function.__name__}-{key}", key), key


def _collect_sources(module_name: str, sources: dict[str, object]) -> dict[str, object]:
    """Adds the text and the imported constants of a module, and those of the numba modules that it uses."""
    module = sys.modules[module_name]
    constants: dict[str, object] = {}
    sources[module_name] = Path(inspect.getfile(module)).read_bytes(), constants
    for name, value in vars(module).items():
        owner = getattr(value, "__module__", None) or ""
        if isinstance(value, int | float) and not name.startswith("_"):
            constants[name] = value
        elif isinstance(value, type) and hasattr(value, "_fields"):  # A signature omits the field names.
            constants[name] = value._fields
        if owner.startswith("pyg_dense.") and "numba" in owner and owner not in sources:
            _collect_sources(owner, sources)
    return sources
