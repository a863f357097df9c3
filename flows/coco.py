"""Unpack and check a COCO data set on the compute."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from prefect import flow

from prefect_training.archive import Limits
from prefect_training.archive.command import checksums
from prefect_training.archive.sources import is_remote, without_secrets
from prefect_training.archive.unpack import DEFAULT_LIMITS, codec_name
from prefect_training.blocks.choice import ComputeChoice, load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.cli.command_line import run_command
from prefect_training.cli.flow_command import Arguments, flow_command
from prefect_training.coco.dataset import CocoDataset
from prefect_training.errors import InvalidInput
from prefect_training.flows.common import DryRun, Key, Output, aligned, begin, show_plan, summarise
from prefect_training.flows.flags import Cpus, Memory, TimeLimit
from prefect_training.flows.inputs import SYNTHETIC, drawn_shapes
from prefect_training.flows.naming import named_after
from prefect_training.jobs.config import validated
from prefect_training.jobs.forms import form_field
from prefect_training.jobs.resources import Resources
from prefect_training.tasks.coco import plan_request, prepare_coco
from prefect_training.tasks.notifying import Notify, notifying

Data = Annotated[
    str | list[str] | None,
    form_field(
        title="Data", description="Archives, a folder, a URI, coco2017 or coco2017-val. Shapes if unset."
    ),
]
Destination = Annotated[
    str | None, form_field(title="Destination", description="On the compute. In its work folder if unset.")
]
Deep = Annotated[bool, form_field(title="Deep check", description="Also decode every image.")]
Checksums = Annotated[
    str | dict[str, str] | None,
    form_field(title="SHA-256", description="Of the only archive, or by file name."),
]
JobResources = Annotated[
    Resources | None, form_field(title="Resources", description="If set, it runs as a job.")
]
MaxMembers = Annotated[int, form_field(title="Most files to unpack")]
MaxBytes = Annotated[int, form_field(title="Most bytes to unpack")]
MaxRatio = Annotated[float, form_field(title="Most expansion", description="Unpacked size over packed size.")]
Encoding = Annotated[
    str | None,
    form_field(title="Encoding of names", description="For a zip whose names are not UTF-8: gbk, cp437, ..."),
]


@flow(name="coco", flow_run_name=named_after("prepare", "data", otherwise="drawn shapes"))
@notifying
def coco(
    data: Data = None,
    destination: Destination = None,
    compute: ComputeChoice = None,
    output: Output = None,
    deep: Deep = False,
    sha256: Checksums = None,
    resources: JobResources = None,
    max_members: MaxMembers = DEFAULT_LIMITS.max_members,
    max_bytes: MaxBytes = DEFAULT_LIMITS.max_bytes,
    max_ratio: MaxRatio = DEFAULT_LIMITS.max_ratio,
    key: Key = None,
    dry_run: DryRun = False,
    notify: Notify = None,
    metadata_encoding: Encoding = None,
) -> CocoDataset | None:
    """Unpack a COCO data set on the compute, check it, and show its classes and a few images.

    If it is given cores, memory or a time limit, that runs as a job.
    """
    block = load_compute(compute)
    if dry_run:
        show_plan(plan(data, destination, block))
        return None
    check_sources(data, block)
    codec_name(metadata_encoding)
    folder = begin("coco", key, output, block)
    dataset = prepare_coco(
        data or drawn_shapes(),
        destination,
        compute=block,
        deep=deep,
        sha256=sha256,
        limits=Limits(max_members, max_bytes, max_ratio),
        metadata_encoding=metadata_encoding,
        resources=resources,
        output=folder,
        key=key,
    )
    summarise("The data set is ready.", outcome(dataset, folder))
    return dataset


def outcome(dataset: CocoDataset, folder: Path) -> dict[str, object]:
    splits = "\n".join(f"{split.name} ({split.kind}): {split.images:,} images" for split in dataset.splits)
    checked = {"Splits": splits, "Report": folder / "report.html"} if splits else {}
    return {"Location": dataset.location, "Warnings": len(dataset.warnings) or "none", **checked}


def plan(data: str | list[str] | None, destination: str | None, compute: Compute) -> str:
    backend = compute.backend()
    choices = {"Data": SYNTHETIC, "Compute": f"{compute.get_block_type_name()}, in {backend.files.root}"}
    if data:
        request = plan_request(backend, data, destination)
        choices["Data"] = "\n".join(map(without_secrets, request.sources))
        choices["Archives go to"] = request.destination
    return f"Dry run: nothing was started.\n{aligned(choices)}"


def check_sources(sources: str | list[str] | None, compute: Compute) -> None:
    backend = compute.backend()
    for source in plan_request(backend, sources, None).sources if sources else ():
        if not (is_remote(source) or Path(source).exists() or backend.files.stamp(source)):
            raise InvalidInput(f"data: this compute finds nothing at {source}. Correct the location.")


def flags(
    _: Arguments,
    *archives: Annotated[str, Parameter(help="As --data, for several archives that make one data set.")],
    data: Annotated[
        str | None,
        Parameter(help="An archive, a folder, a URI, coco2017 or coco2017-val. Drawn shapes if unset."),
    ] = None,
    sha256: Annotated[
        list[str] | None, Parameter(help="The archive's checksum, or NAME=HEX for each of several.")
    ] = None,
    cpus: Cpus = None,
    memory: Memory = None,
    time_limit: TimeLimit = None,
) -> Arguments:
    asked = {"cpus": cpus, "memory": memory, "time_limit": time_limit}
    return {
        "data": [*archives, *([data] if data else [])] or None,
        "sha256": checksums(sha256),
        "resources": validated(Resources, asked, "The resources") if set(asked.values()) != {None} else None,
    }


command = flow_command(coco, flags, preload=["coco.display"])


def main(argv: list[str] | None = None) -> None:
    run_command("coco", command, argv)


if __name__ == "__main__":
    main()
