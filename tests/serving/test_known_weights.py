"""Each way to predict gives the values that a linear model's constant weights imply.

Other serving tests take their expected values from `Predictor`, which the server also uses.
"""

import math

import pytest

from cl_runtime.commands.export import export
from cl_runtime.data.clean import clean_records
from cl_runtime.serving.exported import Exported
from cl_runtime.serving.pyfunc import PyfuncModel
from tests.support.publishing import Publisher, make_config

MODEL_SOURCE = """
import torch
from cl_runtime.learning.model import Model

class ConstantLinear(Model):
    def __init__(self, config, numbers, weights):
        super().__init__(config)
        self.register_buffer("weights", torch.tensor(weights))
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def inputs(self, examples):
        return {"numbers": torch.tensor(examples.inputs["numbers"]).nan_to_num()}

    def forward(self, inputs):
        return inputs["numbers"] @ self.weights + 0 * self.unused
"""
ROWS = [{"a": 1, "b": 0}, {"B": "1,5", "a": "0.5"}, {"a": None, "b": -2}]


@pytest.mark.parametrize(
    ("task", "labels", "weights", "expected"),
    [
        ("regression", [0, 1], [[2.0], [-1.0]], [2, -0.5, 2]),
        ("binary", [0, 1], [[math.log(3)], [0.0]], [3 / 4, 3**0.5 / (1 + 3**0.5), 1 / 2]),
        ("multiclass", ["cat", "dog"], [[1.0, 0.0], [0.0, 1.0]], ["cat", "dog", "cat"]),
    ],
)
def test_server_pyfunc_and_export_give_known_values(
    task, labels, weights, expected, serve, tmp_path
):
    options = {"weights": weights}
    custom = {"use": "linear.py:ConstantLinear", "code": MODEL_SOURCE, "options": options}
    features = {"numeric": ["a", "b"]}
    config = make_config(tmp_path, task=task, features=features, model={"custom": custom})
    records = [{"a": 1, "b": 1, "y": label} for label in labels] * 8
    publisher = Publisher(config, clean_records(records, config))
    publisher.store.ledger.claim(config)
    publisher.promote()
    export(config, directory := tmp_path / "export")
    expected = pytest.approx(expected, abs=1e-6)
    assert [answer["prediction"] for answer in serve(config).get_predictions(ROWS)] == expected
    assert PyfuncModel(directory).predict(ROWS).tolist() == expected
    assert Exported(directory).predict(ROWS).tolist() == expected
