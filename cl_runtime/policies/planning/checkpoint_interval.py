"""The interval between checkpoints of a learner that has a backlog."""

import math

NEGLIGIBLE_COST_SECONDS = 0.25
"""A checkpoint that takes fewer seconds than this follows every round."""


def compute_checkpoint_interval(cost: float, uptime: float, interruptions: int) -> float:
    """The seconds between checkpoints that minimize lost time, by Young's formula.

    `cost` is one checkpoint's duration in seconds. The prior is one interruption per hour.

    >>> round(compute_checkpoint_interval(cost=10, uptime=0, interruptions=0))
    268
    >>> round(compute_checkpoint_interval(cost=10, uptime=3600, interruptions=19))
    85
    """
    mean_uptime = (uptime + 3600) / (interruptions + 1)
    return 0 if cost < NEGLIGIBLE_COST_SECONDS else math.sqrt(2 * cost * mean_uptime)
