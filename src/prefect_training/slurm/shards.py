"""A share of a GPU as a number of shards, the equal parts into which a site may have divided its GPUs."""

import math
from collections.abc import Sequence

from prefect_training.errors import InvalidInput
from prefect_training.slurm.replies import Gpus


def shards_for(
    share: float, gpu_type: str, partitions: list[str], cluster: Sequence[Gpus], field: str
) -> str:
    """The value for --gres. Where the nodes differ, it is enough for the share on any of them."""
    wanted = partitions or [gpus.partition for gpus in cluster if gpus.is_default]
    sharded = [gpus for gpus in cluster if gpus.shards_each]
    of_type = [gpus for gpus in sharded if gpu_type in ("", gpus.type)]
    if not (usable := [gpus for gpus in of_type if gpus.partition in wanted]):
        kind = f"{gpu_type} GPUs" if gpu_type else "GPUs"
        if of_type:
            where = f"partition {','.join(partitions)}" if partitions else "the default partition"
            others = " or ".join(dict.fromkeys(gpus.partition for gpus in of_type))
            cause, step = f"{where} has no {kind} with shards", f"set resources.partition to {others}"
        else:
            types = " or ".join(dict.fromkeys(gpus.type for gpus in sharded if gpus.type))
            cause = f"sinfo shows no {kind} with shards on this cluster"
            step = f"set resources.gpu_type to {types}" if types else "leave out resources.gpu_type"
            step = step if sharded else "ask the site to set up gres/shard (Slurm 22.05 or later)"
        raise InvalidInput(
            f"{field}: Slurm gives {share} of a GPU only as shards, and {cause}. "
            f"Ask for a whole GPU, or {step}."
        )
    count = math.ceil(round(share * max(gpus.shards_each for gpus in usable), 6))
    # Slurm 22.05 starts no step on shards of a named type unless gres.conf gives them that type itself.
    mixed = any(gpus.partition in wanted and gpus not in usable for gpus in sharded)
    return f"shard:{gpu_type}:{count}" if mixed else f"shard:{count}"
