"""S3's failures, large objects and request counts, through a proxy in front of the server."""

import json
import sys

import pytest
import urllib3

from cl_runtime.commands import cost
from cl_runtime.config.fleet import Prices
from cl_runtime.data import s3
from cl_runtime.data.sources.factory import open_source
from cl_runtime.errors import ConfigError, UnavailableError
from cl_runtime.store.blobs import s3 as s3_blobs
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.blobs.request_log import RequestRecorder, read_request_counts, record_requests
from cl_runtime.store.model_store import ModelStore
from tests.support.ledgers import commit_round, create_claimed_store
from tests.support.publishing import make_config
from tests.support.servers import KEY, SECRET

TRANSIENT_ERRORS = [
    (400, "RequestTimeout"),
    (400, "ThrottlingException"),
    (400, "KMS.ThrottlingException"),
    (400, "KMS.KeyUnavailableException"),
    (400, "ExpiredToken"),
    (400, "TokenRefreshRequired"),
    (400, "IncompleteBody"),
    (400, "BadDigest"),
    (403, "RequestTimeTooSkewed"),
    (409, "OperationAborted"),
    (500, "InternalError"),
    (503, "SlowDown"),
]
PERMANENT_ERRORS = [(403, "AccessDenied"), (400, "KMS.DisabledException"), (501, "NotImplemented")]
MEBIBYTE = 1 << 20


def test_only_transient_errors_are_retryable(s3_proxy, s3_bucket):
    blobs = open_blob_store(s3_bucket)
    operations = [
        lambda: blobs.get("a"),
        lambda: blobs.put("a", b""),
        lambda: blobs.create("a", b""),
        lambda: blobs.list(""),
        lambda: blobs.delete(["a"]),
    ]
    for fault in TRANSIENT_ERRORS + PERMANENT_ERRORS:
        s3_proxy.get_fault = lambda _, fault=fault: fault
        for operation in operations:
            expected = UnavailableError if fault in TRANSIENT_ERRORS else ConfigError
            with pytest.raises(expected, match=fault[1]):
                operation()
    s3_proxy.get_fault = lambda _: None
    assert blobs.create("a", b"")


def test_a_source_read_is_retryable_after_a_bodiless_head_error(s3_proxy, s3_bucket, tmp_path):
    open_blob_store(s3_bucket).put("rows/a.csv", b"x,user,y\n1,u,0\n")
    source = open_source(f"{s3_bucket}/rows/", make_config(tmp_path), growing=False)
    spans = source.waiting({})
    s3_proxy.get_fault = lambda _: (400, "ExpiredToken")
    with pytest.raises(UnavailableError, match="HeadObject"):
        source.read(spans)
    s3_proxy.get_fault = lambda _: None
    assert len(source.read(spans)) == 1
    source.close()


def test_poll_interval_limits_the_listings_of_a_stream(s3_proxy, s3_bucket, tmp_path):
    for poll_interval, expected in ((None, 3), ("1h", 1)):
        data = {"stream": f"{s3_bucket}/rows/", "poll_interval": poll_interval}
        source = open_source(data["stream"], make_config(tmp_path, data=data), growing=True)
        s3_proxy.requests.clear()
        assert [source.waiting({}) for _ in range(3)] == [[]] * 3
        assert len(s3_proxy.requests) == expected
        source.close()


def test_tls_errors_are_retryable(s3_proxy, s3_service, s3_bucket, monkeypatch):
    def read_body(*_, **__):
        raise urllib3.exceptions.SSLError("decryption failed or bad record mac")

    (blobs := open_blob_store(s3_bucket)).put("a", b"data")
    monkeypatch.setattr(urllib3.HTTPResponse, "read", read_body)
    with pytest.raises(UnavailableError, match="bad record mac"):
        blobs.get("a")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"https://{s3_service.address}")
    with pytest.raises(UnavailableError, match="SSL"):
        open_blob_store(s3_bucket).get("a")


