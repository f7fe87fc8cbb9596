"""Identifies the code that a result depends on: adreplay, its libraries and any plug-ins."""

import ast
import sys
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from replay.version import VERSION
from simulator.plugins import PluginSpec
from simulator.specs import LightGbmFile

_PACKAGES = ("policies", "replay", "simulator")


def get_versions() -> dict[str, str]:
    """Return the versions of adreplay and of the libraries that affect its results."""
    return {"adreplay": VERSION} | {name: metadata.version(name) for name in ("lightgbm", "numba", "numpy")}


@cache
def get_code_versions() -> dict[str, str]:
    """Return the versions and a digest of adreplay's source, since a checkout changes more often than its version."""
    root = Path(__file__).parent.parent
    files = (file for package in _PACKAGES for file in sorted((root / package).rglob("*.py")))
    return get_versions() | {"adreplay's source": _hash_files(files)}


def compute_plugin_digests(plugin: PluginSpec | LightGbmFile) -> dict[str, str]:
    """Return a digest or version for `plugin` and each package that it imports, also through the user's modules."""
    if isinstance(plugin, LightGbmFile):
        return {plugin.path: _hash_files([Path(plugin.path).expanduser()])}
    source = plugin.resolve_source()
    if source.endswith(".py"):
        digests, pending = {source: _hash_files([Path(source)])}, _find_imports([Path(source)])
    else:
        digests, pending = {}, {source.partition(".")[0]}
    plugin_packages = set() if digests else set(pending)
    while pending := pending - {*digests, *_PACKAGES, *sys.stdlib_module_names, "__main__", ""}:
        package = pending.pop()
        files = _list_source_files(package)
        is_installed = any({"site-packages", "dist-packages"} & set(file.parts) for file in files[:1])
        if is_installed and package not in plugin_packages:
            digests[package] = " ".join(map(metadata.version, _get_distributions().get(package, ())))
        else:
            digests[package] = _hash_files(files)
            pending |= set() if is_installed else _find_imports(files)
    return digests


_get_distributions = cache(metadata.packages_distributions)


def _list_source_files(package: str) -> list[Path]:
    spec = find_spec(package)
    if spec and spec.submodule_search_locations:
        return [file for path in spec.submodule_search_locations for file in sorted(Path(path).rglob("*.py"))]
    return [Path(spec.origin)] if spec and spec.origin else []


def _find_imports(files: Iterable[Path]) -> set[str]:
    names = []
    for file in files:
        try:
            tree = ast.parse(file.read_bytes())
        except OSError, SyntaxError, ValueError:
            continue  # loading the plug-in reports the error
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _hash_files(files: Iterable[Path]) -> str:
    return sha256(b"\0".join(file.read_bytes() for file in files if file.is_file())).hexdigest()[:12]
