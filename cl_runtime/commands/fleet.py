"""Commands for many models at once. Each takes config files and directories of them."""

import getpass
import time
from collections.abc import Sequence

from pydantic import BaseModel

from cl_runtime.commands.status import status
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.load import ConfigLike
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.errors import ClError, ConfigError
from cl_runtime.store.fleet_state import Freeze, FreezeLog
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.retention import gc
from cl_runtime.store.segment_index import expand_segments


class ModelOverview(BaseModel):
    """One model's row in the fleet overview."""

    model: str
    tier: str
    owner: str
    champion: int | None = None
    gpu_hours: float = 0
    """For the current month."""
    doing: str
    """Its current activity, or why it is paused or queued."""
    flags: list[str] = []


class FleetOverview(BaseModel):
    """The result of `overview`."""

    queue_depth: int = 0
    p95_start_delay: float = 0
    freezes: list[Freeze]
    """The active freezes."""
    models: list[ModelOverview] = []


def open_model_stores(configs: Sequence[ConfigLike]) -> tuple[FleetConfig, list[ModelStore]]:
    """Return the fleet config, and the store of each model and segment."""
    config_watcher = ConfigWatcher(configs)
    model_stores = {
        model.name: model for config in config_watcher.configs for model in expand_segments(config)
    }
    return config_watcher.fleet, list(map(ModelStore, model_stores.values()))


def overview(*configs: ConfigLike) -> FleetOverview:
    """Return the queue statistics and each model's activity."""
    _, model_stores = open_model_stores(configs)
    freezes = (
        FreezeLog(location).read_active()
        for location in {store.config.store for store in model_stores}
    )
    result = FleetOverview(freezes=list(filter(None, freezes)))
    for store in model_stores:
        budget = store.config.budget
        row = ModelOverview(model=store.name, tier=budget.tier, owner=budget.owner, doing="")
        try:
            model_status = status(store.config)
            row.champion, row.flags = model_status.champion, model_status.admission.flags
            row.doing = (
                model_status.paused or model_status.admission.waiting or model_status.activity
            )
            row.gpu_hours = store.ledger.state.account.get_budget_hours(time.time())
            result.queue_depth = max(result.queue_depth, model_status.admission.queue_depth)
            result.p95_start_delay = max(
                result.p95_start_delay, model_status.admission.p95_start_delay
            )
        except ClError as error:
            row.doing = str(error)
        result.models.append(row)
    return result


def freeze(*configs: ConfigLike, reason: str = "", by: str | None = None) -> list[str]:
    """Suspend non-critical training in these models' stores. Returns the store locations."""
    return _set_frozen(configs, True, reason, by)


def thaw(*configs: ConfigLike, reason: str = "", by: str | None = None) -> list[str]:
    """End a freeze. Returns the locations of the stores that were frozen."""
    return _set_frozen(configs, False, reason, by)


def collect_garbage(
    *configs: ConfigLike, older_than: float | None = None, dry_run: bool = False
) -> dict[str, gc.CollectionReport]:
    """Delete data older than `older_than` seconds. The default is the fleet's `keep`."""
    fleet, model_stores = open_model_stores(configs)
    age = fleet.keep if older_than is None else older_than
    if age < 0:
        raise ConfigError(f"older_than must not be negative, got {age:g} seconds")
    return {store.name: gc.collect_garbage(store, age, dry_run) for store in model_stores}


def _set_frozen(
    configs: Sequence[ConfigLike], frozen: bool, reason: str, by: str | None
) -> list[str]:
    logs = {config.store: FreezeLog(config.store) for config in ConfigWatcher(configs).configs}
    changed = [store for store, log in logs.items() if log.read_active() or frozen]
    for store in changed:
        logs[store].append(frozen, by or getpass.getuser(), reason)
    return changed
