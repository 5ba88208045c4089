"""The source files and third-party requirements that a version needs outside this installation."""

import ast
import io
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

import cl_runtime
from cl_runtime.config.model import ModelConfig

_SOURCE_ROOT = Path(cl_runtime.__file__).parents[1]
_EXCLUDED_DIRECTORIES = (
    "cl_runtime/backtesting",
    "cl_runtime/cli",
    "cl_runtime/cluster",
    "cl_runtime/commands",
    "cl_runtime/controller",
    "cl_runtime/demo",
    "cl_runtime/ingestion",
    "cl_runtime/serving/dashboard",
)
"""Neither prediction nor a custom model imports these."""
_BASE_DISTRIBUTIONS = (
    "cachetools",
    "cronsim",
    "numpy",
    "pandas",
    "pyarrow",
    "pydantic",
    "python-dateutil",
    "safetensors",
    "scipy",
    "threadpoolctl",
    "torch",
    "xxhash",
)
_DISTRIBUTIONS_BY_MODULE = {
    "cl_runtime.learning.images": ("pillow",),
    "cl_runtime.learning.pretrained": ("transformers",),
}


def read_source_files() -> dict[str, bytes]:
    """The modules that prediction can import, by path relative to a `sys.path` entry."""
    paths = (path.relative_to(_SOURCE_ROOT) for path in _SOURCE_ROOT.glob("cl_runtime/**/*.py"))
    return {
        path.as_posix(): (_SOURCE_ROOT / path).read_bytes()
        for path in sorted(paths)
        if not any(map(path.is_relative_to, _EXCLUDED_DIRECTORIES))
    }


@cache
def build_source_archive() -> bytes:
    """`read_source_files` as a ZIP file for `zipimport`: one upload instead of one per module."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in read_source_files().items():
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def list_requirements(config: ModelConfig, *additional: str) -> list[str]:
    """Pinned pip requirements to predict with `config`, and the `additional` distributions.

    They never include `cl-runtime`: that name on PyPI belongs to another project.
    """
    names = {*_BASE_DISTRIBUTIONS, *additional}
    if config.model.encoder:
        names |= {"peft", "transformers"}
    if any(features.images for features in (config.features, *config.former_features)):
        names.add("pillow")
    if config.model.custom and config.model.custom.code:
        names |= _find_imported_distributions(config.model.custom.code)
    return [_pin_requirement(name) for name in sorted(names)]


@cache
def _find_imported_distributions(source: str) -> frozenset[str]:
    modules: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.update([node.module], (f"{node.module}.{alias.name}" for alias in node.names))
    installed = metadata.packages_distributions()
    packages = {module.partition(".")[0] for module in modules} - {cl_runtime.__name__}
    names = [name for package in packages for name in installed.get(package, ())]
    names += [name for module in modules for name in _DISTRIBUTIONS_BY_MODULE.get(module, ())]
    return frozenset(name.lower().replace("_", "-") for name in names)


@cache
def _pin_requirement(name: str) -> str:
    """The installed version without its local label, such as `+cpu`, which PyPI does not serve."""
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"
    except metadata.PackageNotFoundError:  # An extra may be installed on the workers only.
        return name
