import pytest

from prefect_training.slurm.backend import SlurmBackend
from prefect_training.slurm.settings import SlurmSettings
from tests.support.contract import JobContract
from tests.support.training_contract import TrainingContract

pytestmark = pytest.mark.xdist_group("slurm")

FOLDER = "work 100%j 'é' \"$HOME\" |\nnew line"


class TestDirectly(JobContract, TrainingContract):
    @pytest.fixture
    def backend(self, slurm, tmp_path):
        return lambda: SlurmBackend(SlurmSettings(work_dir=tmp_path / FOLDER, poll_interval="1s"))


class TestOverSsh(JobContract, TrainingContract):
    @pytest.fixture
    def backend(self, login_node, tmp_path):
        settings = SlurmSettings(work_dir=tmp_path / FOLDER, poll_interval="1s", **login_node.fields)
        return lambda: SlurmBackend(settings)
