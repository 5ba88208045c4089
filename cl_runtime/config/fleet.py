"""The settings in `_fleet.yaml`, which apply to all config files in its directory."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from cl_runtime.config.base import ConfigSection, Duration

FLEET_FILE = "_fleet.yaml"


class HourlyRates(ConfigSection):
    """Prices per worker-hour."""

    on_demand: NonNegativeFloat
    spot: NonNegativeFloat | None = None


class Prices(ConfigSection):
    """Unit prices for cost reports, all in the same currency."""

    gpu: HourlyRates | None = None
    cpu: HourlyRates | None = None
    storage_per_gb_month: NonNegativeFloat = 0
    egress_per_gb: NonNegativeFloat = 0
    s3_per_1000_reads: NonNegativeFloat = 0
    """GET and HEAD requests."""
    s3_per_1000_writes: NonNegativeFloat = 0
    """PUT, POST and LIST requests."""
    engineer_per_hour: NonNegativeFloat = 0
    """The price of time that a person loses to an interruption. 0 if nobody waits."""

    def get_hourly_rate(self, machine_type: str) -> float | None:
        """The price of a worker-hour on a machine type, such as `gpu spot`."""
        device, market = machine_type.split()
        if (rates := self.gpu if device == "gpu" else self.cpu) is None:
            return None
        return rates.spot if market == "spot" and rates.spot is not None else rates.on_demand

    def get_request_cost(self, reads: float, writes: float) -> float:
        return (reads * self.s3_per_1000_reads + writes * self.s3_per_1000_writes) / 1000


class FleetConfig(ConfigSection):
    """Limits, scheduling and prices for all models of a fleet."""

    max_workers: PositiveInt | None = None
    """The limit on concurrent workers. By default, two groups for each `workers` section."""
    reserved_groups: NonNegativeInt = 1
    """Worker groups reserved for critical models that share a `workers` section with others."""
    start_delay: Duration = 60
    """When the p95 queueing delay of rounds exceeds this, more workers are requested."""
    gpu_hours: dict[str, NonNegativeFloat] = Field(default={})
    """Each owner's monthly budget."""
    window: Duration = 6 * 3600
    """The maximum deferral of a scheduled retrain, to level utilisation."""
    utilisation: float = Field(default=0.75, gt=0, le=1)
    """Retrains start while the fraction of busy workers is below this."""
    retrains_per_hour: NonNegativeInt = 20
    """The rate limit on retrains triggered by drift, over all but the critical models."""
    keep: Duration = 90 * 86_400
    """The retention period of checkpoints, logs and rows."""
    region: str | None = None
    """The workers' region."""
    data_regions: dict[str, str] = Field(default={})
    """The region of locations that start with these prefixes."""
    prices: Prices = Prices()
