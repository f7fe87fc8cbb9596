"""Setup for the command line's process and its workers. The process of a Python API caller is never modified."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Collection
from importlib import import_module

lazy from simulator.specs import TREE_MODELS, ModelSpec

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    """Configure garbage collection, BLAS threads and the allocator. Call it before NumPy and Arrow are imported."""
    # Imports make many objects and little garbage. Collecting among them, and again at exit, takes most of a second.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    # Idle BLAS threads spin on cores that reading needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc":
        # Page faults are slow, so Arrow, NumPy and all threads share one heap, which retains freed memory.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        for parameter, value in {_M_TRIM_THRESHOLD: 2**27, _M_MMAP_THRESHOLD: 2**25, _M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def load_libraries(models: Collection[ModelSpec], *modules: str) -> None:
    """Import `modules`, and LightGBM if `models` use it, but not pandas and scikit-learn, which are slow to import."""
    if not TREE_MODELS.isdisjoint(models):
        blocked_modules = [name for name in ("pandas", "sklearn") if name not in sys.modules]
        sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]
        try:
            import_module("lightgbm")
        finally:
            for name in blocked_modules:
                del sys.modules[name]
    for module in modules:
        import_module(module)
