"""A second-order approximation of a task's loss, for learners that solve instead of descending."""

from abc import ABC, abstractmethod

from cl_runtime.features.live.running_sums import Floats


class QuadraticApproximation(ABC):
    """Each row's loss, and a quadratic that approximates it around given outputs.

    `output` and `target` have one column per output. `error` is the mean absolute error, which is
    the noise scale of a task whose outputs are in the label's units.
    """

    @abstractmethod
    def compute_loss(self, output: Floats, target: Floats, error: float) -> Floats:
        """Each row's negative log likelihood, in nats."""

    @abstractmethod
    def compute_newton_step(
        self, output: Floats, target: Floats, error: float
    ) -> tuple[Floats, Floats]:
        """A row's curvature, the same for all its outputs, and the step to the minimum."""

    def compute_directional_terms(
        self, output: Floats, target: Floats, error: float, direction: Floats
    ) -> tuple[Floats, Floats]:
        """A row's curvature and negative gradient, as its outputs move in `direction`."""
        curvature, step = self.compute_newton_step(output, target, error)
        return (curvature * direction**2).sum(1), (curvature * step * direction).sum(1)

    def clip_outputs(self, output: Floats) -> Floats:
        """Limit outputs to what one Newton step can undo."""
        return output

    def compute_curvature_ratio(self, previous_error: float, error: float) -> float:
        """The factor by which curvatures change with the mean absolute error."""
        return 1
