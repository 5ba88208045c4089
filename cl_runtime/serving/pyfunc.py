"""What `mlflow.pyfunc.load_model` runs for a registered version. Nothing is unpickled.

Logged models store this module's import path.
"""

from pathlib import Path
from typing import Any

from mlflow import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE
from numpy.typing import NDArray

from cl_runtime.errors import DataError
from cl_runtime.serving.raw_row_model import RawRowModel, RawRows


class InvalidInputError(DataError, MlflowException):
    """MLflow's scoring server returns the message of an `MlflowException`, and of no other."""


class PyfuncModel(RawRowModel):
    """A `RawRowModel` whose input errors reach the clients of MLflow's scoring server."""

    def predict(self, model_input: RawRows) -> NDArray[Any]:
        try:
            return super().predict(model_input)
        except DataError as error:
            raise InvalidInputError(str(error), INVALID_PARAMETER_VALUE) from None


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(Path(path))
