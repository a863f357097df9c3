import json
import re

import pytest

from prefect_training.world.frameworks import join_our_ranks
from tests.support.ranks import LAUNCH, output_of

pytestmark = pytest.mark.usefixtures("script")
ON_SLURM = [pytest.mark.xdist_group("slurm")]

SCRIPTS = {
    "lightning": """
        import lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
            def training_step(self, batch, _):
                total = self.all_gather(torch.ones(1)).sum()
                sys.stdout.write(f"rank {self.global_rank} of {total:.0f}\\n")
                return self.layer(batch).sum()
        nodes, devices = map(int, sys.argv[1:])
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", num_nodes=nodes, devices=devices, max_steps=1, **quiet)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(8, 1)))
    """,
    "accelerate": """
        import accelerate, torch
        accelerator = accelerate.Accelerator()
        print(f"rank {accelerator.process_index} of {accelerator.gather(torch.ones(1)).sum():.0f}")
        accelerator.end_training()
    """,
}
PLACES = pytest.mark.parametrize(
    ("srun", "nodes", "each"),
    [
        ("", 1, 2),
        pytest.param("srun --mpi=pmi2 --nodes=1 --ntasks=1 --ntasks-per-node=1", 1, 2, marks=ON_SLURM),
        pytest.param("srun --nodes=2 --ntasks=2 --ntasks-per-node=1", 2, 2, marks=ON_SLURM),
    ],
)


def ranks_that_met(request, srun, *arguments):
    if srun:
        request.getfixturevalue("slurm")
    log = output_of(*srun.split(), *LAUNCH, "--script-mode", *arguments)
    return sorted(re.findall(r"rank (\d) of (\d)", log))


@PLACES
@pytest.mark.parametrize("kind", [[], ["--program", "python"]])
@pytest.mark.parametrize("library", SCRIPTS)
def test_a_framework_joins_our_ranks(request, script, library, kind, srun, nodes, each):
    pytest.importorskip(library)
    met = ranks_that_met(request, srun, "--processes", each, *kind, script(SCRIPTS[library]), nodes, each)
    assert met == [(str(rank), str(nodes * each)) for rank in range(nodes * each)]


@pytest.mark.parametrize("srun", ["", pytest.param("srun --ntasks=1 --ntasks-per-node=1", marks=ON_SLURM)])
def test_lightning_starts_its_own_ranks(request, script, srun):
    pytest.importorskip("lightning")
    met = ranks_that_met(request, srun, "--program", "--once", "python", script(SCRIPTS["lightning"]), 1, 2)
    assert met == [("0", "2"), ("1", "2")]


@pytest.mark.parametrize("kind", [[], ["--program", "python"]])
@pytest.mark.parametrize(("count", "told"), [(1, [None, None]), (2, ["prefect-training", "true"])])
def test_several_ranks_get_what_the_frameworks_look_for_without_seeming_torchruns(script, kind, count, told):
    entry = script("""
        from prefect_training import world
        told = map(os.environ.get, ["TORCHELASTIC_RUN_ID", "ACCELERATE_USE_CPU"])
        print(json.dumps([world.detect().launcher, *told]))
    """)
    log = output_of(*LAUNCH, "--processes", count, *kind, entry, env={"SLURM_JOB_ID": "7"})
    assert list(map(json.loads, log.splitlines())) == [["prefect-training", *told]] * count


@pytest.mark.parametrize(
    ("name", "value", "use_cpu"),
    [
        ("SM_NUM_GPUS", "1", None),
        ("CUDA_VISIBLE_DEVICES", "0", None),
        ("SM_NUM_NEURONS", "2", None),
        ("ROCR_VISIBLE_DEVICES", "0", None),
        ("ZE_AFFINITY_MASK", "0.1", None),
        ("SM_NUM_NEURONS", "0", "true"),
        ("ACCELERATE_USE_CPU", "false", "false"),
    ],
)
def test_accelerate_is_kept_to_cpus_only_where_there_is_nothing_else(name, value, use_cpu):
    join_our_ranks(env := {"SLURM_JOB_ID": "7", name: value})
    assert env.get("ACCELERATE_USE_CPU") == use_cpu


def test_mpi_may_not_tell_a_rank_that_it_is_alone():
    join_our_ranks(env := {"PMI_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "2"})
    assert ("PMI_SIZE" in env, "OMPI_COMM_WORLD_SIZE" in env) == (False, True)
