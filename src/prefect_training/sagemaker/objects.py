"""What lies at an S3 address."""

from collections.abc import Iterator
from typing import NamedTuple

from prefect_training.sagemaker.aws import Aws, explained, split_uri


class S3Object(NamedTuple):
    """An object as a listing shows it."""

    key: str
    size: int
    etag: str


def starting_with(aws: Aws, uri: str) -> Iterator[S3Object]:
    """Every object whose address starts so, in order, without the console's empty folder objects."""
    bucket, prefix = split_uri(uri)
    with explained(f"list {uri}"):
        for page in aws.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):
                    yield S3Object(item["Key"], item["Size"], item["ETag"].strip('"'))


def objects_at(aws: Aws, uri: str) -> dict[str, S3Object]:
    """The one object at an address, or else all in the folder of that name, by their paths within it."""
    key = split_uri(uri)[1]
    if key and not key.endswith("/") and (first := next(starting_with(aws, uri), None)) and first.key == key:
        return {key.rpartition("/")[2]: first}
    folder = f"{uri.rstrip('/')}/"
    return {found.key.removeprefix(split_uri(folder)[1]): found for found in starting_with(aws, folder)}
