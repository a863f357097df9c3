"""`prefect-training check-coco`, also `python -m prefect_training.coco`."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from prefect_training.archive import Limits
from prefect_training.archive.command import add_unpacking_options, checksums
from prefect_training.archive.progress import shown_on
from prefect_training.coco.check import Findings, InvalidDataset
from prefect_training.coco.prepare import prepare
from prefect_training.errors import explained_exit


def as_text(report: Findings) -> str:
    rows = [("split", "kind", "images", "annotations", "categories")]
    for s in report.splits:
        rows.append(
            (s["name"], s["kind"], f"{s['images']:,}", f"{s['annotations']:,}", f"{s['categories']:,}")
        )
    width = max(len(row[0]) for row in rows)
    lines = ["{:<{width}}  {:<9}  {:>9}  {:>11}  {:>10}".format(*row, width=width) for row in rows]
    lines = [*lines, ""] if report.splits else []
    lines += [f"Warning: {warning}" for warning in report.warnings]
    lines += [f"Error: {error}" for error in report.errors] or ["No errors."]
    return "\n".join(lines)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="prefect-training check-coco",
        description="Count a COCO data set and say what is wrong with it. Errors give a non-zero status.",
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a folder, an annotation file, or archives to unpack first")
    add("--json", action="store_true", help="print the report as JSON")
    add("--deep", action="store_true", help="also decode every image and mask")
    add("--unpack-to", metavar="DIR", help="where archives are unpacked (default: a temporary folder)")
    add_unpacking_options(parser)
    options = parser.parse_args(argv)

    with ExitStack() as stack:
        report = prepare(
            options.paths,
            options.unpack_to or stack.enter_context(TemporaryDirectory(prefix="check-coco-")),
            deep=options.deep,
            sha256=checksums(options.sha256),
            limits=Limits(options.max_members, options.max_bytes, options.max_ratio),
            workers=options.workers,
            metadata_encoding=options.metadata_encoding,
            recheck=True,
            progress=stack.enter_context(shown_on(sys.stderr)),
        )
    if options.json:
        shown = {key: value for key, value in report.to_json().items() if key not in ("notes", "samples")}
        print(json.dumps(shown, indent=2))
    else:
        print(as_text(report))
    for note in report.notes:
        print(f"Note: {note}", file=sys.stderr)
    if report.errors:
        raise InvalidDataset(f"The data set has errors ({len(report.errors)}). Mend them and check again.")


if __name__ == "__main__":
    with explained_exit():
        main(sys.argv[1:])
