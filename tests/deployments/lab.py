"""A Prefect server of its own, with a process worker and `serve`, any of which a test may stop or kill."""

import os
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.events.worker import EventsWorker
from prefect.settings import temporary_settings
from prefect.states import AwaitingRetry, Cancelling

from prefect_training import cli
from tests.deployments.scene import PATIENCE
from tests.support.prefect_server import prefect_server_on
from tests.support.processes import BIN, REPOSITORY, eventually, free_port, running

RETRIES = 2
SLURM = "slurm-cluster/lab"


class Lab:
    def __init__(self, folder, env):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir()
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/api"
        self.client = SyncPrefectClient(self.url)
        self.env = {
            **env,
            "PREFECT_HOME": str(self.home),
            "PREFECT_API_URL": self.url,
            "PREFECT_WORKER_QUERY_SECONDS": "2",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",
            "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "11",
            "PYTHONPATH": str(REPOSITORY),
        }
        self.processes = {}
        self._stacks = {}

    def start(self, name, *options):
        stack = self._stacks[name] = ExitStack()
        if name == "server":
            with self._environment():
                stack.enter_context(prefect_server_on(self._port, self.home))
            return
        command = {
            "worker": [BIN / "prefect", "worker", "start", "--pool", "training", "--name", "lab"],
            "serve": [BIN / "prefect-training", "serve"],
        }[name]
        (self.folder / name).mkdir(exist_ok=True)
        self.processes[name] = stack.enter_context(
            running([*command, *options], self.folder / f"{name}.log", env=self.env, cwd=self.folder / name)
        )

    def stop(self, name):
        """With SIGTERM."""
        self._stacks.pop(name, ExitStack()).close()

    def kill(self, name):
        """SIGKILL for the program and its flow processes."""
        program = psutil.Process(self.processes[name].pid)
        for process in (program, *program.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.stop(name)

    def processes_of(self, run):
        """Those that the worker or `serve` has for the run."""
        found = []
        for program in self.processes.values():
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(program.pid).children():
                    with suppress(psutil.Error):
                        if process.environ().get("PREFECT__FLOW_RUN_ID", "").replace("-", "") == run.id.hex:
                            found.append(process)
        return found

    @contextmanager
    def _environment(self):
        before = os.environ.copy()
        os.environ.update(self.env)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)

    @contextmanager
    def connected(self):
        # A process has one events worker, which keeps to the server that it first saw.
        EventsWorker.drain_all(at_exit=False)
        try:
            with temporary_settings({"api.url": self.url}):
                yield
        finally:
            EventsWorker.drain_all(at_exit=False)

    def command(self, *arguments):
        with self.connected():
            cli.main(list(map(str, arguments)))

    def deployment(self, name):
        return self.client.read_deployment_by_name(name)

    def run(self, name, **parameters):
        created = self.client.create_flow_run_from_deployment(self.deployment(name).id, parameters=parameters)
        return Run(self, created.id)

    def find(self, **conditions):
        found = self.client.read_flow_runs(flow_run_filter=FlowRunFilter(**conditions))
        return [Run(self, flow_run.id) for flow_run in found]

    def ad_hoc(self, scene, flow):
        """Runs a sample flow from a shell, for the length of the block."""
        command = [sys.executable, "-m", "tests.deployments.sample_flows", flow, scene.folder]
        return running(command, scene.folder / "log", env=self.env, cwd=scene.folder)


class Run:
    def __init__(self, lab, run_id):
        self.id = run_id
        self._client = lab.client

    def read(self):
        return self._client.read_flow_run(self.id)

    def set(self, state):
        self._client.set_flow_run_state(self.id, state)

    def cancel(self):
        self.set(Cancelling())

    def retry(self):
        self.set(AwaitingRetry(scheduled_time=self.read().created))

    def states(self):
        return [state.name for state in self._client.read_flow_run_states(self.id)]

    def log(self):
        lines = self._client.read_logs(LogFilter(flow_run_id={"any_": [self.id]}))
        return "\n".join(line.message for line in lines)

    def reaches(self, name, run_count=None):
        def reached():
            now = self.read()
            assert now.state_name == name or now.state_name not in ("Failed", "Completed"), self.log()
            return now.state_name == name and run_count in (None, now.run_count) and now

        return eventually(reached, PATIENCE, interval=0.5)

    def has_suspended(self, times=1):
        def suspended():
            now = self.read()
            assert now.state_name not in ("Failed", "Completed"), self.log()
            return self.states().count("Suspended") >= times

        eventually(suspended, PATIENCE, interval=0.5)

    def is_attached(self, times=1):
        """Waits until the run has said, in this many executions, that its job is running."""
        eventually(lambda: self.log().count(") is running") >= times, PATIENCE, interval=1)
