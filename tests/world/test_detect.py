import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_training import world


def env(text, **more):
    return {**dict(pair.split("=", 1) for pair in text.split()), **more}


def place(w):
    return (w.rank, w.size), (w.local_rank, w.local_size), (w.node_rank, w.nodes)


def sagemaker(current, hosts=("algo-1", "algo-2", "algo-3"), together=(), **flags):
    training = {
        "hosts": hosts,
        "current_host": current,
        "distribution_hosts": together,
        "additional_framework_parameters": flags,
    }
    return {"SM_TRAINING_ENV": json.dumps(training)}


TORCHRUN = env(
    "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=2 "
    "MASTER_ADDR=ash MASTER_PORT=1234 TORCHELASTIC_RUN_ID=none"
)
STEP = env(
    "SLURM_JOB_ID=4711 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=b[1-2]c[3-4] SLURM_STEP_TASKS_PER_NODE=2(x3),1 "
    "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3 "
    "SLURM_JOB_NODELIST=a1,b[1-2]c[3-4] SLURM_NTASKS=10"
)
BATCH = env(
    "SLURM_JOB_ID=4711 SLURM_JOB_NODELIST=n[1-2] SLURM_TASKS_PER_NODE=2(x2) SLURM_NTASKS=4 SLURM_PROCID=0 "
    "SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_TASK_PID=99"
)
OPEN_MPI = env(
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
HYDRA = env("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2")
DEEPSPEED = env("RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_SIZE=2 CROSS_RANK=1 CROSS_SIZE=2 MASTER_ADDR=ash")
PALS = env("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_NODEID=1 PMIX_RANK=3 MASTER_ADDR=ash")
FLUX = env("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 MASTER_ADDR=ash")
POD = env("PET_NNODES=3 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8 PET_MASTER_ADDR=ash PET_MASTER_PORT=1234")
ALONE = (0, 1), (0, 1), (0, 1)


def test_a_lone_process():
    w = world.detect({})
    assert (place(w), w.launcher, w.sagemaker, w.smddp, w.is_main) == (ALONE, "single", False, False, True)


def test_torchrun():
    w = world.detect(TORCHRUN)
    assert place(w) == ((3, 4), (1, 2), (1, 2))
    assert (w.launcher, w.master_addr, w.master_port) == ("torchrun", "ash", 1234)


def test_an_uneven_step_that_is_smaller_than_its_job():
    w = world.detect(STEP)
    assert place(w) == ((6, 7), (0, 1), (3, 4))
    assert (w.launcher, w.master_addr, w.host) == ("slurm", "b1c3", "b2c4")


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}, {"SLURM_STEPID": "-5"}])
def test_a_batch_script_or_salloc_shell_is_one_process(step):
    assert place(world.detect(BATCH | step)) == ALONE


def test_a_local_job_ignores_the_slurm_job_around_its_worker():
    assert place(world.detect(STEP | {"PREFECT_TRAINING_LOCAL": "1"})) == ALONE


@pytest.mark.parametrize("word", ["HET", "PACK"])
def test_heterogeneous_groups_without_step_variables(word):
    w = world.detect(
        env(
            f"SLURM_JOB_ID=8 SLURM_{word}_SIZE=2 SLURM_JOB_NODELIST_{word}_GROUP_0=oak "
            f"SLURM_NTASKS_{word}_GROUP_0=3 SLURM_JOB_NODELIST_{word}_GROUP_1=elm[1-2] "
            "SLURM_PROCID=4 SLURM_LOCALID=0 SLURMD_NODENAME=elm2"
        )
    )
    assert (place(w), w.master_addr) == (((4, 5), (0, 1), (2, 3)), "oak")


