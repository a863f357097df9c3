"""The world of mpirun and its kin, which start every rank and name its place each in their own words."""

from __future__ import annotations

from typing import NamedTuple
from zlib import crc32

from prefect_training.world.model import LOOPBACK, World, host_name, port_for
from prefect_training.world.variables import Variables


class Dialect(NamedTuple):
    """A launcher's variables. Where it has none for a fact, the user can set torch's."""

    launcher: str
    rank: str
    size: tuple[str, ...] = ("WORLD_SIZE",)
    local_rank: tuple[str, ...] = ("LOCAL_RANK",)
    local_size: tuple[str, ...] = ("LOCAL_WORLD_SIZE",)
    node_rank: str = ""
    nodes: str = ""

    def is_complete(self, env: Variables) -> bool:
        return all(
            env.first(*names) for names in (self.size, self.local_rank, (*self.local_size, self.nodes))
        )


def _prefixed(launcher: str, prefix: str, nodes: str = "") -> Dialect:
    names = (f"{prefix}_SIZE",), (f"{prefix}_LOCAL_RANK",), (f"{prefix}_LOCAL_SIZE",)
    return Dialect(launcher, f"{prefix}_RANK", *names, nodes=nodes)


_OPEN_MPI = _prefixed("openmpi", "OMPI_COMM_WORLD", nodes="OMPI_MCA_orte_num_nodes")
_PMI = Dialect(
    "pmi",
    "PMI_RANK",
    ("PMI_SIZE",),
    ("MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PMI_LOCAL_RANK"),
    ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
)
# Released names.
LOCAL_RANK = _OPEN_MPI.local_rank + _PMI.local_rank
LOCAL_SIZE = _OPEN_MPI.local_size + _PMI.local_size

# One that is likely to run inside another comes before it.
DIALECTS = (
    _OPEN_MPI,
    Dialect(
        "pals",
        "PALS_RANKID",
        ("PMI_SIZE", "WORLD_SIZE"),
        ("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
        ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE", "LOCAL_WORLD_SIZE"),
        node_rank="PALS_NODEID",
    ),
    _PMI,
    _prefixed("mvapich", "MV2_COMM_WORLD"),
    _prefixed("horovod", "HOROVOD"),
    _prefixed("jsrun", "JSM_NAMESPACE"),
    Dialect("flux", "FLUX_TASK_RANK", ("FLUX_JOB_SIZE",), ("FLUX_TASK_LOCAL_ID",), nodes="FLUX_JOB_NNODES"),
    Dialect("pmi", "PMI_ID", ("PMI_SIZE", "WORLD_SIZE"), ("MPI_LOCALRANKID",), ("MPI_LOCALNRANKS",)),
    Dialect("pmix", "PMIX_RANK"),
    Dialect("aprun", "ALPS_APP_PE"),
)
LAUNCHERS = tuple(dialect.launcher for dialect in DIALECTS)
JOB_NAME = (
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_KVSNAME",
    "PMI_JOBID",
    "PALS_APID",
    "HOROVOD_GLOO_RENDEZVOUS_PORT",
    "MPIRUN_ID",
    "FLUX_JOB_ID",
)


def spoken(env: Variables) -> Dialect | None:
    """A launcher may speak several. Of those that agree on the rank, this is the first that says enough."""
    present = [dialect for dialect in DIALECTS if env.get(dialect.rank)]
    alike = (dialect for dialect in present if env.get(dialect.rank) == env.get(present[0].rank))
    return next((dialect for dialect in alike if dialect.is_complete(env)), present[0]) if present else None


def mpi_world(env: Variables, site: World | None, names: Dialect | None = None) -> World:
    """`site` holds the nodes of the Slurm or SageMaker job around mpirun, if there is one."""
    names = names or spoken(env) or _PMI
    size_name = env.require(*names.size, because=names.rank)
    size = env.number(size_name, least=1)
    rank, local_rank, local_size = env.index(names.rank, size, size_name), 0, 1
    told_nodes = env.part(names.nodes, size, size_name) if size > 1 and env.get(names.nodes) else 0
    if size > 1:
        if told_nodes and size % told_nodes == 0 and not env.first(*names.local_size):
            source, local_size = names.nodes, size // told_nodes
        else:
            source = env.require(*names.local_size, because=names.rank)
            local_size = env.part(source, size, size_name)
        local_rank = env.index(env.require(*names.local_rank, because=names.rank), local_size, source)

    if local_size == size:
        nodes, node_rank, address = 1, 0, LOOPBACK
        hosts: tuple[str, ...] = (host_name(),)
    else:
        # Few of them number nodes. This is right for nodes filled evenly in order; `init` counts them.
        nodes = told_nodes or -(-size // local_size)
        node_rank = min(rank // local_size, nodes - 1)
        if env.get(names.node_rank):
            node_rank = env.index(names.node_rank, size, size_name)
            is_last = rank - local_rank + local_size == size
            nodes = node_rank + 1 if is_last else max(nodes, node_rank + 1)
        address = site.master_addr if site else env.get(env.require("MASTER_ADDR", because=names.rank))
        hosts = site.hosts if site and site.nodes == nodes else ()

    port = (site or World()).master_port
    if (job := env.first(*JOB_NAME)) and not (site and site.sagemaker):
        port = port_for(crc32(env.get(job).encode(errors="replace")))
    return World(rank, size, local_rank, local_size, node_rank, nodes, hosts, address, port, names.launcher)
