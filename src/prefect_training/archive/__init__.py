"""Unpack tar and zip archives in parallel, all or nothing. The standard library of Python 3.9 is enough."""

from prefect_training.archive.members import BadArchive
from prefect_training.archive.progress import Progress
from prefect_training.archive.safety import Limits, NoSpace
from prefect_training.archive.unpack import Unpacked, extract, unarchive

__all__ = ["BadArchive", "Limits", "NoSpace", "Progress", "Unpacked", "extract", "unarchive"]
