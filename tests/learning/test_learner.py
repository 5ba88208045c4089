import numpy as np
import pyarrow as pa
import pytest

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import clean_table
from cl_runtime.data.spans import Span
from cl_runtime.features.examples import pack_examples
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.policies.planning import round_planning
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX

FEATURES = {"numeric": ["x"], "categorical": ["k"]}


def make_config(task="binary", features=FEATURES, **sections):
    return ModelConfig(
        name="m",
        data={"history": "h", "weight": "w"},
        label={"column": "y", "task": task},
        features=features,
        **{"training": {"epochs": 8}, **sections},
    )


def make_examples(config, **columns):
    return pack_examples(clean_table(pa.table(columns), config), config)


def sample_examples(config, count, seed=0):
    generator = np.random.default_rng(seed)
    x, k = generator.normal(size=count), generator.integers(3 + seed, size=count)
    labels = {"binary": (x > 0) * 1, "regression": 100 + 20 * x, "multiclass": k}
    return make_examples(config, x=x, k=k, y=labels[config.label.task])


def train_round(learner, config, rows, number=1):
    span = Span(partition="p", start=0, stop=len(rows))
    make_plan = round_planning.plan_stream_fit if number == 1 else round_planning.plan_stream
    return learner.train(rows, make_plan(config, number, [span], "test"))


def fit_predictor(config, rows):
    learner = create_learner(config)
    train_round(learner, config, rows)
    return load_predictor(config, learner.snapshot())


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_resuming_is_bit_exact_while_categories_and_classes_grow(task):
    config = make_config(task, training={"epochs": 2, "replay_rows": 100})
    uninterrupted, resumed = create_learner(config), create_learner(config)
    for number in range(1, 6):
        rows = sample_examples(config, 200, number)
        train_round(uninterrupted, config, rows, number)
        train_round(resumed, config, rows, number)
        resumed = create_learner(config, resumed.snapshot())
    expected_snapshot, actual_snapshot = uninterrupted.snapshot(), resumed.snapshot()
    assert expected_snapshot.meta == actual_snapshot.meta
    np.testing.assert_equal(expected_snapshot.tensors, actual_snapshot.tensors)


def test_training_does_not_mutate_a_snapshot():
    config = make_config()
    learner = create_learner(config)
    train_round(learner, config, sample_examples(config, 200))
    snapshot = learner.snapshot()
    before = {name: array.copy() for name, array in snapshot.tensors.items()}
    for one in (learner, create_learner(config, snapshot)):
        train_round(one, config, sample_examples(config, 200, 1), 2)
    np.testing.assert_equal(snapshot.tensors, before)


def test_extreme_outliers_do_not_degrade_predictions():
    config = make_config("regression")
    rows, held_out = sample_examples(config, 1000), sample_examples(config, 200, 1)
    rows = rows[np.arange(1000)]  # a copy that can be written to
    rows.inputs["numbers"][3], rows.inputs["numbers"][4], rows.label[5] = 1e30, np.nan, 1e15
    assert np.abs(fit_predictor(config, rows).predict(held_out) - held_out.label).mean() < 2


def test_sample_weights_are_applied():
    config, y = make_config(), np.arange(1000) % 2
    rows = make_examples(config, x=np.zeros(1000), y=y, w=np.where(y, 1, 9))
    assert fit_predictor(config, rows).predict(rows[:1]) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(("loss", "centre"), [("absolute", 0), ("squared", 2)])
def test_regression_minimizes_the_gate_loss(loss, centre):
    config = make_config("regression", gate={"regression_loss": loss})
    rows = make_examples(config, x=np.zeros(1000), y=10 * (np.arange(1000) % 5 == 0))
    assert fit_predictor(config, rows).predict(rows[:1]) == pytest.approx(centre, abs=0.3)


@pytest.mark.parametrize("features", [{"vectors": {"v": 2}}, {"id_lists": ["ids"]}])
def test_model_learns_from_vectors_and_lists_of_ids(features):
    config, y = make_config(features=features), np.arange(600) % 2
    ids = [["common", "ab"[label], *["more"] * (i % 3)] for i, label in enumerate(y)]
    rows = make_examples(config, v=[[1.0, label] for label in y], ids=ids, y=y)
    assert np.abs(fit_predictor(config, rows).predict(rows) - y).max() < 0.1


def test_embedding_table_is_bounded():
    config = make_config(model={"buckets": 1000}, training={"epochs": 1})
    learner, ids = create_learner(config), np.arange(20_000)
    train_round(learner, config, make_examples(config, k=ids, y=ids % 2))
    assert learner.snapshot().tensors[MODEL_PREFIX + "embeddings.weight"].shape == (1001, 8)


