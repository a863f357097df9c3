"""The typed results of `prepare_coco` and `prepare_data`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from prefect_training.coco.check import Findings
from prefect_training.errors import InvalidInput

Kind = Literal["instances", "keypoints", "captions", "panoptic", "stuff"]


class CocoSplit(BaseModel):
    """One annotation file with its images."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    kind: Kind
    annotation_file: Path
    image_folder: Path
    images: int
    annotations: int
    categories: int
    classes: dict[str, int] = Field(repr=False, description="Annotations by category name, most first.")


class CocoDataset(BaseModel):
    """A data set that passed the check.

    Paths are on the compute. Where each job unpacks the archive, they are relative to its data channel.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    location: str = Field(description="What a training job's data channel should point at.")
    splits: tuple[CocoSplit, ...] = ()
    warnings: tuple[str, ...] = ()
    written: str = Field("", repr=False, description="The relative path that it was given by, if any.")

    @classmethod
    def from_report(cls, report: Findings, archive: str | None = None) -> Self:
        """`archive` is where jobs will find the data, if not in the folder that was checked."""
        report.raise_for_errors()
        splits = [dict(split) for split in report.splits]
        for split in splits if archive else ():
            for field in ("annotation_file", "image_folder"):
                split[field] = Path(split[field]).relative_to(report.root)
        return cls(
            location=archive or report.root,
            splits=tuple(CocoSplit(**split) for split in splits),
            warnings=(*report.warnings, *report.notes),
        )

    def split(self, name: str, kind: Kind = "instances") -> CocoSplit:
        """The split of that name, or the only one that starts with it: "val" finds val2017 and valid."""
        of_kind = [split for split in self.splits if split.kind == kind]
        found = [s for s in of_kind if s.name == name] or [s for s in of_kind if s.name.startswith(name)]
        if len(found) != 1:
            have = ", ".join(f"{split.name} ({split.kind})" for split in self.splits) or "none"
            raise InvalidInput(f"{len(found)} {kind} splits match {name!r}. The splits are: {have}.")
        return found[0]


class Dataset(BaseModel):
    """Data of any kind that is ready on the compute."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    location: str = Field(description="What a training job's data channel should point at.")
    coco: CocoDataset | None = Field(None, description="What the check found, if it was checked as COCO.")
