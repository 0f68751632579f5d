"""An S3 prefix, through boto3's credential chain and endpoint settings."""

import logging
import os
import random
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from boto3.exceptions import S3UploadFailedError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.utils import conditionally_calculate_md5
from urllib3 import HTTPResponse
from urllib3.exceptions import HTTPError

from lorahost.errors import MissingFile, StorageError, StorageUnavailable, safe_repr
from lorahost.storage.aws import aws_session, error_field
from lorahost.storage.interfaces import FileEntry, Storage, disk_errors, is_safe_name, safe_name
from lorahost.storage.s3_direct import DirectReader, Limits, RangeReply

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import GetObjectOutputTypeDef

log = logging.getLogger(__name__)

READ_TIMEOUT = 10.0
ATTEMPTS = 5
# A read slower than this after the grace period moves to a new connection and goes on where it was.
SLOWEST_RATE = 2 * 2**20
GRACE_SECONDS = 2.0

_DOWNLOAD_PIECE = 16 * 2**20
_COPY_BYTES = 2**18


class _Clients(NamedTuple):
    """One process's ways to S3. Their connections cannot be shared across a fork."""

    boto: "S3Client"
    direct: DirectReader


_clients: dict[int, _Clients] = {}
_client_lock = threading.Lock()


def client() -> "S3Client":
    return _own_clients().boto


def _own_clients() -> _Clients:
    with _client_lock:
        if os.getpid() not in _clients:
            session, limits = (
                aws_session(),
                Limits(connect_timeout=5, read_timeout=READ_TIMEOUT, connections=64),
            )
            config = Config(
                max_pool_connections=limits.connections,
                connect_timeout=limits.connect_timeout,
                read_timeout=limits.read_timeout,
                retries={"mode": "standard", "total_max_attempts": 3},
                response_checksum_validation="when_required",
                request_checksum_calculation="when_required",
            )
            made = session.client("s3", config=config)
            # A bucket with Object Lock needs a checksum. Unlike boto3's own, all S3 servers take this one.
            for operation in ("PutObject", "UploadPart"):
                made.meta.events.register(f"before-call.s3.{operation}", _add_checksum)
            _clients[os.getpid()] = _Clients(made, DirectReader(session, made, limits))
        return _clients[os.getpid()]


def _add_checksum(params: dict[str, Any], **_event: Any) -> None:
    conditionally_calculate_md5(params)


