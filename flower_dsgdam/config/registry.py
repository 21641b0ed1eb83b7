"""Resolves a method or problem class from a built-in name, `module:name` or `file.py:name`."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from flower_dsgdam.errors import InputError, format_suggestion


def resolve_class(option: str, name: str, registry: Mapping[str, Any]) -> Any:
    """The object that `name`, the value of `option`, refers to."""
    if name in registry:
        return registry[name]
    if name.endswith(".py"):
        raise InputError(f"{option} '{name}' names a file but no class; write {name}:NAME.")
    if ":" not in name:
        raise InputError(f"There is no {option} '{name}'; {format_suggestion(name, registry)}")
    location, _, attribute = name.rpartition(":")
    file = Path(location)
    # A bare file name can be on the import path, as a Flower app's files are. If a path with a
    # directory is missing, an import could find an unrelated module of the same name.
    if file.suffix == ".py" and file.name != location and not file.is_file():
        raise InputError(f"There is no file {location} for the {option}; check the path.")
    directory, module_name = (
        (file.parent, file.stem) if file.suffix == ".py" else (Path(), location)
    )
    if str(directory.absolute()) not in sys.path:
        sys.path.insert(0, str(directory.absolute()))
    try:
        module = import_module(module_name)
        if file.suffix == ".py" and file.is_file():
            module = _import_from_file(file.resolve(), module)
    except SyntaxError as error:
        raise InputError(
            f"{error.filename} is not valid Python ({error.msg}); fix line {error.lineno}."
        ) from error
    except ImportError as error:
        raise InputError(
            f"Cannot import {location} for the {option} ({error}); check the name."
        ) from error
    if not hasattr(module, attribute):
        public_names = [name for name in vars(module) if not name.startswith("_")]
        suggestion = format_suggestion(attribute, public_names)
        raise InputError(f"{location} has no attribute '{attribute}'; {suggestion}")
    return getattr(module, attribute)


def _import_from_file(file: Path, module: ModuleType) -> ModuleType:
    """Modules are cached by name, so `module` can be `old/rule.py` when `file` is `new/rule.py`."""
    if Path(getattr(module, "__file__", None) or "").resolve() == file:
        return module
    name = str(file)
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module_from_spec(spec)  # @dataclass looks up its module there.
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def get_registered_name(value: object, registry: Mapping[str, Any]) -> str:
    """The name that `resolve_class` resolves to `value`, or to its class if it is an instance."""
    value_class = value if isinstance(value, type) else type(value)
    names = (name for name, registered in registry.items() if registered is value_class)
    return next(names, f"{value_class.__module__}:{value_class.__qualname__}")
