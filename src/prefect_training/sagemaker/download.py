"""Bringing a job's model or output to the worker: in parallel, checked, and from where a last try stopped."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

from prefect_training.archive import BadArchive, extract
from prefect_training.archive.downloads import S3Download
from prefect_training.archive.mirror import fetch_all
from prefect_training.archive.sources import is_archive_name
from prefect_training.errors import TrainingError, TransientError
from prefect_training.jobs.files import UNFINISHED
from prefect_training.sagemaker.aws import Aws, explained, split_uri
from prefect_training.sagemaker.objects import S3Object, objects_at


class _Listed(S3Download):
    """An object as it was listed, whose errors read like those of our other calls to AWS."""

    def __init__(self, aws: Aws, bucket: str, found: S3Object) -> None:
        super().__init__(f"s3://{bucket}/{found.key}", aws.client("s3"))
        self.size, self.validator = found.size, f'"{found.etag}"'

    def explained(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return explained(f"download {self.name}")


def fetch(aws: Aws, location: str, destination: Path) -> None:
    """Put into a folder what an archive or a prefix holds. Nothing, if the job saved nothing."""
    bucket, key = split_uri(location)
    objects = objects_at(aws, location)
    destination.mkdir(parents=True, exist_ok=True)
    if not (is_archive_name(key.rpartition("/")[2]) and [found.key for found in objects.values()] == [key]):
        targets = {_inside(destination, name, location): found for name, found in objects.items()}
        transfer(aws, bucket, targets, destination)
        for path, found in targets.items():
            _compare_md5(aws, bucket, found, path)
        return
    (archive,) = _whole(aws, bucket, objects.values(), destination / UNFINISHED)
    # Inside the destination, so that whoever clears that after a crash clears this too.
    with TemporaryDirectory(prefix=".archive-", dir=destination) as scratch:
        try:
            # Unpacking checks gzip's own checksum of the content.
            extract(archive, tree := Path(scratch, "tree"))
        except BadArchive as error:
            shutil.rmtree(destination / UNFINISHED)
            raise BadArchive(str(error).replace(str(archive), location)) from None
        shutil.rmtree(destination / UNFINISHED)
        for entry in list(tree.iterdir()):
            entry.replace(destination / entry.name)


def transfer(aws: Aws, bucket: str, targets: Mapping[Path, S3Object], folder: Path | None = None) -> None:
    """Until all are whole they are kept in `folder`, or else beside the first."""
    if not targets:
        return
    unfinished = (folder or next(iter(targets)).parent) / UNFINISHED
    for path, whole in zip(targets, _whole(aws, bucket, targets.values(), unfinished), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(whole, path)
    shutil.rmtree(unfinished)


def _whole(aws: Aws, bucket: str, objects: Iterable[S3Object], folder: Path) -> list[Path]:
    files = {found.key: _Listed(aws, bucket, found) for found in objects}
    paths = fetch_all(files, str(folder), lambda progress: None)
    return [Path(paths[name]) for name in files]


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
