import pytest

from prefect_training.local.backend import LocalBackend
from tests.support.contract import JobContract
from tests.support.training_contract import TrainingContract


class TestLocalMachine(JobContract, TrainingContract):
    @pytest.fixture
    def backend(self, tmp_path):
        return lambda: LocalBackend(str(tmp_path / "work 100% 'é'"))
