"""Blobs under an S3 prefix. The store's one lock is S3's conditional write."""

import builtins
import io
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from cl_runtime.data.s3 import S3Client, get_error_code, split_url
from cl_runtime.errors import ConfigError, DataError, UnavailableError
from cl_runtime.store.blobs.read_cache import read_cache

_CONFLICT_RETRY_DELAYS = (0.05, 0.2, 1.0)
_DELETE_BATCH = 1000
_MULTIPART = TransferConfig(
    multipart_threshold=256 << 20,  # PutObject takes at most 5 GB, and a retry resends all of it.
    multipart_chunksize=32 << 20,
    preferred_transfer_client="classic",  # The CRT client would bypass botocore's event hooks.
)


class S3BlobStore:
    """`BlobStore` on S3. Reads are never cached here; each write invalidates `read_cache`."""

    def __init__(self, location: str, account: str | None = None) -> None:
        self.location = location.rstrip("/")
        self._bucket, self._root = split_url(f"{self.location}/")
        with _translate_data_errors():
            self._client = S3Client(self.location, account)

    @property
    def poll_interval(self) -> float:
        return read_cache.poll_interval

    def get(self, key: str) -> bytes | None:
        with _translate_data_errors(), self._client.request() as s3:
            try:
                response = s3.get_object(Bucket=self._bucket, Key=self._root + key)
            except s3.exceptions.NoSuchKey:
                return None
            return bytes(response["Body"].read())

    def put(self, key: str, data: bytes) -> None:
        with self._request_write([key]) as s3:
            self._upload(s3, key, data)

    def create(self, key: str, data: bytes) -> bool:
        """Also returns False if the write succeeded, but boto3 retried it after a lost response."""
        with self._request_write([key]) as s3:
            for delay in _CONFLICT_RETRY_DELAYS:
                try:
                    self._upload(s3, key, data, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if get_error_code(error) == "PreconditionFailed":
                        return False
                    if get_error_code(error) != "ConditionalRequestConflict":
                        raise
                time.sleep(delay)
        raise UnavailableError(
            f"the store at {self.location}: conditional writes to {key} keep conflicting"
        )

    def list(self, prefix: str, after: str = "") -> builtins.list[str]:
        return sorted(self.list_sizes(prefix, after))

    def list_sizes(self, prefix: str, after: str = "") -> dict[str, int]:
        start_after = self._root + after if after > prefix else ""
        with _translate_data_errors():
            objects = self._client.list_objects(self._root + prefix, start_after)
            sizes = ((item["Key"].removeprefix(self._root), item["Size"]) for item in objects)
            return {key: size for key, size in sizes if key > after}

    def delete(self, keys: Iterable[str]) -> None:
        remaining = iter(keys)
        while batch := list(islice(remaining, _DELETE_BATCH)):
            objects = [{"Key": self._root + key} for key in batch]
            with self._request_write(batch) as s3:
                response = s3.delete_objects(
                    Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True}
                )
            if failed := response.get("Errors"):
                raise UnavailableError(
                    f"cannot delete from {self.location}: {failed[0]['Message']}"
                )

    def _upload(self, s3: Any, key: str, data: bytes, **conditions: str) -> None:
        if len(data) < _MULTIPART.multipart_threshold:
            s3.put_object(Bucket=self._bucket, Key=self._root + key, Body=data, **conditions)
            return
        # s3transfer accepts no conditions, so a client of its own adds them to the last request.
        with closing(self._client.create_client()) as uploader:
            uploader.meta.events.register(
                "before-parameter-build.s3.CompleteMultipartUpload",
                lambda params, **_: params.update(conditions),
            )
            uploader.upload_fileobj(
                io.BytesIO(data), self._bucket, self._root + key, Config=_MULTIPART
            )

    @contextmanager
    def _request_write(self, keys: Iterable[str]) -> Iterator[Any]:
        try:
            with _translate_data_errors(), self._client.request() as s3:
                yield s3
        finally:  # A failed write may have been applied, and a refused one implies a change.
            read_cache.record_write(self.location, keys)


@contextmanager
def _translate_data_errors() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise ConfigError(f"store: {error}") from None
