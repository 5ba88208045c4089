import os

import pytest

from cl_runtime.cluster import runtime

# Ray and MLflow read these on import, which some test modules do before any fixture runs.
os.environ.update(
    runtime._COMMON_ENVIRONMENT | runtime._LOCAL_ENVIRONMENT, AWS_EC2_METADATA_DISABLED="true"
)
os.environ.pop("RAY_ADDRESS", None)

pytest_plugins = [
    "tests.support.servers",
    "tests.support.kafka_topics",
    "tests.support.s3_proxy",
    "tests.support.aws",
]


@pytest.fixture(scope="session")
def ray_cluster():
    with runtime.open_ray_session():
        yield