def test_ports_differ_between_jobs_and_steps_and_agree_within_one():
    jobs = [
        {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(1000) for step in range(3)
    ]
    assert len({world.detect(STEP | job).master_port for job in jobs}) == len(jobs)
    first = STEP | env("SLURM_PROCID=0 SLURM_NODEID=0")
    assert world.detect(first).master_port == world.detect(STEP).master_port


def test_the_innermost_launcher_wins():
    one_task = env("SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n1 SLURM_NTASKS=1 SLURM_PROCID=0")
    assert place(world.detect(one_task | env("RANK=3 WORLD_SIZE=4"))) == ((3, 4), (3, 4), (0, 1))
    assert world.detect(STEP | TORCHRUN).launcher == "torchrun"
    assert world.detect(STEP | OPEN_MPI).launcher == "openmpi"
    assert world.detect(STEP | HYDRA).launcher == "pmi"
    assert world.detect(STEP | env("PMI_RANK=6 PMI_SIZE=7")).launcher == "slurm"


def test_ranks_copied_from_slurm_keep_its_layout():
    assert world.detect(STEP | env("RANK=6 WORLD_SIZE=7")) == world.detect(STEP)


@pytest.mark.parametrize("launcher", [{}, STEP, OPEN_MPI, HYDRA, sagemaker("algo-2")])
def test_the_users_address_and_port_win(launcher):
    w = world.detect(launcher | env("MASTER_ADDR=birch MASTER_PORT=4000"))
    assert (w.master_addr, w.master_port) == ("birch", 4000)


def test_mpi_takes_its_master_from_the_job_around_it():
    w = world.detect(BATCH | OPEN_MPI)
    assert (place(w), w.master_addr, w.host) == (((5, 8), (1, 4), (1, 2)), "n1", "n2")


def test_deepspeed():
    w = world.detect(DEEPSPEED)
    assert (place(w), w.launcher) == (((2, 4), (0, 2), (1, 2)), "deepspeed")
    uneven = DEEPSPEED | env("RANK=3 LOCAL_SIZE=1")
    assert place(world.detect(uneven)) == ((3, 4), (0, 1), (1, 2))


def test_deepspeed_inside_and_around_other_launchers():
    once = world.World(rank=1, size=2, node_rank=1, nodes=2, launcher="prefect-training").variables()
    assert world.detect(once | DEEPSPEED) == world.detect(DEEPSPEED)
    assert world.detect(DEEPSPEED | env("LOCAL_SIZE=1") | TORCHRUN) == world.detect(TORCHRUN)


def prefixed(prefix):
    return env(f"{prefix}_RANK=3 {prefix}_SIZE=4 {prefix}_LOCAL_RANK=1 {prefix}_LOCAL_SIZE=2 MASTER_ADDR=ash")


BY_HAND = env("WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=ash")


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        (PALS | env("PMI_SIZE=4"), "pals"),
        (PALS | env("WORLD_SIZE=4"), "pals"),
        (PALS | env("PMI_RANK=3 PMI_SIZE=4"), "pals"),
        (PALS | env("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1"), "pals"),
        (prefixed("MV2_COMM_WORLD") | env("PMI_ID=3"), "mvapich"),
        (prefixed("HOROVOD"), "horovod"),
        (prefixed("JSM_NAMESPACE") | env("PMIX_RANK=3"), "jsrun"),
        (prefixed("OMPI_COMM_WORLD") | env("RANK=3 WORLD_SIZE=4"), "openmpi"),
        (FLUX, "flux"),
        (FLUX | env("PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3 PALS_NODEID=1"), "flux"),
        (FLUX | STEP, "flux"),
        (env("PMI_ID=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 WORLD_SIZE=4 MASTER_ADDR=ash"), "pmi"),
        (BY_HAND | env("PMIX_RANK=3"), "pmix"),
        (BY_HAND | env("ALPS_APP_PE=3"), "aprun"),
    ],
)
def test_the_last_of_four_ranks_on_two_nodes(variables, launcher):
    w = world.detect(variables)
    assert (place(w), w.launcher, w.master_addr) == (((3, 4), (1, 2), (1, 2)), launcher, "ash")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("PMI_SIZE=5 PALS_RANKID=4 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1 PALS_NODEID=2", (2, 3)),
        ("PMI_SIZE=4 PALS_RANKID=2 PALS_NODEID=0", (0, 2)),
    ],
)
def test_pals_numbers_nodes_that_are_uneven_or_filled_in_turn(variables, expected):
    assert place(world.detect(PALS | env(variables, PMIX_RANK="")))[2] == expected


@pytest.mark.parametrize("plugin", ["PMIX_RANK=6", "PALS_RANKID=6 PALS_LOCAL_RANKID=0 PMI_RANK=6 PMI_SIZE=7"])
def test_sruns_mpi_plugins_do_not_hide_it(plugin):
    assert world.detect(STEP | env(plugin)) == world.detect(STEP)
    assert place(world.detect(STEP | env(plugin, PREFECT_TRAINING_LOCAL="1"))) == ALONE


