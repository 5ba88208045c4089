"""Configs that use the examples, and short training for tests of models."""

from pathlib import Path

from cl_runtime.data.clean import clean_records
from cl_runtime.features.examples import pack_examples
from cl_runtime.policies.planning.plans import FirstFitPlan, UpdatePlan

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
NET = {"use": f"{EXAMPLES / 'own_model.py'}:Net", "options": {"width": 8}}


def pack_records(records, config):
    return pack_examples(clean_records(records, config), config)


def make_training_plan(number=1, fit=False, **fields):
    plan_type = FirstFitPlan if fit else UpdatePlan
    return plan_type(number=number, spans=(), seed=number, trigger="test", **fields)
