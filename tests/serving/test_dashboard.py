import time

import pytest

from cl_runtime.features.drift_report import Drift
from cl_runtime.policies.promotion.records import (
    Challenger,
    Decision,
    EvaluationBlocks,
    Evidence,
    PromotionState,
)
from cl_runtime.serving.dashboard.model_view import ModelView
from cl_runtime.serving.http.access import PREDICT_TOKEN
from cl_runtime.store.heartbeat import Heartbeat, write_heartbeat
from cl_runtime.store.ledger import ledger as ledgers
from cl_runtime.store.ledger.entries import CommitEntry, PauseEntry, Version
from cl_runtime.store.model_store import ModelStore
from tests.support.browser import CHROMIUM, launch_chromium
from tests.support.publishing import Publisher, make_config
from tests.support.replica import run_replica

MARKUP = '<b>x</b><a href="/y">&amp;'


def commit_version(store, checkpoint="c", promote=False, reason="its log loss proved lower"):
    state = store.ledger.state
    number, old_champion = (
        state.latest_version.number + 1 if state.latest_version else 1,
        state.promotion_state.champion,
    )
    contest, decisions = (
        PromotionState(champion=number, evaluation_blocks=EvaluationBlocks(watermark=number)),
        [],
    )
    if promote or not old_champion:
        statistics = {"effect": 0.02, "lower": 0.01, "upper": 0.03, "rows": 1500, "reason": reason}
        decisions = [
            Decision(outcome="promoted", version=number, champion=old_champion, **statistics)
        ]
    else:
        evidence = Evidence(better_log_e_values=[1.4979] * 4, worse_log_e_values=[0] * 4)
        contest.champion, contest.challengers = (
            old_champion,
            [Challenger(version=number, evidence=evidence)],
        )
    entry = CommitEntry(
        plans=[],
        checkpoint=checkpoint,
        rows={},
        version=Version(number=number, parent=number - 1 or None, checkpoint=checkpoint),
        drift=Drift(distances={MARKUP: (0.3, 0.1)}),
        metrics={"champion_log_loss": 1 / number, "train_seconds": 3, "loader_wait_seconds": 1},
        promotion_state=contest,
        decisions=decisions,
    )
    store.ledger.transact(lambda _: entry)


def test_ledger_reads_are_bounded_and_incremental(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    store = ModelStore(make_config(tmp_path))
    for number in range(1500):
        commit_version(store, promote=number % 100 == 0)
    read_entries, entry = [], ledgers.Ledger.read_entry
    monkeypatch.setattr(
        ledgers.Ledger, "read_entry", lambda self, n: read_entries.append(n) or entry(self, n)
    )
    view = ModelView(store.config)
    details = view.read_details()
    clocks = [point["clock"] for point in details["points"]]
    assert len(read_entries) < 700 and len(clocks) <= 120 and clocks[0] < 20 and clocks[-1] == 1500
    assert [change["version"] for change in details["turns"]] == list(range(1, 1500, 100))
    assert details["branches"] == [{"first": 1, "last": 1500, "line": "main", "parent": None}]
    assert details["points"][-1]["loader_wait"] == 0.25
    commit_version(store, promote=True)
    read_entries.clear()
    assert view.read_details()["turns"][-1]["version"] == 1501 and len(read_entries) < 5


def test_unreadable_store_does_not_affect_other_models(serve, tmp_path):
    client = serve(make_config(tmp_path, "good"), make_config(tmp_path, "bad"))
    (tmp_path / "store/bad").mkdir(parents=True, exist_ok=True)
    (tmp_path / "store/bad/format").write_text("garbage")
    for _ in range(2):
        states = {m["name"]: m["state"] for m in client.get("/dashboard/models").json()["models"]}
    assert states == {"good": "stopped", "bad": "unreadable"}
    assert client.get("/dashboard/models/bad").status_code == 503


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    with launch_chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        failures, page.urls = [], []
        page.set_default_timeout(120_000)
        page.on("pageerror", failures.append)
        page.on("console", lambda m: "Content Security" in m.text and failures.append(m.text))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
    assert not failures


def test_page_updates_from_empty_ledger_and_escapes_markup(serve, page, tmp_path):
    publisher = Publisher(make_config(tmp_path))
    client, store = serve(publisher.config, make_config(tmp_path, "other")), publisher.store
    page.goto(str(client.base_url))
    page.click("a:text('toy')")
    page.wait_for_selector("#why :text('No controller is running')")
    assert "no champion yet" in page.inner_text("#turns")

    checkpoint = publisher.train().checkpoint
    for promote in True, False, True, False:
        commit_version(store, checkpoint, promote, reason=MARKUP)
    write_heartbeat(
        store, Heartbeat(time=time.time() + 3600, running=True, lag=1234, activity="waiting")
    )
    store.ledger.transact(lambda _: PauseEntry(reason=MARKUP))
    page.wait_for_selector("#state :text('paused')")
    assert f"Learning is paused: {MARKUP}" in page.inner_text("#why")
    assert "1,234" in page.inner_text("#tiles") and "12 s" in page.inner_text("#spend")
    expected_cells = ["v1 → v3", "promoted", MARKUP, "0.02 (0.01 to 0.03)", "1,500"]
    assert page.locator("#turns td").all_inner_texts()[:5] == expected_cells
    assert page.locator("#quality .scatterlayer .point").count() == 2
    assert "50%" in page.text_content("#evidence") and "v4" in page.text_content("#lineage")
    assert MARKUP in page.text_content("#drift")
    assert not page.locator("#model a, #why b, #turns b").count()
    assert all(url.startswith(str(client.base_url)) for url in page.urls)


def test_token_authorizes_data_and_is_absent_from_urls(page, tmp_path, monkeypatch):
    monkeypatch.setenv(PREDICT_TOKEN, token := "a-token-of-some-length")
    with run_replica(make_config(tmp_path)) as client:
        assert client.get("/dashboard/models/toy").status_code == 401
        assert "toy" not in client.get("/").text
        page.goto(str(client.base_url))
        for entered_token, expected_text in (
            ("wrong", "That token was refused"),
            (token, "No controller is running"),
        ):
            page.fill("#token", entered_token)
            page.press("#token", "Enter")
            page.wait_for_selector(f"text={expected_text}")
    page.wait_for_selector("#connection:text('Not updating')")
    assert all(token not in url for url in (*page.urls, page.url))
