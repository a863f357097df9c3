"""Records, uploads and data in S3."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from boto3.s3.transfer import TransferConfig
from s3transfer.manager import TransferManager

from prefect_training.errors import InvalidInput, TransientError
from prefect_training.files.upload import Upload
from prefect_training.files.walk import listing_of
from prefect_training.jobs.files import Files
from prefect_training.jobs.identity import digest
from prefect_training.jobs.records import Record
from prefect_training.jobs.side_by_side import side_by_side
from prefect_training.sagemaker.aws import Aws, Json, Refused, explained, split_uri
from prefect_training.sagemaker.download import fetch
from prefect_training.sagemaker.local_data import address_of, left_out_of_format_1, named
from prefect_training.sagemaker.objects import objects_at
from prefect_training.sagemaker.patience import age

_THREADS = 8
# As in efs://fs-0123456789abcdef0/coco, which jobs mount. The worker cannot see into one.
FILE_SYSTEMS = {"efs": "EFS", "fsx": "FSxLustre"}


@dataclass(frozen=True)
class Data:
    """A file or a folder as jobs will find it, whether or not it has been uploaded yet."""

    # A folder's ends in a slash, or SageMaker would also take `train-old/` for `train`.
    uri: str
    # By path within the channel.
    sizes: Mapping[str, int]
    stamp: str

    @property
    def file_system(self) -> str | None:
        return FILE_SYSTEMS.get(self.uri.partition("://")[0])

    @property
    def file(self) -> str | None:
        return None if self.uri.endswith("/") else self.uri.rpartition("/")[2]


class S3Files(Files):
    """The files below the block's output location."""

    shared = False

    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self.root = aws.settings.output_uri
        key = aws.settings.kms_key_id
        self._encryption: Json = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {}
        self._seen: dict[str, Data] = {}
        self._uploads: dict[str, Upload] = {}
        self._listings: dict[str, dict[str, str]] = {}

    def read(self, locations: Sequence[str]) -> list[bytes | None]:
        return side_by_side(self._read, locations, _THREADS)

    def publish(self, contents: Mapping[str, bytes], *, private: bool = False) -> list[bytes]:
        return [self._publish(location, content) for location, content in contents.items()]

    def set_flag(self, location: str, *, up: bool) -> None:
        """Unlike a record, a flag is written again and again."""
        bucket, key = split_uri(location)
        with explained(f"write {location}"):
            self._aws.client("s3").put_object(Bucket=bucket, Key=key, Body=b"1" * up, **self._encryption)

    def flag_age(self, location: str) -> float:
        """Seconds since it last went up; endless if it is down."""
        bucket, key = split_uri(location)
        with explained(f"list {location}"):
            reply = self._aws.client("s3").list_objects_v2(Bucket=bucket, Prefix=key)
        ages = (age(reply | flag, "LastModified") for flag in reply.get("Contents", []) if flag["Size"])
        return next(ages, math.inf)

    def names(self, folder: str) -> list[str]:
        bucket, prefix = split_uri(f"{folder.rstrip('/')}/")
        with explained(f"list {folder}"):
            paginator = self._aws.client("s3").get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
            keys = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return sorted({key.removeprefix(prefix).rstrip("/") for key in keys if key} - {""})

    def stamp(self, location: str) -> str | None:
        return data.stamp if (data := self.look(location)) else None

    def listing(self, location: str) -> Mapping[str, str]:
        return self._listings.get(location, {})

    def look(self, location: str) -> Data | None:
        if location not in self._seen:
            found = self._in_s3(location) if location.startswith("s3://") else self._on_worker(location)
            if found is None:
                return None
            self._seen[location] = found
        return self._seen[location]

    def data_at(self, location: str) -> Data:
        if (data := self.look(location)) is None:
            raise InvalidInput(f"There is nothing at {location}. Correct the location.")
        return data

    def staged_at(self, location: str) -> str:
        return self.data_at(location).uri

    def stage(self, location: str) -> str:
        data = self.data_at(location)
        if "://" in location:
            return data.uri
        self._aws.require_nearby("output_uri", self.root)
        folder = f"{self.root}/data/{data.stamp}"
        # The mark alone would outlive data that a lifecycle rule has removed.
        marked = self._read(f"{folder}.json") is not None
        present = objects_at(self._aws, f"{folder}/") if marked else {}
        sent = Upload.of(location)
        bucket, prefix = split_uri(folder)
        with explained(f"upload {location}"), TransferManager(self._aws.client("s3"), TransferConfig()) as s3:
            uploads = [
                s3.upload(str(file.path), bucket, f"{prefix}/{file.name}", dict(self._encryption))
                for file in named(sent)
                if file.name not in present
            ]
            for upload in uploads:
                upload.result()
        if uploads and Upload.of(location).hashes != self._uploads[location].hashes:
            raise InvalidInput(f"{location} changed while it was uploaded. Run again once it is finished.")
        if not marked:
            sent.warn_of_left_out()
            Record.publish(self, {f"{folder}.json": Record()})
        return data.uri

    def fetch(self, location: str, destination: Path) -> None:
        fetch(self._aws, location, destination)

    def _in_s3(self, uri: str) -> Data | None:
        if not (objects := objects_at(self._aws, uri)):
            return None
        stamp = digest({name: (found.size, found.etag) for name, found in objects.items()})
        self._listings[uri] = listing_of((name, found.etag) for name, found in objects.items())
        is_file = split_uri(uri)[1] == next(iter(objects.values())).key
        sizes = {name: found.size for name, found in objects.items()}
        return Data(uri if is_file else f"{uri.rstrip('/')}/", sizes, stamp)

    def _on_worker(self, location: str) -> Data | None:
        if location.partition("://")[0] in FILE_SYSTEMS and "://" in location:
            return Data(uri := f"{location.rstrip('/')}/", {}, digest(uri))
        if "://" in location:
            raise InvalidInput(
                f"data: SageMaker cannot read from {location.partition('://')[0]}://. "
                "Give an s3:// URI or a path on the worker, or efs:// or fsx://; "
                "prepare_coco downloads other addresses."
            )
        upload = self._uploads[location] = Upload.of(location)
        if not (files := named(upload)):
            return None
        self._listings[location] = listing_of(upload.hashes.items())
        name = "" if os.path.isdir(upload.path) else files[0].name
        stamp = address_of(upload, upload.hashes)
        # Jobs that use a copy which format 1 uploaded know the data by its address.
        if hashes := upload.hashes_without(left_out_of_format_1):
            earlier = address_of(upload, hashes)
            stamp = stamp if self._read(f"{self.root}/data/{earlier}.json") is None else earlier
        return Data(f"{self.root}/data/{stamp}/{name}", {file.name: file.size for file in files}, stamp)

    def _read(self, location: str) -> bytes | None:
        bucket, key = split_uri(location)
        try:
            with explained(f"read {location}"):
                return bytes(self._aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
        except Refused as refusal:
            if refusal.code != "NoSuchKey":
                raise
            return None

    def _publish(self, location: str, content: bytes) -> bytes:
        bucket, key = split_uri(location)
        try:
            with explained(f"write {location}"):
                self._aws.client("s3").put_object(
                    Bucket=bucket, Key=key, Body=content, IfNoneMatch="*", **self._encryption
                )
            return content
        except Refused as refusal:
            if refusal.code != "PreconditionFailed":
                raise
        if (standing := self._read(location)) is None:
            raise TransientError(f"{location} was deleted while it was being written.")
        return standing
