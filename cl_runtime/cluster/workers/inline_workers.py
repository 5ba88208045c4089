"""`Workers` without Ray: the reader and the trainer, called in the caller's thread."""

from collections.abc import Callable
from concurrent.futures import Future

from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult, WorkLostError
from cl_runtime.cluster.workers.round_trainer import RoundTrainer
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError
from cl_runtime.features.round_data import RoundData
from cl_runtime.policies.planning.plans import RoundPlan


class InlineWorkers:
    """Every future that it returns is already done."""

    def __init__(self, reader: RoundReader, trainer: RoundTrainer) -> None:
        self.reader, self.trainer = reader, trainer

    def read(self, config: ModelConfig, plan: RoundPlan) -> Future[RoundData]:
        return self._call("read", lambda: self.reader.read(config, plan))

    def train(self, request: TrainRequest, data: RoundData) -> Future[TrainResult]:
        return self._call("train", lambda: self.trainer.train(request, data))

    def save(self, request: TrainRequest) -> Future[str]:
        return self._call("save", lambda: self.trainer.snapshot(request)())

    def _call[T](self, name: str, action: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(action())
        except (ClError, WorkLostError) as error:
            future.set_exception(error)
        return future