@pytest.fixture
def credentials_file(s3_proxy, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setattr(s3, "_CREDENTIAL_RELOAD_INTERVAL", 0)
    return tmp_path / "credentials"


def write_credentials(path, access_key):
    path.write_text(f"[default]\naws_access_key_id={access_key}\naws_secret_access_key={SECRET}\n")


def test_expired_credentials_are_reloaded(s3_proxy, s3_bucket, credentials_file):
    s3_proxy.get_fault = lambda request: (
        "expired/" in request.headers["Authorization"] and (400, "ExpiredToken")
    )
    write_credentials(credentials_file, "expired")
    blobs = open_blob_store(s3_bucket)
    with pytest.raises(UnavailableError, match="ExpiredToken"):
        blobs.put("a", b"")
    write_credentials(credentials_file, KEY)
    assert blobs.create("a", b"")


def test_bad_credentials_are_retryable_only_after_a_success(s3_proxy, s3_bucket, credentials_file):
    blobs = open_blob_store(s3_bucket)
    with pytest.raises(ConfigError, match="set AWS_ACCESS_KEY_ID"):
        blobs.get("a")
    write_credentials(credentials_file, KEY)
    assert blobs.get("a") is None
    s3_proxy.get_fault = lambda _: (403, "InvalidAccessKeyId")
    with pytest.raises(ConfigError, match="InvalidAccessKeyId"):
        open_blob_store(s3_bucket).get("a")
    credentials_file.unlink()
    for message in ("InvalidAccessKeyId", "Unable to locate credentials"):
        with pytest.raises(UnavailableError, match=message):
            blobs.get("a")


def test_a_provider_of_expired_credentials_is_retryable(s3_bucket, credentials_file, tmp_path):
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": "2020-01-01T00:00:00Z"}
    (script := tmp_path / "provider.py").write_text(
        f"print({json.dumps({'Version': 1, **keys})!r})"
    )
    credentials_file.write_text(f"[default]\ncredential_process={sys.executable} {script}\n")
    with pytest.raises(UnavailableError, match="expired"):
        open_blob_store(s3_bucket).get("a")


@pytest.fixture
def large_data(monkeypatch):
    """Two parts of S3's minimum size, under a lowered threshold."""
    monkeypatch.setattr(s3_blobs._MULTIPART, "multipart_threshold", 5 * MEBIBYTE)
    monkeypatch.setattr(s3_blobs._MULTIPART, "multipart_chunksize", 5 * MEBIBYTE)
    return bytes(range(256)) * (6 * MEBIBYTE // 256)


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.path


def test_multipart_uploads_keep_their_condition(s3_proxy, s3_bucket, large_data):
    blobs = open_blob_store(s3_bucket)
    assert blobs.create("a", large_data)
    assert not blobs.create("a", large_data[::-1])
    assert blobs.get("a") == large_data
    blobs.put("a", large_data[::-1])
    assert blobs.get("a") == large_data[::-1]
    completions = filter(is_completion, s3_proxy.requests)
    assert [request.headers.get("If-None-Match") for request in completions] == ["*", "*", None]
    assert sum("partNumber" in request.path for request in s3_proxy.requests) == 6
    assert (
        not s3.create_boto_client()
        .list_multipart_uploads(Bucket=s3.split_url(s3_bucket)[0])
        .get("Uploads")
    )


def test_a_failed_multipart_upload_is_aborted_or_restarted(s3_proxy, s3_bucket, large_data):
    blobs = open_blob_store(s3_bucket)
    s3_proxy.get_fault = lambda request: "partNumber=2" in request.path and (400, "RequestTimeout")
    with pytest.raises(UnavailableError, match="RequestTimeout"):
        blobs.put("a", large_data)
    assert blobs.get("a") is None
    conflicts = iter([(409, "ConditionalRequestConflict")])
    s3_proxy.get_fault = lambda request: is_completion(request) and next(conflicts, None)
    assert blobs.create("a", large_data)
    assert blobs.get("a") == large_data
    assert sum(request.path.endswith("?uploads") for request in s3_proxy.requests) == 3
    assert (
        not s3.create_boto_client()
        .list_multipart_uploads(Bucket=s3.split_url(s3_bucket)[0])
        .get("Uploads")
    )


def test_a_directory_bucket_is_refused_without_a_request(s3_proxy, tmp_path):
    location = "s3://models--use1-az4--x-s3/cl"
    with pytest.raises(ConfigError, match="use a general purpose bucket"):
        open_blob_store(location)
    with pytest.raises(ConfigError, match="directory bucket"):
        open_source(location, make_config(tmp_path), growing=True)
    assert not s3_proxy.requests


def test_cost_counts_the_requests_that_the_server_received(s3_proxy, s3_bucket):
    with record_requests():
        store = create_claimed_store(s3_bucket)
        commit_round(store)
        faults = iter([(503, "SlowDown")])
        s3_proxy.get_fault = lambda _: next(faults, None)
        store.blobs.delete(store.blobs.list("checkpoints/"))
        requests = list(s3_proxy.requests)
    reads = sum(r.method == "GET" and "list-type" not in r.path for r in requests)
    line = cost.build_cost_report(store.config).models[store.name]
    assert (line.s3_requests, line.s3_reads) == (len(requests), reads)
    assert line.s3_writes == len(requests) - reads - 1
    prices = Prices(s3_per_1000_reads=1000, s3_per_1000_writes=5000)
    priced = cost._compute_breakdown(store, cost.build_cost_report(store.config).month, prices)
    assert priced.total == pytest.approx(reads + 5 * line.s3_writes)


def test_counts_survive_a_failed_flush_and_create_no_store(s3_proxy, s3_bucket):
    store = create_claimed_store(s3_bucket)
    absent = ModelStore(store.config.model_copy(update={"name": "absent"}))
    recorder, first_index = RequestRecorder(), len(s3_proxy.requests)
    store.blobs.put("a", b"")
    s3_proxy.get_fault = lambda _: (400, "KMS.ThrottlingException")
    recorder.flush_counts(0, force=True)
    s3_proxy.get_fault = lambda _: None
    expected = len(s3_proxy.requests) - first_index
    absent.blobs.get("a")
    recorder.flush_counts(0, force=True)
    assert read_request_counts(store.blobs, "1970-01").total == expected == 2
    assert absent.blobs.list("") == []
