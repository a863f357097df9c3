import socket
from uuid import uuid4

from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import TerminationSignal
from prefect.settings import temporary_settings
from prefect.states import Completed, Running

from prefect_training.tasks import watch
from prefect_training.tasks.runs import PrefectRun


def test_a_server_that_never_answers_holds_up_no_wait_and_cancels_nothing(monkeypatch):
    flow_run = FlowRun(flow_id=uuid4(), deployment_id=uuid4(), state=Running())
    lineage = (flow_run.id,)
    # Longer than the test may take, so that a wait which depended on the answer would hang.
    monkeypatch.setattr(watch, "_ANSWER_SECONDS", 3600)
    with socket.create_server(("127.0.0.1", 0)) as server:
        with temporary_settings({"api.url": f"http://127.0.0.1:{server.getsockname()[1]}/api"}):
            run = PrefectRun("scope", watch=watch.watch_over(flow_run, lineage, flow_run), lineage=lineage)
        with server.accept()[0]:
            run.sleep(0.6)
            monkeypatch.setattr(watch, "_ANSWER_SECONDS", 0.1)
            assert not run.wants_jobs_stopped(TerminationSignal(15))
            flow_run.state = Completed()
