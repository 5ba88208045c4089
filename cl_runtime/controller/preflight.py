"""Validate configs before anything is started or written."""

from collections.abc import Sequence
from contextlib import closing

from cl_runtime.cluster.durability import check_store_is_persistent
from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.webhook import resolve_webhook_url
from cl_runtime.data.sources.factory import open_source
from cl_runtime.errors import ConfigError
from cl_runtime.policies.firing import load_custom_trigger
from cl_runtime.store.model_store import ModelStore


def run_preflight_checks(configs: Sequence[ModelConfig]) -> list[ModelConfig]:
    """Return the configs to run, each extended with the columns that its older versions read."""
    names, checked = [config.name for config in configs], []
    for config in configs:
        if names.count(config.name) > 1:
            raise ConfigError(f"two configs name the model {config.name}")
        check_store_is_persistent(config)
        load_custom_trigger(config)
        resolve_webhook_url(config)
        for plugin in filter(None, (config.model.custom, *config.data.sources.values())):
            plugin.load()
        store = ModelStore(config)
        state = store.ledger.state
        if state.round_count and state.config:
            _check_compatible_change(config, state.config)
        elif config.data.history:
            with closing(open_source(config.data.history, config, growing=False)) as history:
                history.waiting({})
        checked.append(store.get_effective_config())
    return checked


def _check_compatible_change(config: ModelConfig, stored: ModelConfig) -> None:
    """Raise ConfigError for a change that, unlike new features or layers, cannot be migrated."""
    features = config.features
    lengths = [
        item for f in (stored.features, *stored.former_features) for item in f.vectors.items()
    ]
    incompatible_changes = {
        "`label`": config.label != stored.label,
        "`features.live`": features.live != stored.features.live,
        "`segment`": (config.segment and config.segment.by)
        != (stored.segment and stored.segment.by),
        "`data`": config.uses_ingestion != stored.uses_ingestion,
        **{f"the length of {c}": features.vectors.get(c, n) != n for c, n in lengths},
    }
    if setting := next(
        (setting for setting, differs in incompatible_changes.items() if differs), None
    ):
        raise ConfigError(
            f"{setting} differs from what {config.name} was trained with in {config.store}: "
            "change it back, or give the model a new name"
        )
