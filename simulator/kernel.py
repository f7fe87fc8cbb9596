"""Numba compilation. A kernel may call `inline` functions of another module only if its own imports them by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast
from zlib import crc32

import numba
from numba.extending import is_jitted


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, to run without the GIL. Cache the code if a directory is writable."""
    # Numba's cache only detects edits to the kernel's own file, so the other files' checksums go into its name.
    for path in sorted(_find_imported_files(function)):
        function.__qualname__ += f"_{crc32(Path(path).read_bytes()):x}"
    compile_ = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        return cast(F, compile_(cache=True)(function))
    except RuntimeError:
        return cast(F, compile_()(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` by inlining it into the kernels that call it, so that passing arrays has no overhead."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))


def specialize_kernel[F: Callable[..., Any]](compiled: F, *arguments: Any) -> F:
    """Compile for the exact types of `arguments`. The result skips type dispatch, which takes 0.1 µs per array."""
    return cast(F, cast(Any, compiled).compile(tuple(map(numba.typeof, arguments))))


def _find_imported_files(function: Callable[..., Any]) -> set[str]:
    """Return the files of the compiled functions that the module of `function` imports, transitively."""
    callees = [value.py_func for value in function.__globals__.values() if is_jitted(value)]
    imported = [callee for callee in callees if callee.__globals__ is not function.__globals__]
    return {path for callee in imported for path in (callee.__code__.co_filename, *_find_imported_files(callee))}
