"""Torch's OpenMP threads: the kernel borrows them, and a forked process must not inherit them."""

import ctypes
import os
from functools import partial

import torch

_RUNTIME = ctypes.CDLL(torch._C.__file__)
_SOFT_PAUSE = 1

# These threads spin between torch's operations, so they start at once, and threads of our own
# would fight them for the cores. Where torch has none, one thread does the work.
run_in_parallel = getattr(_RUNTIME, "GOMP_parallel", None)

# Simulating starts the threads even for a model that is too small for torch to do so. A forked
# child has none of them, and would wait for them for ever. So they are ended before each fork, and
# both processes start new ones when they need them.
end_threads = getattr(_RUNTIME, "omp_pause_resource_all", None)
if end_threads and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=partial(end_threads, _SOFT_PAUSE))
