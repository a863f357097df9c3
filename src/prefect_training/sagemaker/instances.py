"""Which instance suits a job, and whether a given one can hold it."""

import math
from typing import NamedTuple

from prefect_training.errors import InvalidInput
from prefect_training.jobs.resources import Resources
from prefect_training.jobs.units import megabytes
from prefect_training.sagemaker.settings import Settings

_LARGEST_VOLUME_GB = 16384
_SMALLEST_VOLUME_GB = 30
# For the model, checkpoints and scratch files.
_SPARE_GB = 10
# Data up to this size is worth an instance that keeps it all in memory; more is read from disk anyway.
_CACHED_GB = 64


class Instance(NamedTuple):
    """An instance type and what it offers."""

    name: str
    cores: int
    memory_gb: int
    gpus: int = 0
    # A local disk has a fixed size. Without one, the job gets a volume of any size.
    disk_gb: int = 0

    def __str__(self) -> str:
        gpus = f", {self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        disk = f", {self.disk_gb:,} GB disk" if self.disk_gb else ""
        return f"{self.name} ({self.cores} cores, {self.memory_gb:,} GB memory{gpus}{disk})"

    def lacks(self, resources: Resources, disk_gb: float) -> str:
        """The first thing that it has too little of, if any."""
        memory_gb = megabytes(resources.memory) / 1024 if resources.memory else 0
        shortages = {
            f"{resources.gpus_per_node} GPUs": resources.gpus_per_node > self.gpus,
            f"{resources.cpus} cores": (resources.cpus or 0) > self.cores,
            f"{resources.memory} of memory": memory_gb > self.memory_gb,
            f"{disk_gb:,.0f} GB of disk for its data": disk_gb > (self.disk_gb or _LARGEST_VOLUME_GB),
        }
        return next((need for need, short in shortages.items() if short), "")


# Smallest first.
RECOMMENDED = [
    Instance("ml.m5.xlarge", 4, 16),
    Instance("ml.m5.2xlarge", 8, 32),
    Instance("ml.m5.4xlarge", 16, 64),
    Instance("ml.m5.12xlarge", 48, 192),
    Instance("ml.m5.24xlarge", 96, 384),
    Instance("ml.g5.2xlarge", 8, 32, 1, 450),
    Instance("ml.g5.4xlarge", 16, 64, 1, 600),
    Instance("ml.g5.8xlarge", 32, 128, 1, 900),
    Instance("ml.g5.16xlarge", 64, 256, 1, 1900),
    Instance("ml.g5.12xlarge", 48, 192, 4, 3800),
    Instance("ml.g5.24xlarge", 96, 384, 4, 3800),
    Instance("ml.p4d.24xlarge", 96, 1152, 8, 8000),
    Instance("ml.p5.48xlarge", 192, 2048, 8, 30720),
]
_OTHERS = [
    Instance("ml.m5.large", 2, 8),
    Instance("ml.c5.xlarge", 4, 8),
    Instance("ml.c5.2xlarge", 8, 16),
    Instance("ml.c5.4xlarge", 16, 32),
    Instance("ml.c5.9xlarge", 36, 72),
    Instance("ml.c5.18xlarge", 72, 144),
    Instance("ml.g4dn.xlarge", 4, 16, 1, 125),
    Instance("ml.g4dn.2xlarge", 8, 32, 1, 225),
    Instance("ml.g4dn.12xlarge", 48, 192, 4, 900),
    Instance("ml.g5.xlarge", 4, 16, 1, 250),
    Instance("ml.g5.48xlarge", 192, 768, 8, 7600),
    Instance("ml.g6.xlarge", 4, 16, 1, 250),
    Instance("ml.g6.2xlarge", 8, 32, 1, 450),
    Instance("ml.g6.12xlarge", 48, 192, 4, 3760),
    Instance("ml.g6e.xlarge", 4, 32, 1, 250),
    Instance("ml.g6e.2xlarge", 8, 64, 1, 450),
    Instance("ml.g6e.12xlarge", 48, 384, 4, 3800),
]
KNOWN = {instance.name: instance for instance in (*RECOMMENDED, *_OTHERS)}


class Machine(NamedTuple):
    """What each node of a job will be."""

    instance_type: str
    volume_gb: int
    recommended: Instance | None


def recommend(resources: Resources, disk_gb: float) -> Instance | None:
    fitting = [
        instance
        for instance in RECOMMENDED
        if not instance.lacks(resources, disk_gb) and bool(instance.gpus) == bool(resources.gpus)
    ]
    roomy = [instance for instance in fitting if instance.memory_gb >= min(disk_gb, _CACHED_GB)]
    return next(iter(roomy), None)


def choose_machine(settings: Settings, resources: Resources, disk_gb: float) -> Machine:
    """`disk_gb` is the data on one node, with its archives unpacked."""
    recommended = recommend(resources, disk_gb)
    if not (name := settings.instance_type or (recommended and recommended.name)):
        largest = [instance for instance in RECOMMENDED if bool(instance.gpus) == bool(resources.gpus)][-1]
        raise InvalidInput(
            f"No instance that is known here has {largest.lacks(resources, disk_gb)}. Resources are per "
            "node: ask for less on more nodes, or set the block's instance_type."
        )
    instance = KNOWN.get(name)
    if instance and (need := instance.lacks(resources, disk_gb)):
        advice = f"Use {recommended}" if recommended else "Ask for less"
        raise InvalidInput(f"instance_type: the job needs {need}, and {instance} has less. {advice}.")
    local_disk = instance.disk_gb if instance else 0
    if local_disk and settings.volume_kms_key_id:
        raise InvalidInput(
            f"volume_kms_key_id: {name} has a local disk, which AWS encrypts with its own key. Remove it."
        )
    largest_volume = local_disk or _LARGEST_VOLUME_GB
    ample = max(_SMALLEST_VOLUME_GB, math.ceil(disk_gb * 1.25) + _SPARE_GB)
    if not local_disk and settings.volume_size_gb and settings.volume_size_gb < disk_gb:
        raise InvalidInput(
            f"volume_size_gb: {settings.volume_size_gb} GB cannot hold the data's {disk_gb:,.1f} GB "
            f"once unpacked. Raise it to {min(ample, largest_volume)}, or leave it unset."
        )
    return Machine(name, min(settings.volume_size_gb or ample, largest_volume), recommended)
