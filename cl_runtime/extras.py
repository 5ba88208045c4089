"""Installation hints for optional dependencies.

The name `cl-runtime` on PyPI belongs to another project, so a hint always gives a path or a URL.
"""

import json
import shlex
from importlib import metadata

from cl_runtime.errors import ConfigError


def make_missing_extra_error(feature: str, extra: str) -> ConfigError:
    """The error for a `feature` whose `extra` is not installed."""
    return ConfigError(f"{feature} needs the {extra} extra: {format_install_command(extra)}")


def format_install_command(extra: str) -> str:
    """A pip command that adds `extra`, from the location recorded at installation (PEP 610)."""
    try:
        distribution = metadata.distribution("cl-runtime")
    except metadata.PackageNotFoundError:  # This copy is part of an MLflow model or an export.
        return "pip install -r requirements.txt in the model's directory"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not (url := origin.get("url")):
        return f"pip install '.[{extra}]' in a clone of the repository"
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"pip install {editable}{shlex.quote(f'cl-runtime[{extra}] @ {url}')}"
