"""Reads and writes Amazon S3, or a service like it, through boto3.

The generic file systems do not fit. pyarrow's has no ETags, so it misses a change of equal size
within a second, and it stores an interrupted write as the whole file. fsspec's s3fs needs an older
botocore than the current boto3 does.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import require_extra
from orchestrator.storage.remote import RemoteFileSystem

SCHEME = "s3://"
lost_leases: set[PurePosixPath] = set()
"""These folders on S3 were taken over by another process, so this one may not write to them."""
# These two are the defaults of boto3's managed transfer.
_MULTIPART_BYTES, _DOWNLOAD_ATTEMPTS = 8 << 20, 5
_FAILED_CONDITIONS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


@dataclass(frozen=True)
class S3FileSystem(RemoteFileSystem):
    """Its keys start with the bucket, and its stamps are ETags."""

    def read(self, key: str) -> Iterator[bytes]:
        with _s3(key) as (client, bucket, name):
            yield from _chunks(bucket, name, client.get_object(Bucket=bucket, Key=name))

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        with _s3(key) as (client, bucket, name):
            last = offset + size - 1
            response = client.get_object(Bucket=bucket, Key=name, Range=f"bytes={offset}-{last}")
            return b"".join(_chunks(bucket, name, response, offset, last))

    def download(self, key: str, target: Path) -> None:
        with _s3(key) as (client, bucket, name):
            from s3transfer.exceptions import S3DownloadFailedError

            # The managed transfer would cost every small picture a second request, and threads.
            response = client.get_object(Bucket=bucket, Key=name)
            if response["ContentLength"] >= _MULTIPART_BYTES:
                response["Body"].close()
                with suppress(S3DownloadFailedError):
                    client.download_file(bucket, name, str(target))
                    return
                # The file was replaced between two parts, as a live run's checkpoint may be. A
                # single request gets one version whole, however often that happens.
                response = client.get_object(Bucket=bucket, Key=name)
            with target.open("wb") as file:
                file.writelines(_chunks(bucket, name, response))

    def stamp(self, key: str) -> str:
        with _s3(key) as (client, bucket, name):
            if not name:
                raise FileNotFoundError(f"{SCHEME}{key} is a bucket")
            return str(client.head_object(Bucket=bucket, Key=name)["ETag"])

    def files(self, prefix: str) -> dict[str, str]:
        with _s3(prefix) as (client, bucket, name):
            paginator = client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=bucket, Prefix=name and f"{name}/")
            found = (each for page in pages for each in page.get("Contents", ()))
            return {f"{bucket}/{o['Key']}": o["ETag"] for o in found if not o["Key"].endswith("/")}

    def upload(self, file: Path, key: str) -> None:
        _require_lease(key)
        with _s3(key) as (client, bucket, name):
            client.upload_file(str(file), bucket, name)

    def write_if_unchanged(self, key: str, content: bytes, stamp: str | None) -> bool:
        condition = {"IfMatch": stamp} if stamp else {"IfNoneMatch": "*"}
        with _s3(key) as (client, bucket, name):
            try:
                client.put_object(Bucket=bucket, Key=name, Body=content, **condition)
            except client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in _FAILED_CONDITIONS:
                    return False
                raise
        return True

    def delete(self, key: str) -> None:
        _require_lease(key)
        with _s3(key) as (client, bucket, name):
            client.delete_object(Bucket=bucket, Key=name)


def _chunks(
    bucket: str, name: str, response: dict[str, Any], offset: int = 0, last: int | None = None
) -> Iterator[bytes]:
    """Yields the body of a GET. If that breaks, which boto3 does not retry, it gets the rest."""
    from s3transfer.utils import S3_RETRYABLE_DOWNLOAD_ERRORS

    end = "" if last is None else last
    for attempt in count(1):
        try:
            # The body's own `with` would give the raw stream, whose checksum nothing checks.
            with closing(response["Body"]) as body:
                for chunk in body.iter_chunks(1 << 20):
                    offset += len(chunk)
                    yield chunk
            return
        except S3_RETRYABLE_DOWNLOAD_ERRORS:
            if attempt == _DOWNLOAD_ATTEMPTS:
                raise
        # The ETag makes sure that the rest is of the same version as what has been yielded.
        version = {"IfMatch": response["ETag"]} if offset else {}
        rest = f"bytes={offset}-{end}"
        response = _s3_client().get_object(Bucket=bucket, Key=name, Range=rest, **version)


def _require_lease(key: str) -> None:
    if not lost_leases.isdisjoint(PurePosixPath(key).parents):
        raise PermissionError("another process has taken over the run")


@contextmanager
def _s3(key: str) -> Iterator[tuple[Any, str, str]]:
    # The extra is optional, and local runs need not pay for importing it.
    require_extra("boto3", "cluster", "s3://")
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    bucket, _, name = key.partition("/")
    try:
        yield _s3_client(), bucket, name
    except (Boto3Error, BotoCoreError, ClientError, HTTPError) as error:
        code = error.response["Error"]["Code"] if isinstance(error, ClientError) else None
        kind = FileNotFoundError if code in ("NoSuchKey", "404") else OSError
        # boto3's error for too many broken parts does not say what broke them.
        cause = getattr(error, "last_exception", error)
        raise kind(f"{SCHEME}{key}: {str(cause).splitlines()[0]}") from error


@cache
def _s3_client() -> Any:
    import boto3
    from botocore.config import Config

    # A stalled request must be tried again before a run's lease runs out.
    config = Config(
        connect_timeout=5, read_timeout=8, retries={"mode": "standard"}, max_pool_connections=64
    )
    return boto3.Session().client("s3", config=config)
