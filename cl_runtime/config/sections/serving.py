"""The `serving` section."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from cl_runtime.config.base import ConfigSection


class ServingConfig(ConfigSection):
    """Replica counts and resources. Models that share replicas use the maximum of each setting."""

    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    """Enables autoscaling, from `replicas` up to this count."""
    target_requests: PositiveInt = 32
    """The autoscaling target: concurrent requests per replica."""
    max_models: PositiveInt = 100
    """The capacity of a replica's model cache. Other models are loaded on request."""
    cpus: NonNegativeFloat = 0
    """The CPUs that a replica reserves. With 0, replicas never make the cluster add a node."""
    gpus: NonNegativeFloat = 0
    """The GPUs, such as 0.5, per replica of an encoder or custom model's dedicated deployment.

    If the only GPU machine has too few for replicas and workers, they share its first GPU.
    """

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise ValueError(f"max_replicas must be at least replicas ({self.replicas})")
        return self
