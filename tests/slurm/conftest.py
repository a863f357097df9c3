import pytest

from tests.slurm.helpers import Shims, backend_in
from tests.support.contract import Counter
from tests.support.sshd import login_node  # noqa: F401


@pytest.fixture
def backend(slurm, tmp_path):
    return backend_in(tmp_path)


@pytest.fixture
def counter(tmp_path):
    counter = Counter(tmp_path)
    yield counter
    counter.release()


@pytest.fixture
def shims(tmp_path, monkeypatch):
    return Shims(tmp_path, monkeypatch)
