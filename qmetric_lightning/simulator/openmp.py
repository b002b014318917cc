"""Torch's OpenMP threads: the kernel borrows them, and a forked process must not inherit them."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial

import torch

_RUNTIME = ctypes.CDLL(torch._C.__file__)
_SOFT_PAUSE = 1

# These threads spin between torch's operations, so they start at once, and threads of our own
# would fight them for the cores. Where they cannot be had, as on Windows, we do start our own.
run_in_parallel = getattr(_RUNTIME, "GOMP_parallel", None)
MICROSECONDS_TO_START = 15 if run_in_parallel else 100
"""A thread is worth starting for work that takes at least this long."""

# Simulating starts the threads even for a model that is too small for torch to do so. A forked
# child has none of them, and would wait for them for ever. So they are ended before each fork, and
# both processes start new ones when they need them.
end_threads = getattr(_RUNTIME, "omp_pause_resource_all", None)
if end_threads and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=partial(end_threads, _SOFT_PAUSE))


@cache
def _own_threads(process: int) -> ThreadPoolExecutor:
    """By process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "qmetric-kernel")


def run_on_threads(function: Callable[[int], None], address: int, threads: int) -> None:
    """Call machine code on up to `threads` threads. Each must take tasks until none is left."""
    if threads == 1:
        function(address)
    elif run_in_parallel:
        run_in_parallel(function, ctypes.c_void_p(address), threads, 0)
    else:
        others = [_own_threads(os.getpid()).submit(function, address) for _ in range(threads - 1)]
        try:
            function(address)
        finally:  # even if interrupted, since the caller then frees the memory
            wait([other for other in others if not other.cancel()])
