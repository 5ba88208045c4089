"""Serve models without training them: `serve run serve.app:build configs=a.yaml,b.yaml`."""

from typing import Any

from ray.serve import Application

from cl_runtime.commands.fleet import open_model_stores
from cl_runtime.errors import ConfigError
from cl_runtime.serving.deployment.replica import build_application


def build(args: dict[str, Any]) -> Application:
    """`configs` is a list of config files and directories, or their paths joined by commas."""
    if not (paths := args.get("configs")):
        raise ConfigError("the argument `configs` is required: configs=a.yaml,b.yaml")
    _, model_stores = open_model_stores(paths.split(",") if isinstance(paths, str) else paths)
    return build_application([store.get_effective_config() for store in model_stores])
