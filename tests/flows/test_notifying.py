"""Real notification blocks, pointed at a server on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import pytest
from prefect import flow
from prefect.blocks.notifications import CustomWebhookNotificationBlock, MattermostWebhook
from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Scheduled

from prefect_training import InvalidInput, Job, JobFailed
from prefect_training.blocks import LocalMachine
from prefect_training.flows.hpo import hpo
from prefect_training.flows.job import job
from prefect_training.jobs import stuck
from prefect_training.tasks import cancel_run, run_job, submit_job
from prefect_training.tasks.notifying import notifying
from tests.support.searches import write_search

pytestmark = pytest.mark.usefixtures("prefect_server")


class Inbox(ThreadingHTTPServer):
    """Answers with `status`, and keeps what it has accepted."""

    def __init__(self):
        self.messages, self.status = [], 200
        super().__init__(("127.0.0.1", 0), _Handler)
        CustomWebhookNotificationBlock(
            name="tests",
            url=f"http://127.0.0.1:{self.server_port}/hook/{{{{token}}}}",
            json_data={"text": "{{subject}}\n{{body}}"},
            secrets={"token": "the-hooks-secret"},
        ).save(name := uuid4().hex)
        self.block = f"custom-webhook/{name}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
        self.server.messages += [message] * (self.server.status == 200)
        self.send_response(self.server.status)
        self.end_headers()


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Inbox() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def compute(tmp_path):
    return LocalMachine(work_dir=tmp_path / "work", max_jobs=1)


def retried(the_flow, state, **parameters):
    """As Retry in the UI."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run_id := state.state_details.flow_run_id, Scheduled(), force=True)
        return run_flow(the_flow, client.read_flow_run(run_id), parameters, return_type="state")


def test_a_finished_search_sends_its_best_value_and_a_link(inbox, compute, tmp_path):
    config = str(write_search(tmp_path))
    with temporary_settings({"ui_url": "http://127.0.0.1:4200"}):
        state = hpo(config=config, max_trials=1, compute=compute, notify=inbox.block, return_state=True)
    (message,) = inbox.messages
    assert message.splitlines()[0].endswith(" finished")
    assert f"{state.result().best.value:.6g}" in message
    assert message.endswith(f"\nhttp://127.0.0.1:4200/runs/flow-run/{state.state_details.flow_run_id}")


def test_each_is_sent_once_however_often_the_run_is_retried_and_text_stays_text(inbox, compute, tmp_path):
    script = f'test -e {tmp_path}/fixed || ! echo "$HUB_TOKEN <!channel> @everyone {{{{token}}}} [a](b) <b>"'
    work = Job(name="fit", command=["bash", "-c", script], env={"HUB_TOKEN": "hunter2-hunter2"})
    given = {"job": work, "compute": compute, "notify": inbox.block}
    state = retried(job, job(**given, return_state=True), **given)
    assert isinstance(state.result(raise_on_failure=False), JobFailed)
    (tmp_path / "fixed").touch()
    assert retried(job, retried(job, state, **given), **given).is_completed()
    failed, finished = inbox.messages
    assert re.match(r"run fit .* failed\nJobFailed: ", failed)
    assert re.match(r"run fit .* finished\nThe job is done", finished)
    assert "exited with status 1" in failed
    assert "*** <!channel> @everyone {{token}} [a](b) <b>" in failed.replace("\N{ZERO WIDTH SPACE}", "")
    assert not [at for at in ("<!", "@everyone", "{{", "](", "<b", "hunter2", "hooks-secret") if at in failed]


def test_a_stuck_run_says_why_once_and_a_failure_that_is_retried_says_nothing(inbox, compute, monkeypatch):
    monkeypatch.setattr(stuck, "_PENDING_SECONDS", 2.5)

    @flow(retries=1)
    @notifying
    def queued(notify):
        submit_job(Job(name="ahead", command=["sleep", "600"]), compute=compute)
        try:
            run_job(Job(name="behind", command=["true"]), compute=compute, timeout=4)
        except TimeoutError:
            if flow_run.run_count == 1:
                raise

    state = queued(inbox.block, return_state=True)
    cancel_run(state.state_details.flow_run_id, compute)
    assert [message.splitlines()[0].rpartition(" ")[2] for message in inbox.messages] == ["stuck", "finished"]
    assert "behind is pending: its queue is waiting for a job slot" in inbox.messages[0]


def test_a_notifier_that_fails_harms_no_run_and_shows_no_secret(inbox, compute, caplog):
    given = {"job": Job(name="fit", command=["true"]), "compute": compute, "notify": inbox.block}
    inbox.status = 500
    state = job(**given, return_state=True)
    assert state.is_completed()
    assert "Could not say that this run finished (500)" in caplog.text
    assert "hooks-secret" not in caplog.text
    inbox.status = 200
    retried(job, state, **given)
    assert len(inbox.messages) == 1


def test_a_block_that_goes_through_apprise_is_told_too(inbox, compute):
    MattermostWebhook(hostname="127.0.0.1", port=inbox.server_port, token="hook").save(name := uuid4().hex)
    job(Job(name="fit", command=["true"]), compute=compute, notify=f"mattermost-webhook/{name}")
    (message,) = inbox.messages
    assert re.match(r"run fit .* finished\s+The job is done", message)


@pytest.mark.parametrize(
    "name", ["typo", "slack-webhook/absent", "secret/plain", "no-such/kind", "https://x/hook-key"]
)
def test_a_wrong_block_is_refused_before_any_job(inbox, compute, tmp_path, name):
    Secret(value="x").save("plain", overwrite=True)
    with pytest.raises(InvalidInput, match="names no saved notification block") as refusal:
        job(Job(name="fit", command=["true"]), compute=compute, notify=name)
    assert "hook-key" not in str(refusal.value)
    assert not (tmp_path / "work/jobs").exists()


def test_a_run_that_comes_back_goes_on_though_its_block_was_deleted(inbox, compute, tmp_path, caplog):
    work = Job(name="fit", command=["test", "-e", tmp_path / "fixed"])
    given = {"job": work, "compute": compute, "notify": inbox.block}
    state = job(**given, return_state=True)
    CustomWebhookNotificationBlock.delete(inbox.block.partition("/")[2])
    (tmp_path / "fixed").touch()
    assert retried(job, state, **given).is_completed()
    assert "This run goes on, and sends nothing." in caplog.text


def test_a_detached_command_would_have_nobody_to_send_it():
    with pytest.raises(InvalidInput, match="searches attach"):
        hpo.fn(detach=True, notify="slack-webhook/lab")
