"""The `status` command."""

from cl_runtime.config.load import ConfigLike, read_config
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.status import ModelStatus, read_status


def status(config: ConfigLike) -> ModelStatus:
    """Return the champion, challengers, row counts and lag of a model."""
    return read_status(ModelStore(read_config(config)))
