"""Loads the Python files that a recipe names."""

import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from agent_rl_proto.errors import UserError, describe, suggest


def load_module(path: Path) -> ModuleType:
    """Run a file as a module, again only if it has changed. It can import the files beside it."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    return _run(path, path.read_bytes())


@functools.cache
def _run(path: Path, source: bytes) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} could not be loaded: {describe(error, str(path))}") from error
    return module


def names_function(name: str) -> bool:
    """Whether a name has the form `file.py:function`."""
    return name.rpartition(":")[0].endswith(".py")


def load_function(reference: str) -> Callable[..., Any]:
    """The function that `file.py:function` names."""
    path, _, name = reference.rpartition(":")
    module = load_module(Path(path))
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        functions = [name for name, _ in inspect.getmembers(module, inspect.isfunction)]
        raise UserError(f"{path} has no function '{name}'.{suggest(name, functions)}")
    return function
