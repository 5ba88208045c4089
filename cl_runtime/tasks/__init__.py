"""What is predicted. No module outside this package depends on which task a model has."""

from importlib import import_module
from pkgutil import iter_modules

from cl_runtime.config.model import ModelConfig
from cl_runtime.tasks.base import TASK_CLASSES, Task

__all__ = ["Task", "check_task_settings", "get_task", "list_task_names"]


def get_task(config: ModelConfig) -> Task:
    """The task that `config.label.task` names. It is cheap to construct."""
    return TASK_CLASSES[config.label.task](config)


def check_task_settings(config: ModelConfig) -> None:
    """Raise ValueError if `label.task` is unknown, or a setting does not apply to it."""
    if (name := config.label.task) not in TASK_CLASSES:
        raise ValueError(f"label.task must be one of {', '.join(list_task_names())}, got {name!r}")
    task = get_task(config)
    task.check_config()
    for metric in config.guards.metrics:
        if metric.kind not in task.guard_metrics:
            raise ValueError(f"guards.metrics: {metric.kind} does not apply to {name}")


def list_task_names() -> list[str]:
    """The valid values of `label.task`."""
    return sorted(TASK_CLASSES)


for _module in iter_modules(__path__):  # Importing a task's module registers it.
    import_module(f"{__name__}.{_module.name}")
