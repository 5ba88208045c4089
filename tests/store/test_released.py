"""A store of each released format opens without loss, predicts as before, and resumes learning."""

import json

import pytest

import cl_runtime as cl
from cl_runtime.serving.pyfunc import RawRowModel
from tests.support import fixture
from tests.support.inline import LoopDriver
from tests.support.intake import IngestionHarness
from tests.support.plan_replay import list_commits
from tests.support.released import FIXTURES, assert_contains, copy_fixture, read_expected

SCENARIOS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_reports_and_predictions_equal_those_of_the_release(name, tmp_path):
    assert_contains(fixture.get_outputs(copy_fixture(name, tmp_path)), read_expected(name))


def test_pending_served_rows_are_joined_and_trained(tmp_path):
    config = copy_fixture("format-1", tmp_path)
    status = cl.status(config)
    assert (status.champion, status.rows.trained, status.intake.served.waiting) == (2, 200, 50)
    assert cl.lineage(config).decisions[-1].reason == "for the fixture"
    expected = json.loads((FIXTURES / "format-1/answers.json").read_text())
    assert_contains(fixture.get_answers(config), expected)

    driver = LoopDriver(config)
    with IngestionHarness(config) as rig:
        fixture.send_labels(rig, fixture.make_rows(500, 550))
        fixture.drain_intake(rig)
    assert driver.run_until_idle().rows["stream"].trained == 250
    assert cl.rollback(config)[0].version == 1


def test_scored_rows_are_trained_once_by_the_learner_from_before_the_retrain(tmp_path):
    config = copy_fixture("format-1-plans", tmp_path)
    before = cl.status(config)
    retrained = before.challengers[-1].version
    fixture.append_rows(config, 640, 800)
    LoopDriver(config).run_until_idle()
    assert cl.status(config).rows.trained == before.rows.trained + 60 + 160
    assert cl.lineage(config, retrained).line == "retrain"
    assert cl.lineage(config, retrained + 1).parent == retrained - 1


def test_an_interrupted_retrain_resumes(tmp_path):
    config = copy_fixture("format-1-retrain", tmp_path)
    LoopDriver(config).run_until_idle()
    report = cl.lineage(config, 2)
    assert (report.line, report.parent, report.rounds) == ("retrain", None, 5)
    assert (report.rows["stream"].trained, report.rows["stream"].reused > 800) == (120, True)


def test_a_canary_is_promoted_with_its_stored_evidence(tmp_path):
    config = copy_fixture("format-1-rollout", tmp_path)
    before = cl.status(config)
    (canary,) = (c for c in before.challengers if c.stage == "canary")
    fixture.append_rows(config, 9000, 9200, angle=1.3)
    driver = LoopDriver(config)
    driver.now += 7200
    driver.run_until_idle()
    advanced, promoted = cl.lineage(config, canary.version).decisions[:2]
    assert (promoted.outcome, promoted.effect) == ("promoted", pytest.approx(advanced.effect))
    assert cl.status(config).rows.trained == before.rows.trained + 200


def test_a_quarantine_in_the_intake_lasts_until_it_is_accepted(tmp_path):
    config = copy_fixture("format-1-quarantine", tmp_path)
    before, driver = cl.status(config), LoopDriver(config)
    with IngestionHarness(config) as rig:
        fixture.drain_intake(rig)
        assert (rig.status.hold, rig.status.served.waiting) == (before.hold, 60)
        assert (rig.status.labels.waiting, rig.status.labels.joined) == (0, 360)
        cl.accept(config)
        fixture.send_labels(rig, fixture.make_rows(1050, 1110))
        fixture.drain_intake(rig)
    driver.run_until_idle()
    after = cl.status(config)
    assert (after.hold, after.rows.read) == (None, 420)
    assert after.rows.trained == before.rows.trained + 60


def test_a_quarantine_of_a_stream_lasts_until_it_is_accepted(tmp_path):
    config = copy_fixture("format-1-stream-quarantine", tmp_path)
    before, driver = cl.status(config), LoopDriver(config)
    fixture.append_rows(config, 1200, 1300, angle=3.14)
    driver.run_until_idle()
    assert (cl.status(config).hold, cl.status(config).rows.trained) == (
        before.hold,
        before.rows.trained,
    )
    cl.accept(config)
    fixture.append_rows(config, 1300, 1400, angle=3.14)
    driver.run_until_idle()
    after = cl.status(config)
    assert (after.hold, after.rows.trained) == (None, before.rows.trained + 100)


def test_a_frozen_fleet_with_segments_learns_once_it_is_thawed(tmp_path):
    config = copy_fixture("format-1-fleet", tmp_path)
    assert [str(freeze) for freeze in cl.overview(config).freezes] == [
        "frozen by release: for the fixture"
    ]
    assert cl.thaw(config)
    fixture.append_rows(config, 300, 400)
    fixture.run_until_idle(config)
    trained = [
        cl.status(model).rows.trained for model in (config, config.make_segment_config("us"))
    ]
    assert trained == [160, 120]


def test_a_custom_model_and_trigger_resume_learning(tmp_path):
    config = copy_fixture("format-1-custom", tmp_path)
    fixture.append_rows(config, 360, 430)
    driver = LoopDriver(config)
    driver.now += 60
    assert driver.run_until_idle(flush=False).rows["stream"].trained == 130
    assert cl.lineage(config, list_commits(driver)[-1].version.number).triggers == {
        "70 rows, and 0 alarms": 1
    }


def test_a_released_mlflow_model_predicts_as_before():
    predictions = RawRowModel(FIXTURES / "format-1-custom/portable").predict(fixture.PROBE)
    assert_contains(predictions.tolist(), read_expected("format-1-custom")["m"]["answers"]["2"])
