"""Broadcast model configs to running replicas through Ray's key-value store."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

from pydantic import TypeAdapter

from cl_runtime.cluster.ray_internals import get_cluster_value, put_cluster_value
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.serving import ServingConfig

logger = logging.getLogger(__name__)

_CONFIG_LIST_ADAPTER = TypeAdapter(list[ModelConfig])


def normalize_configs(configs: Sequence[ModelConfig]) -> list[ModelConfig]:
    """Sort `configs` and reset the settings that replicas ignore, to avoid needless reloads."""
    return [
        c.model_copy(
            update={"mlflow": False, "serving": ServingConfig(max_models=c.serving.max_models)}
        )
        for c in sorted(configs, key=lambda config: config.name)
    ]


def broadcast_configs(
    deployed_configs: Sequence[ModelConfig], configs: Sequence[ModelConfig]
) -> None:
    """Make the replicas deployed with `deployed_configs` serve `configs`, within a second."""
    key, content = _hash_configs(normalize_configs(deployed_configs)), normalize_configs(configs)
    put_cluster_value(f"{key}/configs", _CONFIG_LIST_ADAPTER.dump_json(content))
    put_cluster_value(key, _hash_configs(content))


def subscribe_to_configs(
    deployed_configs: list[ModelConfig], update: Callable[[list[ModelConfig]], None]
) -> None:
    """Call `update` with each new broadcast: checked once now, then in a background thread."""
    key = applied_digest = _hash_configs(deployed_configs)

    def poll_once() -> None:
        nonlocal applied_digest
        try:
            if (digest := get_cluster_value(key)) and digest.decode() != applied_digest:
                content = get_cluster_value(f"{key}/configs")
                update(_CONFIG_LIST_ADAPTER.validate_json(content or b""))
                applied_digest = digest.decode()
        except Exception as error:
            logger.warning("cannot apply the broadcast model configs: %s", error)

    def poll_forever() -> None:
        while True:
            time.sleep(0.5)
            poll_once()

    poll_once()
    threading.Thread(target=poll_forever, name="config-broadcast", daemon=True).start()


def _hash_configs(configs: list[ModelConfig]) -> str:
    return hashlib.sha256(_CONFIG_LIST_ADAPTER.dump_json(configs)).hexdigest()
