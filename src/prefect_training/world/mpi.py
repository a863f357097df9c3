"""The world of Open MPI's mpirun, and of launchers that speak PMI (MPICH, Intel MPI, MVAPICH, Cray)."""

from __future__ import annotations

from zlib import crc32

from prefect_training.world.model import LOOPBACK, World, host_name, port_for
from prefect_training.world.variables import Variables

LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PMI_LOCAL_RANK")
LOCAL_SIZE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE")
JOB_NAME = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID")


def mpi_world(env: Variables, site: World | None) -> World:
    """`site` holds the nodes of the Slurm or SageMaker job around mpirun, if there is one."""
    is_open_mpi = bool(env.get("OMPI_COMM_WORLD_RANK"))
    prefix, family = ("OMPI_COMM_WORLD", slice(0, 1)) if is_open_mpi else ("PMI", slice(1, None))
    rank_name = f"{prefix}_RANK"
    size_name = env.require(f"{prefix}_SIZE", because=rank_name)
    size = env.number(size_name, least=1)
    rank, local_rank, local_size = env.index(rank_name, size, size_name), 0, 1
    if size > 1:
        local_size_name = env.require(*LOCAL_SIZE[family], because=rank_name)
        local_size = env.part(local_size_name, size, size_name)
        local_rank = env.index(
            env.require(*LOCAL_RANK[family], because=rank_name), local_size, local_size_name
        )

    if local_size == size:
        nodes, node_rank, hosts, address = 1, 0, (host_name(),), LOOPBACK
    else:
        # MPI does not number nodes. This is right for nodes filled evenly in order; `init` counts them.
        nodes = -(-size // local_size)
        if env.get("OMPI_MCA_orte_num_nodes"):
            nodes = env.part("OMPI_MCA_orte_num_nodes", size, size_name)
        node_rank = min(rank // local_size, nodes - 1)
        address = site.master_addr if site else env.get(env.require("MASTER_ADDR", because=rank_name))
    known = site.hosts if site and local_size < size and site.nodes == nodes else ()
    world = World(
        rank, size, local_rank, local_size, node_rank, nodes, hosts if local_size == size else known
    )

    port = site.master_port if site else world.master_port
    if (job := env.first(*JOB_NAME)) and not (site and site.sagemaker):
        port = port_for(crc32(env.get(job).encode(errors="replace")))
    return world._replace(master_addr=address, master_port=port, launcher="openmpi" if is_open_mpi else "pmi")
