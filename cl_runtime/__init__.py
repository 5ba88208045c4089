"""Continual learning on Ray. Each call takes a config as a path or a dict.

import cl_runtime as cl

draft = cl.init("orders.csv", label="returned")
print(cl.backtest(draft.config).summary.metrics)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cl_runtime.backtesting.run import backtest
    from cl_runtime.commands.check.report import check
    from cl_runtime.commands.control import accept, lineage, promote, rollback, skip, unpin
    from cl_runtime.commands.export import export
    from cl_runtime.commands.fleet import freeze, overview, thaw
    from cl_runtime.commands.init.draft import init
    from cl_runtime.commands.status import status
    from cl_runtime.commands.tune import tune
    from cl_runtime.config.load import load_config
    from cl_runtime.config.schema import schema
    from cl_runtime.controller.run import run, running
    from cl_runtime.errors import ClError

_EXPORTS_BY_MODULE = {
    "backtesting.run": "backtest",
    "commands.check.report": "check",
    "commands.control": "accept lineage promote rollback skip unpin",
    "commands.export": "export",
    "commands.fleet": "freeze overview thaw",
    "commands.init.draft": "init",
    "commands.status": "status",
    "commands.tune": "tune",
    "config.load": "load_config",
    "config.schema": "schema",
    "controller.run": "run running",
    "errors": "ClError",
}
__all__ = [
    "ClError",
    "accept",
    "backtest",
    "check",
    "export",
    "freeze",
    "init",
    "lineage",
    "load_config",
    "overview",
    "promote",
    "rollback",
    "run",
    "running",
    "schema",
    "skip",
    "status",
    "thaw",
    "tune",
    "unpin",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that the command starts quickly."""
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
