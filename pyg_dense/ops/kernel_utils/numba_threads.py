"""Distributes kernels over threads.

numba's own ``parallel=True`` kills forked DataLoader workers and changes torch's thread count, so the kernels
are serial and release the GIL. Where possible they run on torch's OpenMP team, whose idle threads spin after
every torch op and would halve the speed of any other threads.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MIN_OPERATIONS_PER_TASK = 1 << 20  # Less arithmetic than this costs less than waking a thread.
_TASKS_PER_THREAD = 2

_OpenMPCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_openmp_parallel() -> Callable[..., None] | None:
    """``GOMP_parallel`` of the OpenMP runtime that torch links. Windows and some macOS builds have none."""
    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None


_openmp_parallel, _openmp_process_id = _find_openmp_parallel(), os.getpid()


def to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


def split_rows(num_rows: int, num_operations: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Splits rows that cost ``num_operations`` in total into one range for each task."""
    num_threads = torch.get_num_threads()
    max_tasks = 1 if num_threads == 1 else num_threads * _TASKS_PER_THREAD
    num_tasks = max(1, min(max_tasks, num_operations // _MIN_OPERATIONS_PER_TASK))
    if num_tasks > num_threads:  # The other threads would wait for a remaining task.
        num_tasks -= num_tasks % num_threads
    size = max(1, -(-num_rows // (num_tasks * multiple))) * multiple
    return list(pairwise([*range(0, num_rows, size), num_rows]))


def run_tasks(function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]]) -> list[Any]:
    """``[function(*task) for task in tasks]``, on as many threads as torch uses."""
    num_threads = torch.get_num_threads()
    if num_threads == 1 or len(tasks) <= 1:
        return [function(*task) for task in tasks]
    results: list[Any] = [None] * len(tasks)
    errors: list[BaseException] = []
    pending = iter(range(len(tasks)))

    def run_pending(_: object) -> None:
        try:
            for task_index in pending:
                results[task_index] = function(*tasks[task_index])
        except BaseException as error:  # An exception cannot propagate through OpenMP's C frames.
            errors.append(error)

    if _openmp_parallel is not None and os.getpid() == _openmp_process_id:  # A forked child has no team.
        _openmp_parallel(_OpenMPCallback(run_pending), None, num_threads, 0)
    else:
        with ThreadPoolExecutor(num_threads) as pool:
            pool.map(run_pending, range(num_threads))
    if errors:
        raise errors[0]
    return results
