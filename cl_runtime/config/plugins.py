"""User code, referenced in a config by import path or by file path."""

import hashlib
import linecache
import sys
import threading
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import Field, JsonValue, ValidationInfo, model_validator

from cl_runtime.config.base import ConfigSection
from cl_runtime.errors import ConfigError

_import_lock = threading.RLock()


class Plugin(ConfigSection):
    """A user's class or function, with its source embedded so that no worker needs the file."""

    use: str = Field(pattern=r"^(.+\.py|\w+(\.\w+)*):\w+$")
    """`package.module:Name`, or `file.py:Name`."""
    options: dict[str, JsonValue] = Field({})
    """Passed as keyword arguments."""
    code: str | None = Field(default=None, repr=False)
    """The module's source, read when the config is loaded."""

    @model_validator(mode="before")
    @classmethod
    def _read_code(cls, raw: Any, info: ValidationInfo) -> Any:
        raw = {"use": raw} if isinstance(raw, str) else raw
        if isinstance(raw, dict) and isinstance(raw.get("use"), str) and "code" not in raw:
            directory = (info.context or {}).get("directory", Path.cwd())
            # A missing file must not stop commands such as `rollback`, which never run it.
            path = _find_module_file(raw["use"].rpartition(":")[0], directory)
            if path and path.is_file():
                return raw | {"code": decode_source(path.read_bytes())}
        return raw

    def load(self) -> Any:
        """Return the class or function. Each distinct source is executed once per process."""
        module_path, _, name = self.use.rpartition(":")
        if self.code is None:
            raise ConfigError(f"{self.use}: cannot find {module_path}")
        digest = hashlib.sha256(f"{module_path}\n{self.code}".encode()).hexdigest()[:16]
        with _import_lock:
            module = _import_source(f"cl_plugin_{digest}", module_path, self.code)
        if not hasattr(module, name):
            raise ConfigError(f"{self.use}: {module_path} defines no {name}")
        return getattr(module, name)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Call the class or function with `args`, `kwargs` and `options`."""
        try:
            return self.load()(*args, **kwargs, **self.options)
        except TypeError as error:
            raise ConfigError(f"{self.use}: {error}") from error


def _find_module_file(module_path: str, directory: Path) -> Path | None:
    """Find a module's file without importing its parent packages."""
    if module_path.endswith(".py"):
        return directory / Path(module_path).expanduser()
    top_name, *rest = module_path.split(".")
    spec = top_name and (PathFinder.find_spec(top_name, [str(directory)]) or find_spec(top_name))
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _import_source(module_name: str, module_path: str, code: str) -> ModuleType:
    if module := sys.modules.get(module_name):
        return module
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = file_name = f"{module_path} ({module_name})"
    if not module_path.endswith(".py"):
        module.__package__ = module_path.rpartition(".")[0]
    linecache.cache[file_name] = (len(code), None, code.splitlines(True), file_name)
    try:
        exec(compile(code, file_name, "exec"), module.__dict__)
    except Exception as error:
        del sys.modules[module_name]
        raise ConfigError(f"{module_path} failed to load: {error!r}") from error
    return module
