"""The loader module of a logged MLflow model. It is copied into each model as a top-level module.

An installed `cl_runtime` takes precedence over the model's source archive. The archive is a subset
that would otherwise shadow it, and only the installed release can read a store that it migrated.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _load_pyfunc(path: str) -> Any:
    if not find_spec("cl_runtime"):
        if not (archive := next(Path(path).resolve().glob("*.zip"), None)):
            raise FileNotFoundError(f"the weights and code in {path} have expired or were lost")
        sys.path.append(str(archive))
    from cl_runtime.serving import pyfunc

    return pyfunc._load_pyfunc(path)