def test_the_first_fit_stops_before_it_learns_noise():
    config, generator = make_config(training={}), np.random.default_rng(0)
    rows = make_examples(
        config, k=generator.integers(150, size=900), y=generator.integers(2, size=900)
    )
    learner = create_learner(config)
    progress = train_round(learner, config, rows[:300])
    assert np.abs(load_predictor(config, learner.snapshot()).predict(rows[300:]) - 0.5).mean() < 0.2
    assert 0 < progress.reused_rows < 20 * 300


def test_replay_is_counted_as_reuse():
    config = make_config(training={"epochs": 3, "replay": 0.5})
    learner = create_learner(config)
    assert train_round(learner, config, sample_examples(config, 200)).reused_rows == 400
    assert train_round(learner, config, sample_examples(config, 100), 2).reused_rows == 50


def test_linear_boundary_is_learned_from_400_rows_with_irrelevant_features():
    names = [f"x{i}" for i in range(20)]
    config = make_config(features={"numeric": names}, training={})
    x = np.random.default_rng(0).normal(size=(20, 2400))
    rows = make_examples(config, **dict(zip(names, x, strict=True)), y=(x[0] > x[1]) * 1)
    predictor = fit_predictor(config, rows[:400])
    assert np.mean((predictor.predict(rows[400:]) > 0.5) == rows.label[400:]) > 0.95


def test_network_outweighs_the_linear_model_on_nonlinear_data():
    config = make_config(features={"numeric": ["a", "b"]}, training={})
    a, b = np.random.default_rng(0).normal(size=(2, 3000))
    rows = make_examples(config, a=a, b=b, y=(a * b > 0) * 1)
    predictor = fit_predictor(config, rows[:1000])
    assert predictor.model.shares[-1].value > 0.5
    assert np.mean((predictor.predict(rows[1000:]) > 0.5) == rows.label[1000:]) > 0.9


def test_linear_fit_is_preserved_when_standardization_changes():
    config = make_config("regression", {"numeric": ["x"]})
    learner, x = create_learner(config), np.random.default_rng(0).uniform(size=500)
    for number in (1, 2, 3):
        train_round(
            learner, config, make_examples(config, x=x * number, y=5 + 3 * x * number), number
        )
    predictor = load_predictor(config, learner.snapshot())
    predictor.model.shares[-1].value.zero_()
    np.testing.assert_allclose(
        predictor.predict(make_examples(config, x=[0.0, 3])), [5, 14], atol=0.02
    )


def compute_held_out_loss(config, rows, held_out):
    probability = fit_predictor(config, rows).predict(held_out)
    return -np.log(np.where(held_out.label, probability, 1 - probability)).mean()


def test_skewed_sample_weights_reduce_the_effective_sample_size():
    config, generator = (
        make_config(features={"numeric": ["x", "u", "v"]}, training={}),
        np.random.default_rng(0),
    )
    x, u, v = generator.normal(size=(3, 6000))
    y, w = (generator.logistic(size=6000) < 2 * x) * 1, generator.lognormal(0, 3, 6000)
    rows = make_examples(config, x=x, u=u, v=v, y=y, w=w)
    assert compute_held_out_loss(config, rows[:1000], rows[1000:]) < 0.6


def test_input_without_autocorrelation_is_learned_from_few_positives():
    config, generator = (
        make_config(features={"numeric": ["x"]}, training={}),
        np.random.default_rng(0),
    )
    x = generator.normal(size=4000)
    rows = make_examples(config, x=x, y=(generator.logistic(size=4000) < 1.2 * x - 6) * 1)
    low, high = fit_predictor(config, rows).predict(make_examples(config, x=[-1.0, 1.0]))
    assert high > 4 * low


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_concept_drift_is_learned_within_two_thousand_rows(task):
    config = make_config(task, {"numeric": ["x", "u"]}, training={})
    learner, generator = create_learner(config), np.random.default_rng(0)
    for number in range(1, 41):
        x, u = generator.normal(size=(2, 8000 if number == 1 else 50))
        truth = x if number == 1 else u
        y = (
            truth
            if task == "regression"
            else np.digitize(truth, [0] if task == "binary" else [-0.5, 0.5])
        )
        train_round(learner, config, make_examples(config, x=x, u=u, y=y), number)
    answers = load_predictor(config, learner.snapshot()).compute_answers(
        make_examples(config, x=[1, -1], u=[-1, 1])
    )
    expected = {"binary": [0, 1], "multiclass": [0, 2], "regression": [-1, 1]}[task]
    assert list(map(float, answers)) == pytest.approx(expected, abs=0.3)
