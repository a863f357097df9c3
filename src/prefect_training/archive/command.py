"""`prefect-training unarchive`, also `python -m prefect_training.archive`."""

from __future__ import annotations

import argparse
import json
import sys

from prefect_training.archive.progress import shown_on
from prefect_training.archive.safety import Limits
from prefect_training.archive.unpack import unarchive
from prefect_training.errors import explained_exit


def add_unpacking_options(parser: argparse.ArgumentParser) -> None:
    usual, add = Limits(), parser.add_argument
    add(
        "--sha256",
        action="append",
        metavar="[NAME=]HEX",
        help="an archive's checksum; name it if there are several",
    )
    add(
        "--metadata-encoding", metavar="NAME", help="of a zip's names, if they are not UTF-8: gbk, cp932, ..."
    )
    add("--workers", type=int, metavar="N", help="threads that write files (default: the usable cores)")
    add("--max-members", type=int, default=usual.max_members, metavar="N", help="default: %(default)s")
    add("--max-bytes", type=int, default=usual.max_bytes, metavar="N", help="unpacked; default: %(default)s")
    add(
        "--max-ratio",
        type=float,
        default=usual.max_ratio,
        metavar="X",
        help="expansion; default: %(default)s",
    )


def checksums(given: list[str] | None) -> str | dict[str, str] | None:
    if not given:
        return None
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    return {name or "no name": digest for name, _, digest in (item.rpartition("=") for item in given)}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="prefect-training unarchive",
        description="Unpack tar and zip archives, all or nothing. Running it again mends or returns at once.",
    )
    parser.add_argument(
        "archives",
        nargs="+",
        metavar="ARCHIVE",
        help="a file, a folder of archives, an s3:// or https:// URI, coco2017 or coco2017-val",
    )
    parser.add_argument("destination", metavar="DEST", help="the folder to unpack into")
    add_unpacking_options(parser)
    parser.add_argument(
        "--recheck", action="store_true", help="on a repeat, look at every file even if there are over 20,000"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(argv)

    with shown_on(sys.stderr) as progress:
        result = unarchive(
            options.archives,
            options.destination,
            sha256=checksums(options.sha256),
            limits=Limits(options.max_members, options.max_bytes, options.max_ratio),
            workers=options.workers,
            progress=progress,
            metadata_encoding=options.metadata_encoding,
            recheck=options.recheck,
        )
    for warning in result.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(json.dumps(result._asdict(), default=str) if options.json else result)


if __name__ == "__main__":
    with explained_exit():
        main(sys.argv[1:])
