"""Handles a user's module that has the same name as one of adreplay's packages."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_PACKAGES = ("policies", "simulator")
_ROOT = Path(__file__).resolve().parent.parent


def _find_shadowing_file(package: str, directories: list[str]) -> Path | None:
    spec = PathFinder.find_spec(package, directories)
    origin = Path(spec.origin).resolve() if spec and spec.origin else None
    return None if origin == _ROOT / package / "__init__.py" else origin


def reorder_sys_path() -> None:
    """Move directories with a shadowing module to the end of `sys.path`. Only the command line may do this."""
    sys.path.sort(key=lambda path: any(_find_shadowing_file(package, [path or os.curdir]) for package in _PACKAGES))


def validate_no_shadowing() -> None:
    """Raise `ImportError` for a shadowing module. The Python API must not change what its caller imports."""
    for package in _PACKAGES:
        loaded_file = getattr(sys.modules.get(package), "__file__", None)
        origin = Path(loaded_file).resolve() if loaded_file else _find_shadowing_file(package, sys.path)
        if origin and origin != _ROOT / package / "__init__.py":
            raise ImportError(
                f"{origin} hides adreplay's own package {package!r}. Rename that file, for example to my_{package}.py."
            )
