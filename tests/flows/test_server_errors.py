import httpx
import pytest

from prefect_training import TrainingError
from prefect_training.cli.command_line import explained_server_errors


@pytest.mark.parametrize(("status", "advice"), [(404, "ends in /api"), (503, "run this again")])
def test_a_busy_server_is_not_taken_for_a_wrong_address(status, advice):
    response = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1/api"))
    with pytest.raises(TrainingError, match=advice), explained_server_errors("unset it"):
        response.raise_for_status()
