"""A whole `run` on an S3 store, with its requests counted at a proxy."""

import time

import pytest

from benchmarks.idle_requests import MODELS, deploy_models, wait_until
from cl_runtime.commands.control import promote
from cl_runtime.commands.cost import build_cost_report

WINDOW_SECONDS, MAX_REQUESTS = 9, 3
"""20 requests a minute."""


@pytest.mark.ray
def test_idle_models_send_few_requests_and_still_follow_changes(tmp_path, s3_service, s3_bucket):
    with deploy_models(tmp_path, s3_bucket, s3_service.address) as deployment:

        def is_idle():
            since = time.time() - WINDOW_SECONDS
            return all(deployment.count_requests(m, since).total() <= MAX_REQUESTS for m in MODELS)

        deployment.measure_commit_to_answer(seed=1)
        deployment.measure_label_to_answer(label=1)
        wait_until(lambda: time.sleep(0.5) or is_idle())
        promote(tmp_path / "plain.yaml", 2)
        wait_until(lambda: deployment.client.get("/plain").json()["champion"] == 2)
    assert 0 < build_cost_report(tmp_path).total.s3_requests <= len(deployment.proxy.requests)
