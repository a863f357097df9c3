"""Downloads from HTTP and S3 that carry on from where they stopped."""

from __future__ import annotations

import base64
import http.client
import os
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, TypeVar

from prefect_training.archive.members import CHUNK
from prefect_training.archive.naming import Source, is_archive_name, short_hash, without_secrets
from prefect_training.archive.parts import archives_among
from prefect_training.archive.progress import Progress, Report
from prefect_training.archive.read_ahead import RANGE_BYTES, ReadAhead
from prefect_training.archive.safety import Room
from prefect_training.errors import InvalidInput, TransientError

PAUSES = (0.5, 2.0, 5.0)
TIMEOUT = 60
STREAMS = 16
T = TypeVar("T")


class Changed(TransientError):
    """Only a new look at the source, and so a new call, can go on."""


def patiently(call: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Ride out transient errors, for as long as the attempts get further."""
    failures, furthest = 0, progress()
    while True:
        try:
            return call()
        except TransientError as error:
            if progress() > furthest:
                failures, furthest = 0, progress()
            if failures == len(PAUSES) or isinstance(error, Changed):
                raise
            time.sleep(PAUSES[failures])
            failures += 1


def refusal(name: str, status: int, reason: str) -> Exception:
    if status in (408, 412, 429) or status >= 500:
        return interrupted(name, f"{status} {reason}")
    step = (
        "Check your access to it, and that the link has not expired"
        if status in (401, 403)
        else "Check the address"
    )
    return InvalidInput(f"{name} cannot be downloaded: {status} {reason}. {step}.")


def interrupted(name: str, cause: object) -> TransientError:
    return TransientError(
        f"{name} could not be downloaded: {cause}. Check this machine's network access and run it again; "
        "the download carries on from where it stopped."
    )


class Download(ABC):
    """A remote file that can be read from an offset."""

    name: str
    size: int | None = None
    validator: str | None = None
    # The most connections that it may use.
    streams = STREAMS
    came_in_one_piece = False

    @abstractmethod
    def probe(self) -> None:
        """Set `size` and `validator`."""

    @abstractmethod
    def open(self, start: int) -> tuple[Any, int]:
        """Return the body and the offset at which it really starts."""

    @abstractmethod
    def explained(self) -> AbstractContextManager[None]:
        """Turn the library's errors into ours."""

    def is_intact(self, path: str, report: Report) -> bool:
        """False if the whole download contradicts a checksum that the server has."""
        return True

    def version(self) -> list[Any]:
        if self.validator is None:
            patiently(self.probe)
        return [self.size, self.validator]

    def fetch(self, folder: str, report: Report) -> str:
        os.makedirs(folder, exist_ok=True)
        stem = short_hash(self.identity)
        path = os.path.join(folder, f"{stem}-{short_hash(self.version())}")
        partial = f"{path}.part"
        if os.path.exists(path):
            return path
        for name in os.listdir(folder):
            if name.startswith(stem) and name != os.path.basename(partial):
                os.unlink(os.path.join(folder, name))  # Of a version that the server no longer has.
        with open(partial, "ab") as file:
            Room(folder, folder, file.tell()).check(self.name, self.size or 0)
            patiently(lambda: self.append_to(file, report), file.tell)
        if not self.is_intact(partial, report):
            os.unlink(partial)
            raise TransientError(f"{self.name} was damaged on its way: its checksum differs. Run it again.")
        os.rename(partial, path)
        return path

    @property
    def identity(self) -> str:
        return self.name

    def append_to(self, file: Any, report: Report) -> None:
        if file.tell() == self.size:
            return
        with self.explained():
            body, start = self.open(file.tell())
        # ext4 writes a file out as it is closed, if it has ever been cut to nothing.
        if start != file.tell():
            file.truncate(start)
            file.seek(start)
        with closing(body):
            while True:
                with self.explained():
                    data = body.read(CHUNK)
                if not data:
                    break
                file.write(data)
                report(Progress("downloading", file.tell(), self.size or 0))
        if self.size is not None and file.tell() != self.size:
            raise interrupted(
                self.name, f"the connection closed after {file.tell():,} of {self.size:,} bytes"
            )
        self.came_in_one_piece = not start and not isinstance(body, ReadAhead)


class WebFile(Download):
    """A file at an HTTP address."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.name = without_secrets(url)

    @property
    def identity(self) -> str:
        return self.url

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            error.close()
            raise refusal(self.name, error.code, error.reason) from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise InvalidInput(
                    f"{self.name} has a certificate that is not trusted ({cause.verify_message}). "
                    "Check the address, or set SSL_CERT_FILE to your site's certificates."
                ) from None
            if isinstance(error, (http.client.InvalidURL, ValueError)) or cause == "no host given":
                raise InvalidInput(f"{self.name} is not a valid address. Check it.") from None
            raise interrupted(self.name, cause) from None

    def get(self, headers: dict[str, str]) -> Any:
        parts = urllib.parse.urlsplit(self.url)
        login, _, host = parts.netloc.rpartition("@")
        path, query = (urllib.parse.quote(part, safe="%/:=&?+@,;$!*'()[]") for part in parts[2:4])
        url = urllib.parse.urlunsplit((parts.scheme, host, path, query, ""))
        request = urllib.request.Request(url, headers={"User-Agent": "prefect-training", **headers})
        if login:
            token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        return urllib.request.urlopen(request, timeout=TIMEOUT)

    def probe(self) -> None:
        # Signed links allow GET only, so this asks for one byte in place of a HEAD.
        with self.explained(), self.get({"Range": "bytes=0-0"}) as response:
            self.size, self.validator = described(response)

    def open(self, start: int) -> tuple[Any, int]:
        resume = {"Range": f"bytes={start}-", "If-Range": self.validator} if start and self.validator else {}
        response = self.get(resume)
        size, validator = described(response)
        if response.status != 206:
            self.size, self.validator = size, validator
            return response, 0
        if validator == self.validator and response.headers.get("Content-Range", "").startswith(
            f"bytes {start}-"
        ):
            return response, start
        response.close()
        return self.open(0)


def described(response: Any) -> tuple[int | None, str]:
    headers = response.headers
    size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "").rpartition("/")[2]
    etag = headers.get("ETag", "")
    validator = etag if etag and not etag.startswith("W/") else headers.get("Last-Modified", "")
    return int(size) if size.isdigit() else None, validator


class S3Download(Download):
    """An object in S3, or the objects below a prefix."""

    def __init__(self, uri: str, client: Any) -> None:
        self.name, self.client = uri, client
        self.bucket, _, self.key = uri[len("s3://") :].partition("/")

    @contextmanager
    def explained(self) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise refusal(self.name, status, error.response["Error"].get("Message", "")) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            # A compute node's botocore may be older than checksums.
            getattr(exceptions, "FlexibleChecksumError", exceptions.IncompleteReadError),
        ) as error:
            raise interrupted(self.name, error) from None
        except exceptions.BotoCoreError as error:
            raise InvalidInput(
                f"{self.name} cannot be read: {error}. Check the URI and your AWS settings."
            ) from None

    def probe(self) -> None:
        with self.explained():
            head = self.client.head_object(Bucket=self.bucket, Key=self.key)
        self.size, self.validator = head["ContentLength"], head["ETag"]

    def open(self, start: int) -> tuple[Any, int]:
        if self.size and self.size - start > RANGE_BYTES:
            streams = min(self.streams, self.client.meta.config.max_pool_connections)
            return ReadAhead(self.get_range, start, self.size, streams), start
        rest = {"Range": f"bytes={start}-"} if start else {}
        return self.ask(self.client.get_object, **rest)["Body"], start

    def get_range(self, start: int, end: int) -> Any:
        response = self.ask(self.client.get_object, Range=f"bytes={start}-{end - 1}")
        if response["ContentLength"] != end - start:
            response["Body"].close()
            raise InvalidInput(f"The server of {self.name} ignores byte ranges. Download it by other means.")
        return response["Body"]

    def ask(self, operation: Callable[..., Any], **fields: str) -> Any:
        """About the version that was first seen, and no other."""
        try:
            return operation(Bucket=self.bucket, Key=self.key, IfMatch=self.validator, **fields)
        except self.client.exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 412:
                raise Changed(
                    f"{self.name} was replaced during its download. Run it again to get the new one."
                ) from None
            raise

    def is_intact(self, path: str, report: Report) -> bool:
        """botocore compares an object's checksum only if it comes in one piece."""
        wish = getattr(self.client.meta.config, "response_checksum_validation", None)
        if not self.size or self.came_in_one_piece or wish != "when_supported":
            return True
        from botocore import httpchecksum

        head = patiently(self.head_with_checksum)
        for name, kind in getattr(httpchecksum, "_CHECKSUM_CLS", {}).items():
            # One with a hyphen is of the upload's parts.
            if "-" not in (expected := head.get(f"Checksum{name.upper()}", "-")):
                checksum = kind()
                with open(path, "rb") as file:
                    while data := file.read(CHUNK):
                        checksum.update(data)
                        report(Progress("verifying", file.tell(), self.size))
                return bool(checksum.b64digest() == expected)
        return True

    def head_with_checksum(self) -> Any:
        with self.explained():
            return self.ask(self.client.head_object, ChecksumMode="ENABLED")

    def contents(self) -> dict[str, Download]:
        """This object by its name, or else all in the folder of that name, by their paths within it."""
        with self.explained():
            first = self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.key, MaxKeys=1)
            items, prefix = first.get("Contents", []), self.key[: self.key.rfind("/") + 1]
            if prefix == self.key or [item["Key"] for item in items] != [self.key]:
                prefix = f"{self.key.rstrip('/')}/".lstrip("/")
                pages = self.client.get_paginator("list_objects_v2").paginate(
                    Bucket=self.bucket, Prefix=prefix
                )
                items = [item for page in pages for item in page.get("Contents", [])]
        found: dict[str, Download] = {}
        for item in items:
            if not item["Key"].endswith("/"):
                source = S3Download(f"s3://{self.bucket}/{item['Key']}", self.client)
                source.size, source.validator = item["Size"], item["ETag"]
                found[item["Key"][len(prefix) :]] = source
        return found

    def archives_below(self) -> list[Source]:
        prefix = f"{self.key.rstrip('/')}/".lstrip("/")
        pages = self.client.get_paginator("list_objects_v2")
        with self.explained():
            listing = list(pages.paginate(Bucket=self.bucket, Prefix=prefix, Delimiter="/"))
        names = [item["Key"][len(prefix) :] for page in listing for item in page.get("Contents", [])]
        uris = [f"s3://{self.bucket}/{prefix}{name}" for name in archives_among(sorted(names))]
        return [S3Download(uri, self.client) for uri in uris]


S3Object = S3Download  # Its released name.


def s3_object(uri: str, s3_client: Any) -> S3Download:
    if (scheme := uri.partition("://")[0].lower()) != "s3":
        raise InvalidInput(f"{scheme}:// is not supported. Give a path, or an s3:// or https:// URI.")
    if s3_client is None:
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise InvalidInput(f"Reading {uri} needs boto3. Run `pip install boto3`.") from None
        s3_client = boto3.Session().client("s3", config=Config(max_pool_connections=2 * STREAMS))
    return S3Download(uri, s3_client)


def remote_sources(uri: str, s3_client: Any) -> list[Source]:
    if uri.lower().startswith(("http://", "https://")):
        return [WebFile(uri)]
    source = s3_object(uri, s3_client)
    if is_archive_name(source.key.rpartition("/")[2]):
        return [source]
    if below := patiently(source.archives_below):
        return below
    if not source.key or source.key.endswith("/"):
        raise InvalidInput(
            f"{uri} holds no archive (.zip, .tar, .tar.gz and so on). Name the archive itself."
        )
    return [source]
