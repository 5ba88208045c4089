"""The `workers` section."""

from typing import Literal

from pydantic import PositiveInt

from cl_runtime.config.base import ConfigSection, Duration


class WorkersConfig(ConfigSection):
    """The training workers. Models with equal settings share one worker group."""

    count: PositiveInt = 1
    """The target size of the group. While nodes are unavailable, it trains with fewer."""
    standby: bool = False
    """Keep a standby group for immediate failover, on other nodes if there are any."""
    on_demand_after: Duration | None = 300
    """The timeout for spot nodes, after which on-demand nodes are requested. null disables it."""
    market: Literal["spot", "on-demand", "auto"] = "spot"
    """The preferred node type. `auto` follows `cost compare` of the model's own history."""
    lane: int = 0
    """Set by the runtime, to tell apart the groups of a section that has several."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if a training node has one, or the autoscaler can add such a node."""
    idle_timeout: Duration = 600
    """An idle group is shut down after this duration, so that its nodes can be released."""