@pytest.mark.parametrize(
    "pod",
    [
        "HOSTNAME=job-{role} MASTER_PORT=4000",
        "KUBERNETES_SERVICE_HOST=127.0.0.1 MASTER_PORT=23456",
        "PYTHONUNBUFFERED=0 MASTER_PORT=23456",
        "PYTHONUNBUFFERED=0 MASTER_PORT=23456 LOCAL_RANK=0",
        "PET_NNODES=3 PET_NODE_RANK={rank}",
        "PET_NNODES=3 PET_NODE_RANK={rank} PET_NPROC_PER_NODE=8 WORLD_SIZE=24",
    ],
)
def test_kubeflows_master_sees_the_world_that_its_workers_do(pod):
    for rank, role in enumerate(["master-0", "worker-0", "worker-1"]):
        told = env(f"RANK={rank} WORLD_SIZE=3", MASTER_ADDR="job-master-0" if rank else "localhost")
        w = world.detect(told | env(pod.format(rank=rank, role=role)))
        assert place(w) == ((rank, 3), (0, 1), (rank, 3))


@pytest.mark.parametrize(
    "around",
    ["", "KUBERNETES_SERVICE_HOST=127.0.0.1", "PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_ADDR=127.0.0.1"],
)
def test_ranks_started_by_hand_on_one_machine_are_no_pods(around):
    w = world.detect(env(f"RANK=0 WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=4000 {around}"))
    assert place(w) == ((0, 3), (0, 3), (0, 1))


def test_a_pod_with_only_torchruns_options():
    w = world.detect(POD)
    assert (place(w), w.master_addr, w.master_port) == (((1, 3), (0, 1), (1, 3)), "ash", 1234)
    assert world.detect(POD | TORCHRUN) == world.detect(TORCHRUN)
    assert place(world.detect(POD | env("PREFECT_TRAINING_LOCAL=1"))) == ALONE
    assert place(world.detect(POD | env("PET_NNODES=1 PET_NODE_RANK=0 RANK=0 WORLD_SIZE=8"))) == ALONE


def test_plain_sagemaker_has_a_rank_on_each_host():
    w = world.detect(sagemaker("algo-2"))
    assert place(w) == ((1, 3), (0, 1), (1, 3))
    assert (w.launcher, w.sagemaker, w.smddp, w.master_addr) == ("sagemaker", True, False, "algo-1")


def test_sagemaker_instance_groups():
    w = world.detect(sagemaker("algo-2", together=["algo-3", "algo-2"]))
    assert (w.node_rank, w.nodes, w.master_addr, w.master_port) == (1, 2, "algo-3", 7777)
    assert place(world.detect(sagemaker("algo-1", together=["algo-3", "algo-2"]))) == ALONE


def test_sagemaker_torch_distributed():
    w = world.detect(sagemaker("algo-2", sagemaker_torch_distributed_enabled=True) | TORCHRUN)
    assert (w.rank, w.launcher, w.sagemaker, w.smddp) == (3, "torchrun", True, False)


@pytest.mark.parametrize(
    ("flag", "smddp"),
    [("sagemaker_mpi_enabled", False), ("sagemaker_distributed_dataparallel_enabled", True)],
)
def test_sagemaker_mpi_though_every_rank_is_given_the_first_hosts_variables(flag, smddp):
    w = world.detect(sagemaker("algo-1", ["algo-1", "algo-2"], **{flag: True}) | OPEN_MPI)
    assert place(w) == ((5, 8), (1, 4), (1, 2))
    assert (w.host, w.master_addr, w.master_port, w.smddp) == ("algo-2", "algo-1", 7777, smddp)


