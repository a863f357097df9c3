"""Bringing a job's model or output to the worker: in parallel, checked, and in constant memory."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from boto3.s3.transfer import TransferConfig
from s3transfer.manager import TransferManager

from prefect_training.archive import BadArchive, extract
from prefect_training.archive.sources import is_archive_name
from prefect_training.errors import TrainingError, TransientError
from prefect_training.sagemaker.aws import Aws, explained, split_uri
from prefect_training.sagemaker.objects import S3Object, objects_at

_MEBIBYTE = 1 << 20
# Fewer requests and writes than boto3's defaults make, with less waiting in memory.
_TRANSFER = TransferConfig(multipart_chunksize=16 * _MEBIBYTE, io_chunksize=_MEBIBYTE, max_io_queue=8)


def fetch(aws: Aws, location: str, destination: Path) -> None:
    """Put into a folder what an archive or a prefix holds. Nothing, if the job saved nothing."""
    bucket, key = split_uri(location)
    objects = objects_at(aws, location)
    destination.mkdir(parents=True, exist_ok=True)
    if not (is_archive_name(key.rpartition("/")[2]) and [found.key for found in objects.values()] == [key]):
        targets = {_inside(destination, name, location): found for name, found in objects.items()}
        transfer(aws, bucket, targets)
        for path, found in targets.items():
            _compare_md5(aws, bucket, found, path)
        return
    # Inside the destination, so that whoever clears that after a crash clears this too.
    with TemporaryDirectory(prefix=".archive-", dir=destination) as scratch:
        ((name, found),) = objects.items()
        archive, tree = Path(scratch, name), Path(scratch, "tree")
        transfer(aws, bucket, {archive: found})
        try:
            # Unpacking checks gzip's own checksum of the content.
            extract(archive, tree)
        except BadArchive as error:
            raise BadArchive(str(error).replace(str(archive), location)) from None
        for entry in list(tree.iterdir()):
            entry.replace(destination / entry.name)


def transfer(aws: Aws, bucket: str, targets: Mapping[Path, S3Object]) -> None:
    with explained(f"download from s3://{bucket}"), TransferManager(aws.client("s3"), _TRANSFER) as s3:
        downloads = []
        for path, found in targets.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            downloads.append(s3.download(bucket, found.key, str(path)))
        for download in downloads:
            download.result()
    for path, found in targets.items():
        if path.stat().st_size != found.size:
            raise TransientError(f"s3://{bucket}/{found.key} changed or was cut short on its way here.")


def _inside(folder: Path, name: str, location: str) -> Path:
    if name.startswith("/") or ".." in name.split("/"):
        raise TrainingError(f"{location} holds {name!r}, which would land outside the folder. Remove it.")
    return folder / name


def _compare_md5(aws: Aws, bucket: str, found: S3Object, path: Path) -> None:
    """An ETag is the content's MD5, unless the object was uploaded in parts or encrypted with KMS."""
    if not re.fullmatch(r"[0-9a-f]{32}", found.etag):
        return
    with open(path, "rb") as file:
        if hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == found.etag:
            return
    with explained(f"look at s3://{bucket}/{found.key}"):
        head = aws.client("s3").head_object(Bucket=bucket, Key=found.key)
    if not head.get("ServerSideEncryption", "").startswith("aws:kms"):
        raise TransientError(f"s3://{bucket}/{found.key} was damaged on its way here: its checksum differs.")
