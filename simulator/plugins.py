"""Plug-ins: user-defined models and policies. This module identifies them, loads them and attributes their errors."""

import importlib
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from importlib.util import module_from_spec, spec_from_file_location
from inspect import isclass, isroutine
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any, Literal, Self

lazy import cloudpickle

from simulator.errors import InputError

type PluginRole = Literal["model", "policy"]

_OBJECT_SOURCE = "object"
_IMPORT_LOCK = Lock()
_pickled_objects: dict[str, bytes] = {}  # by plug-in name; each is a snapshot taken by `register_object`


@dataclass(frozen=True)
class PluginSpec:
    """A reference to a plug-in: `path.py:factory`, `module:factory`, or `object:label@digest` for a Python object.

    Parsing, hashing and pickling a spec import nothing. Only `create` runs the plug-in's code.
    """

    role: PluginRole
    source: str  # a file path, a module name, or "object"
    factory: str

    @classmethod
    def parse(cls, role: PluginRole, name: str) -> Self:
        source, _, factory = name.rpartition(":")
        return cls(role, source, factory)

    def __str__(self) -> str:
        return f"{self.source}:{self.factory}"

    @property
    def is_process_local(self) -> bool:
        """Whether workers cannot load it: an object, or a factory in a script or notebook, has no importable source."""
        return self.source in (_OBJECT_SOURCE, "__main__")

    def resolve_source(self) -> str:
        """Return the file path or module name to import, and add the working directory to `sys.path`."""
        working_directory = str(Path.cwd())
        if working_directory not in sys.path:
            sys.path.append(working_directory)  # last, so that a local file cannot shadow a library
        # A local module with the name of one of adreplay's packages can only be imported by its path.
        if self.source in ("policies", "simulator") and Path(f"{self.source}.py").is_file():
            return f"{self.source}.py"
        return self.source

    def create(self) -> Any:
        """Return a new instance: the result of calling the factory, or a copy of the registered object."""
        if self.source == _OBJECT_SOURCE:
            if str(self) not in _pickled_objects:
                raise self.create_error("was a Python object in another process. Pass the object again.")
            plugin = pickle.loads(_pickled_objects[str(self)])
            return self.call(plugin) if isclass(plugin) or isroutine(plugin) else plugin
        source = self.resolve_source()
        factory: Any = getattr(self.call(_import_source, source), self.factory, None)
        if not callable(factory):
            raise InputError(f"The {self.role} {self}: {source} has no function or class named {self.factory!r}.")
        return self.call(factory)

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`. An exception becomes an `InputError` that names the plug-in and the line."""
        try:
            return function(*arguments)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            is_internal = frame.filename == __file__ or "importlib" in frame.filename
            location = "" if is_internal else f" ({frame.filename}:{frame.lineno})"
            raise self.create_error(f"raised {type(error).__name__}: {error}{location}") from error

    def create_error(self, message: str) -> InputError:
        """Return an error whose text is the plug-in's role and name, followed by `message`."""
        return InputError(f"The {self.role} {self} {message}")


def register_object(value: Any) -> Any:
    """Store a model or policy object, or a factory of one, and return its plug-in name. Return other values as is."""
    if type(value).__module__ == "builtins" and not callable(value):
        return value
    label = getattr(value, "__name__", type(value).__name__)
    try:
        pickled = cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(f"Each arm needs its own copy of {label}, but it cannot be pickled: {error}") from error
    name = f"{_OBJECT_SOURCE}:{label}@{blake2b(pickled, digest_size=4).hexdigest()}"
    _pickled_objects[name] = pickled
    return name


def format_short_name(name: str) -> str:
    """Return the class or function name of a registered object, without its digest. Return other names as is."""
    return name.removeprefix("object:").rpartition("@")[0] if name.startswith("object:") else name


def _import_source(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    code = path.read_bytes()
    # Named by its content, so that an edited file is loaded again in a long-lived process.
    name = "adreplay_plugin_" + blake2b(bytes(path) + code, digest_size=8).hexdigest()
    with _IMPORT_LOCK:
        if name not in sys.modules:
            module = sys.modules[name] = module_from_spec(spec_from_file_location(name, path))  # type: ignore[arg-type]
            try:
                exec(compile(code, str(path), "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