@pytest.mark.parametrize(
    ("variables", "culprit"),
    [
        (env("RANK=1"), "WORLD_SIZE is not set"),
        (env("WORLD_SIZE=2"), "RANK is not set"),
        (env("RANK=1 WORLD_SIZE=2"), "MASTER_ADDR is not set"),
        (TORCHRUN | env("RANK=4"), "RANK is '4'.*WORLD_SIZE"),
        (TORCHRUN | env("RANK=-1"), "RANK is '-1'"),
        (TORCHRUN | env("WORLD_SIZE=four"), "WORLD_SIZE is 'four'"),
        (TORCHRUN | env("LOCAL_RANK=2"), "LOCAL_RANK is '2'"),
        (TORCHRUN | env("LOCAL_WORLD_SIZE=8"), "LOCAL_WORLD_SIZE is '8'"),
        (TORCHRUN | env("GROUP_WORLD_SIZE=1"), "GROUP_WORLD_SIZE is '1'"),
        (TORCHRUN | env("MASTER_PORT=70000"), "MASTER_PORT is '70000'"),
        (STEP | env("SLURM_PROCID=7"), "SLURM_PROCID is '7'"),
        (STEP | env("SLURM_LOCALID=1"), "SLURM_LOCALID is '1'"),
        (STEP | env("SLURM_NODEID="), "SLURM_NODEID is not set"),
        (STEP | env("SLURM_JOB_ID="), "SLURM_JOB_ID is not set"),
        (STEP | env("SLURM_STEP_NUM_TASKS=8"), "SLURM_STEP_NUM_TASKS is '8'"),
        (STEP | env("SLURM_STEP_TASKS_PER_NODE=7"), "SLURM_STEP_TASKS_PER_NODE is '7'"),
        (STEP | env("SLURM_STEP_NODELIST=n[1-99999999999]"), "SLURM_STEP_NODELIST .*more than"),
        (STEP | env("WORLD_SIZE=8"), "WORLD_SIZE is '8', but slurm started 7"),
        (STEP | env("SLURM_NODEID=0 SLURM_PROCID=1 RANK=0 WORLD_SIZE=1"), "RANK is '0', but srun"),
        (OPEN_MPI, "MASTER_ADDR is not set"),
        (OPEN_MPI | env("OMPI_COMM_WORLD_LOCAL_SIZE="), "OMPI_COMM_WORLD_LOCAL_SIZE is not set"),
        (env("PMI_RANK=0"), "PMI_SIZE is not set"),
        (DEEPSPEED | env("CROSS_RANK=2"), "CROSS_RANK is '2'.*CROSS_SIZE"),
        (PALS, "PMI_SIZE or WORLD_SIZE is not set, though PALS_RANKID is"),
        (BATCH | env("PALS_RANKID=0"), "PMI_SIZE or WORLD_SIZE is not set"),
        (BATCH | env("PMI_RANK=0 PMI_SIZE=4"), "MPI_LOCALNRANKS .*is not set"),
        (env("PMIX_RANK=0"), "WORLD_SIZE is not set, though PMIX_RANK is"),
        (env("ALPS_APP_PE=0 WORLD_SIZE=2"), "LOCAL_WORLD_SIZE is not set"),
        (env("HOROVOD_RANK=0"), "HOROVOD_SIZE is not set"),
        (FLUX | env("FLUX_JOB_SIZE=5"), "LOCAL_WORLD_SIZE is not set, though FLUX_TASK_RANK is"),
        (POD | env("PET_NODE_RANK=3"), "PET_NODE_RANK is '3'"),
        (POD | env("PET_MASTER_ADDR="), "PET_MASTER_ADDR is not set"),
        (env("PET_NNODES=2 PET_RDZV_ENDPOINT=ash:1"), "no PET_NODE_RANK .*torchrun"),
        (env("PET_NNODES=1:4"), "PET_NNODES is '1:4'.*torchrun"),
        (env("SM_TRAINING_ENV={"), "SM_TRAINING_ENV is '{'"),
        (env('SM_HOSTS=["algo-1"]'), "SM_CURRENT_HOST is not set"),
        (sagemaker("algo-9"), "SM_TRAINING_ENV .*algo-9"),
    ],
)
def test_a_bad_variable_is_named(variables, culprit):
    with pytest.raises(world.WorldError, match=culprit):
        world.detect(variables)


LAUNCHERS = [TORCHRUN, STEP, BATCH, OPEN_MPI | BATCH, HYDRA | STEP, sagemaker("algo-2")]
LAUNCHERS += [DEEPSPEED, PALS | env("PMI_SIZE=4"), FLUX, POD]
NAMES = sorted({"SLURM_HET_SIZE", "SM_HOSTS", "OMPI_MCA_orte_num_nodes"}.union(*LAUNCHERS))
VALUES = st.sampled_from(["", "0", "1", "2", "3", "8", "-1", "²", "x", "n[1-2]", "0(x4)", "[1]", "{}"])


@given(st.sampled_from(LAUNCHERS), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3))
def test_damaged_variables_give_a_coherent_world_or_a_world_error(launcher, damage):
    try:
        w = world.detect(launcher | damage)
    except world.WorldError:
        return
    assert 0 <= w.rank < w.size
    assert 0 <= w.local_rank < w.local_size <= w.size
    assert 0 <= w.node_rank < w.nodes
    assert len(w.hosts) in (0, w.nodes)