class S3Storage(Storage):
    """Storage under an S3 prefix. A read that fails or crawls goes on where it was, on a new connection."""

    def __init__(self, location: str, label: str | None = None) -> None:
        self.location = location.rstrip("/")
        self.label = label or self.location
        self.bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""

    def child(self, name: str, label: str | None = None) -> "S3Storage":
        return S3Storage(f"{self.location}/{safe_name(name)}", label or self.describe(name))

    def entries(self, depth: int) -> Iterator[FileEntry]:
        for page in self._pages(delimiter="" if depth else "/"):
            for item in page.get("Contents", ()):
                name = item["Key"].removeprefix(self.prefix)
                if is_safe_name(name) and name.count("/") <= depth:
                    yield FileEntry(name, item["Size"], item["ETag"])

    def folders(self) -> list[str]:
        prefixes = (item["Prefix"] for page in self._pages("/") for item in page.get("CommonPrefixes", ()))
        return sorted(filter(is_safe_name, (prefix[len(self.prefix) : -1] for prefix in prefixes)))

    def stat(self, name: str) -> FileEntry | None:
        try:
            with self._errors(name):
                head = client().head_object(**self._object(name))
        except MissingFile:
            return None
        return FileEntry(name, head["ContentLength"], head["ETag"])

    def download(self, entry: FileEntry, target: Path) -> None:
        buffer = memoryview(bytearray(min(entry.size, _DOWNLOAD_PIECE)))
        with disk_errors(f"The local copy of {entry.name}"), target.open("wb") as file:
            for offset in range(0, entry.size, len(buffer) or 1):
                part = buffer[: entry.size - offset]
                self.read_scattered(entry.name, [part], offset, entry.version)
                file.write(part)

    def read_scattered(
        self, name: str, targets: Sequence[memoryview], offset: int = 0, version: str | None = None
    ) -> None:
        unfilled = deque(target for target in targets if target)
        end = offset + sum(map(len, unfilled))
        failures = slow_connections = 0
        while missing := sum(map(len, unfilled)):
            try:
                with self._errors(name):
                    reply = self._get_range(name, f"bytes={end - missing}-{end - 1}", version)
                    version = reply.version
                    try:
                        if reply.size != missing:
                            raise StorageError(f"{self.describe(name)} is cut short.")
                        _receive(reply, unfilled, GRACE_SECONDS * 2**slow_connections)
                    finally:
                        reply.close(not unfilled)
                slow_connections += 1
            except StorageUnavailable:
                failures += 1
                if failures == ATTEMPTS:
                    raise
                time.sleep(random.uniform(0.05, 0.1) * 2**failures)

    def read_if_changed(self, name: str, version: str | None, limit: int) -> tuple[bytes, str] | None:
        with self._errors(name):
            try:
                condition: dict[str, Any] = {"IfNoneMatch": version} if version else {}
                reply = self._get(name, **condition)
            except ClientError as error:
                if _status(error) == 304:
                    return None
                raise
            with closing(reply["Body"]) as body:
                if reply["ContentLength"] > limit:
                    raise self.too_large(name, limit)
                return body.read(), reply["ETag"]

    def write(self, name: str, data: bytes | memoryview) -> None:
        with self._errors(name):
            client().put_object(**self._object(name), Body=bytes(data))

    def write_if(self, name: str, data: bytes, version: str | None) -> str | None:
        condition: dict[str, Any] = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._errors(name):
            try:
                return client().put_object(**self._object(name), Body=data, **condition)["ETag"]
            except ClientError as error:
                if _status(error) in (409, 412) or error_field(error, "Code") == "NoSuchKey":
                    return None
                raise

    def upload(self, name: str, file: Path) -> None:
        with self._errors(name):
            client().upload_file(str(file), **self._object(name))

    def delete(self, name: str) -> None:
        with self._errors(name):
            client().delete_object(**self._object(name))

    def _object(self, name: str) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.prefix + safe_name(name)}

    def _get(self, name: str, **options: Any) -> "GetObjectOutputTypeDef":
        clients, place = _own_clients(), self._object(name)
        reply = clients.boto.get_object(**place, **options)
        clients.direct.learn(self.bucket, place["Key"])
        return reply

    def _get_range(self, name: str, wanted: str, version: str | None) -> RangeReply:
        if direct := _own_clients().direct.get(self.bucket, self._object(name)["Key"], wanted, version):
            return direct
        reply = self._get(name, Range=wanted, **({"IfMatch": version} if version else {}))
        # As a context, the body is urllib3's response, whose `read1` does not block while bytes trickle in.
        opened = ExitStack()
        body = cast(HTTPResponse, opened.enter_context(reply["Body"]))

        def read_some(target: memoryview) -> int:
            data = body.read1(min(len(target), _COPY_BYTES))
            target[: len(data)] = data
            return len(data)

        return RangeReply(reply["ETag"], reply["ContentLength"], read_some, lambda _: opened.close())

    def _pages(self, delimiter: str) -> Iterator[Any]:
        grouping: dict[str, Any] = {"Delimiter": delimiter} if delimiter else {}
        with self._errors(""):
            paginator = client().get_paginator("list_objects_v2")
            yield from paginator.paginate(Bucket=self.bucket, Prefix=self.prefix, **grouping)

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        subject = self.describe(name)
        try:
            yield
        except ClientError as error:
            raise _explain(error, subject) from None
        except NoCredentialsError:
            raise StorageError(
                f"No AWS credentials were found for {subject}. Give the server a role, or set "
                "AWS_PROFILE or AWS_ACCESS_KEY_ID."
            ).transient() from None
        except ParamValidationError:
            raise StorageError(f"{safe_repr(subject)} is not a valid s3://bucket/prefix.") from None
        except (BotoCoreError, S3UploadFailedError, HTTPError, HTTPException, OSError) as error:
            # boto3 wraps each refusal of an upload.
            if isinstance(error, S3UploadFailedError) and isinstance(error.__context__, ClientError):
                raise _explain(error.__context__, subject) from None
            raise StorageUnavailable(
                f"S3 failed on {subject} ({type(error).__name__}), also when retried. Try again later."
            ) from None


def _receive(reply: RangeReply, unfilled: deque[memoryview], grace: float) -> None:
    """Consumes `unfilled` as bytes arrive, and returns early from a connection that crawls."""
    started, received = time.monotonic(), 0
    while unfilled:
        if time.monotonic() - started > grace + received / SLOWEST_RATE:
            return
        count = reply.read_some(unfilled[0])
        if not count:
            raise ConnectionResetError
        received += count
        unfilled[0] = unfilled[0][count:]
        if not unfilled[0]:
            unfilled.popleft()


def _status(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _explain(error: ClientError, subject: str) -> StorageError:
    status, code = _status(error), error_field(error, "Code")
    if code == "NoSuchBucket":
        return StorageError(f"The bucket of {subject} does not exist. Check its name.").transient()
    if status == 404:
        return MissingFile(f"{subject} does not exist.")
    if status == 412:
        return StorageError(
            f"{subject} changed while it was read. Try again once its upload has finished."
        ).transient()
    if status == 416:
        return StorageError(f"{subject} is cut short.")
    if code in ("ExpiredToken", "TokenRefreshRequired"):
        return StorageUnavailable(f"The AWS credentials for {subject} have expired. Renew them.")
    if status >= 500 or status == 429 or code == "RequestTimeout":
        return StorageUnavailable(f"S3 failed on {subject} ({code}), also when retried. Try again later.")
    # S3's own words name the role and the key, which are for the operator and not for every caller.
    if words := error_field(error, "Message"):
        log.warning("S3 says of %s: %s", safe_repr(subject, 300), safe_repr(words, 1000))
    if code == "InvalidObjectState":
        return StorageError(f"{subject} is in one of S3's archive classes. Restore it first.").transient()
    if code.startswith("KMS.") or " kms:" in words:
        return StorageError(
            f"S3 could not use the KMS key of {subject} ({code}). The key must be enabled, and the server's "
            "role needs kms:Decrypt on it, and kms:GenerateDataKey to write."
        ).transient()
    if status in (401, 403):
        return StorageError(
            f"S3 denied access to {subject} ({code}). The server's role needs s3:ListBucket and "
            "s3:GetObject there, and s3:PutObject to write."
        ).transient()
    return StorageError(f"S3 refused the request for {subject} ({code}).").transient()
