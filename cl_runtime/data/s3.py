"""The S3 client, set up from the usual AWS environment variables and files."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cl_runtime.data.request_counts import request_counter
from cl_runtime.errors import ClError, ConfigError, DataError, UnavailableError

MAX_CONCURRENT_REQUESTS = 32
_CREDENTIAL_RELOAD_INTERVAL = 5.0
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")
"""Of directory buckets and of their access points."""

_TRANSIENT_STATUSES = (408, 412, 429)
"""Besides 5xx. 412 means that an object was replaced during a read with `If-Match`."""
_TRANSIENT_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "DependencyTimeoutException",
    "IDPCommunicationError",
    "IncompleteBody",
    "KeyUnavailableException",
    "KMSInternalException",
    "NoSuchUpload",  # CompleteMultipartUpload was sent again after a lost response.
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestTimeout",
    "RequestTimeoutException",
    "RequestTimeTooSkewed",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
"""Codes of S3, KMS and STS that can come with a 4xx status, besides those for throttling."""
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "400"}
"""The response to HEAD has no body, so its code for an expired token is only the status."""
_INVALID_CREDENTIAL_CODES = {
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidIdentityToken",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
}


class S3Client:
    """Thread-safe access to one bucket, which reloads credentials that have stopped working.

    botocore refreshes a role's credentials, but reads a credentials file only once for a client.
    """

    def __init__(self, url: str, account: str | None = None) -> None:
        """Requests are counted for `account`, the location of a model's store."""
        self.url, self.bucket, self._account = url, split_url(url)[0], account
        if self.bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES):
            raise ConfigError(
                f"{url} is in a directory bucket (S3 Express One Zone), whose listings support "
                "neither key order nor StartAfter: use a general purpose bucket"
            )
        self._authenticated, self._reload_at = False, math.inf
        with translate_errors(url):
            self._client = self.create_client()

    def create_client(self) -> Any:
        """A new boto3 client whose requests are counted, retries included."""
        new_client = create_boto_client()
        if account := self._account:

            def count_request(event_name: str, **_: object) -> None:
                request_counter.add_request(account, event_name.rpartition(".")[2])

            new_client.meta.events.register("before-send.s3", count_request)
        return new_client

    @contextmanager
    def request(self, url: str | None = None) -> Iterator[Any]:
        """Yield the boto3 client, and translate the block's failures, which name `url`."""
        with translate_errors(url or self.url, self._authenticated):
            try:
                if time.monotonic() >= self._reload_at:
                    self._client, self._reload_at = self.create_client(), math.inf
                yield self._client
            except Exception as error:
                if self._reload_at == math.inf and _is_credential_error(error):
                    self._reload_at = time.monotonic() + _CREDENTIAL_RELOAD_INTERVAL
                raise
        self._authenticated = True

    def list_objects(self, prefix: str, start_after: str = "") -> Iterator[dict[str, Any]]:
        options = {"StartAfter": start_after} if start_after else {}
        with self.request() as s3:
            paginator = s3.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self.bucket, Prefix=prefix, **options):
                yield from page.get("Contents", ())

    def close(self) -> None:
        self._client.close()


def create_boto_client() -> Any:
    """A new, thread-safe client. `AWS_ENDPOINT_URL` points it at another server."""
    import boto3
    from botocore.config import Config

    session = boto3.Session()
    settings = Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=MAX_CONCURRENT_REQUESTS,
        defaults_mode="legacy",  # "auto" would ask the instance's metadata for its region.
    )
    return session.client("s3", region_name=session.region_name or "us-east-1", config=settings)


def split_url(url: str) -> tuple[str, str]:
    """
    >>> split_url("s3://bucket/a/b")
    ('bucket', 'a/b')
    """
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


@contextmanager
def translate_errors(url: str, authenticated: bool = False) -> Iterator[None]:
    """Translate S3 failures: to UnavailableError if a retry may succeed, else to a permanent error.

    `authenticated` means that an earlier request succeeded. Missing or invalid credentials are
    then being rotated, rather than misconfigured.
    """
    try:
        yield
    except Exception as error:
        if translated := _translate_error(error, url, authenticated):
            raise translated from None
        raise


def get_error_code(error: Exception) -> str:
    """The service's code, or "" for another exception. S3 passes on KMS's with a prefix."""
    from botocore.exceptions import ClientError

    details = error.response.get("Error", {}) if isinstance(error, ClientError) else {}
    return str(details.get("Code", "")).removeprefix("KMS.")


def _translate_error(error: Exception, url: str, authenticated: bool) -> ClError | OSError | None:
    from botocore import exceptions as boto
    from urllib3.exceptions import HTTPError

    code, message = get_error_code(error), f"{url}: {error}"
    if _is_expired(error) or (authenticated and _is_credential_error(error)):
        return UnavailableError(message)
    match error:
        case boto.ClientError() if code in ("NoSuchKey", "404"):
            return FileNotFoundError(url)
        case boto.ClientError():
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            transient = (status >= 500 and status != 501) or status in _TRANSIENT_STATUSES
            transient |= code in _TRANSIENT_CODES or "Throttl" in code
            return UnavailableError(message) if transient else DataError(message)
        case boto.NoCredentialsError() | boto.PartialCredentialsError() | boto.ProfileNotFound():
            hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            return ConfigError(f"{message}; {hint}")
        case boto.ParamValidationError():
            return ConfigError(f"{url} is not of the form s3://BUCKET/PREFIX")
        # botocore does not wrap urllib3's SSLError while a response body is read.
        case boto.BotoCoreError() | HTTPError():
            return UnavailableError(message)
    return None


def _is_expired(error: Exception) -> bool:
    # botocore has no exception type for a provider that returns expired credentials.
    still_expired = type(error) is RuntimeError and "credentials are still expired" in str(error)
    return still_expired or get_error_code(error) in _EXPIRED_CODES


def _is_credential_error(error: Exception) -> bool:
    from botocore import exceptions as boto

    missing = boto.NoCredentialsError | boto.PartialCredentialsError | boto.ProfileNotFound
    invalid = get_error_code(error) in _INVALID_CREDENTIAL_CODES
    return invalid or isinstance(error, missing) or _is_expired(error)
