"""A real Slurm cluster on loopback, which keeps all its state in one temporary folder.

Nodes n1 and n2 have two placeholder GPUs each and n3 has none. The partitions are cpu (the default, all
nodes), gpu-single (n1) and gpu-multi (n1, n2). With accounting, the accounts are cpu-acct and gpu-acct.
`tests/support/strict_slurm.py` adds the rules of a real site.
"""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.processes import eventually, free_port, running, skip_unless_required

GPUS = {"n1": 2, "n2": 2, "n3": 0}
ACCOUNTS = "cpu-acct,gpu-acct"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])


class Cluster:
    """`conf` is the value for SLURM_CONF, and `daemons` maps names such as slurmctld to their processes."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.conf = folder / "slurm.conf"
        self.daemons = {}
        self._stack = stack

    @property
    def env(self):
        return {**os.environ, "SLURM_CONF": str(self.conf)}

    def run(self, *command, check=True, timeout=300, **options):
        """Run a Slurm client against this cluster and return its standard output."""
        options = {"env": self.env, "cwd": self.folder, **options}
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options
        )
        assert not check or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    @contextmanager
    def without_controller(self):
        self.daemons["slurmctld"].terminate()
        self.daemons["slurmctld"].wait()
        try:
            yield
        finally:
            self._start("slurmctld", "slurmctld", "-D")
            self._stack.callback(self._cancel_jobs)

    def fail_node(self, node):
        """Take a node down under its jobs, and bring it back."""
        self.run("scontrol", "update", f"node={node}", "state=DOWN", "reason=test")
        self.run("scontrol", "update", f"node={node}", "state=RESUME", check=False)  # It may be back already.
        self._wait_until(lambda: "*" not in self.run("sinfo", "--noheader", f"--nodes={node}", "--format=%t"))

    def hurry_requeued(self, job_id):
        """Skip the two minutes that a requeued job waits. A node refuses a job in the second of its kill."""
        eventually(lambda: self.run("squeue", "-hj", job_id, "-o", "%T").strip() == "PENDING")
        time.sleep(2)
        self.run("scontrol", "update", f"job={job_id}", "StartTime=now")

    def _start(self, name, program, *arguments):
        command = [shutil.which(program, path=SEARCH_PATH), *arguments]
        log = self.folder / f"{name}.log"
        self.daemons[name] = self._stack.enter_context(running(command, log, env=self.env, cwd=self.folder))

    def _wait_until(self, condition):
        def ready():
            for name, daemon in self.daemons.items():
                assert daemon.poll() is None, f"{name} ended:\n{(self.folder / f'{name}.log').read_text()}"
            return condition()

        eventually(ready)

    def _start_munge(self):
        key, endpoint = self.folder / "munge.key", self.folder / "munge.sock"
        key.touch(mode=0o600)
        key.write_bytes(os.urandom(256))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munged", "munged", "--foreground", "--force", f"--socket={endpoint}", *files)
        self._wait_until(endpoint.exists)

    def _start_database(self):
        port, setup = free_port(), self.folder / "setup.sql"
        setup.write_text("GRANT ALL ON slurm_acct_db.* TO tests@localhost IDENTIFIED BY 'tests';\n")
        storage = ["--no-defaults", "--user=root", f"--datadir={self.folder}/db", "--innodb-log-file-size=8M"]
        # A starting server deletes the temporary tables that it finds, other servers' too.
        storage.append(f"--tmpdir={self.folder}")
        self.run("mariadb-install-db", *storage, "--skip-test-db")
        endpoints = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={self.folder}/db.sock"]
        self._start("mariadbd", "mariadbd", *storage, *endpoints, f"--init-file={setup}")
        ping = ["mariadb-admin", "--no-defaults", f"--socket={self.folder}/db.sock", "ping"]
        self._wait_until(lambda: "alive" in self.run(*ping, check=False))
        return port

    def _start_accounting(self, port):
        settings = {
            **self._shared_settings(),
            "CommunicationParameters": "NoInAddrAny",
            "DbdAddr": "127.0.0.1",
            "DbdHost": "localhost",
            "DbdPort": port,
            "PidFile": self.folder / "slurmdbd.pid",
            "StorageHost": "127.0.0.1",
            "StoragePass": "tests",
            "StoragePort": self._start_database(),
            "StorageType": "accounting_storage/mysql",
            "StorageUser": "tests",
        }
        conf = self.folder / "slurmdbd.conf"
        conf.touch(mode=0o600)
        conf.write_text(as_lines(settings))
        self._start("slurmdbd", "slurmdbd", "-D")
        self._wait_until(lambda: "Cluster" in self.run("sacctmgr", "list", "cluster", check=False))
        self.run("sacctmgr", "--immediate", "add", "cluster", "sandbox")
        self.run("sacctmgr", "--immediate", "add", "account", ACCOUNTS)
        self.run("sacctmgr", "--immediate", "add", "user", "root", f"account={ACCOUNTS}")

    def _shared_settings(self):
        return {"AuthInfo": f"socket={self.folder}/munge.sock", "SlurmUser": "root"}

    def _configure(self, accounting_port, min_job_age, shards, gpu_types, gres, more_settings):
        host = socket.gethostname().partition(".")[0]
        settings = {
            **self._shared_settings(),
            "ClusterName": "sandbox",
            # Rendezvous ports derive from job ids, so clusters that share this machine must not share ids.
            "FirstJobId": 1 + secrets.randbelow(1_000_000),
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmctldPidFile": self.folder / "slurmctld.pid",
            "SlurmdPidFile": self.folder / "slurmd-%n.pid",
            "SlurmdSpoolDir": self.folder / "spool-%n",
            "StateSaveLocation": self.folder / "state",
            # No cgroups, mail or MPI, and the nodes may claim more than this machine has.
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MailProg": "/bin/true",
            "MpiDefault": "none",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            # Jobs share nodes, and start and stop without delay.
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,bf_interval=2",
            "KillWait": 2,
            "GresTypes": ",".join(["gpu", *["shard"] * bool(shards), *gres]),
            "MaxArraySize": 10001,
            "MaxJobCount": 50000,
            "MinJobAge": min_job_age,
            **more_settings,
        }
        if accounting_port:
            settings |= {
                "AccountingStorageEnforce": "associations,limits,qos",
                "AccountingStorageHost": "127.0.0.1",
                "AccountingStoragePass": self.folder / "munge.sock",
                "AccountingStoragePort": accounting_port,
                "AccountingStorageTRES": "gres/gpu",
                "AccountingStorageType": "accounting_storage/slurmdbd",
            }
        lines, devices = [], []
        for node, gpus in GPUS.items():
            address = f"NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}"
            kind, shared = gpu_types.get(node), shards.get(node, 0) * gpus
            has = f" Gres=gpu:{f'{kind}:' if kind else ''}{gpus}" + f",shard:{shared}" * bool(shared)
            has += "".join(f",{name}:{count}" for name, count in gres.items())
            lines.append(f"NodeName={node} {address} CPUs=8 RealMemory=8000" + has * bool(gpus))
            for _ in range(gpus):
                device = self.folder / f"gpu{len(devices)}"
                device.symlink_to(os.devnull)
                devices.append(f"NodeName={node} Name=gpu{f' Type={kind}' if kind else ''} File={device}\n")
            if shared:
                devices.append(f"NodeName={node} Name=shard Count={shared}\n")
            if gpus:
                devices += [f"NodeName={node} Name={n} Count={c} Flags=CountOnly\n" for n, c in gres.items()]
        lines += [
            "PartitionName=cpu Nodes=n[1-3] Default=YES",
            "PartitionName=gpu-single Nodes=n1",
            "PartitionName=gpu-multi Nodes=n[1-2]",
        ]
        self.conf.write_text(as_lines(settings) + "\n".join(lines) + "\n")
        (self.folder / "gres.conf").write_text("".join(devices))

    def _idle_nodes(self):
        return set(
            self.run("sinfo", "--noheader", "--Node", "--states=idle", "--format=%N", check=False).split()
        )

    def _cancel_jobs(self):
        """Job steps outlive the daemons, so they must end first."""
        if self.daemons["slurmctld"].poll() is not None:
            return
        with suppress(AssertionError, subprocess.TimeoutExpired):
            self.run("scancel", "--user=root", timeout=15)
            eventually(lambda: not self.run("squeue", "--noheader", timeout=15), timeout=60)


def as_lines(settings):
    return "".join(f"{name}={value}\n" for name, value in settings.items())


def require_slurm(accounting):
    needed = PROGRAMS + ACCOUNTING_PROGRAMS * accounting
    lacking = [program for program in needed if not shutil.which(program, path=SEARCH_PATH)]
    lacking += ["root"] * (os.geteuid() != 0)
    if lacking:
        skip_unless_required(
            "REQUIRE_SLURM",
            f"a real Slurm needs {', '.join(lacking)}: run as root, after "
            "`apt-get install slurm-wlm slurmdbd munge mariadb-server`",
        )


@contextmanager
def slurm_cluster(
    *, accounting=True, min_job_age=300, shards=None, gpu_types=None, gres=None, kind=Cluster, **settings
):
    """Run a cluster for the length of the block. It forgets a finished job after `min_job_age` seconds, and
    `settings` go into its slurm.conf. `shards` (of each GPU) and `gpu_types` are by node, and `gres` counts
    other resources of each node with GPUs."""
    require_slurm(accounting)
    with ExitStack() as stack:
        # pytest's own folders are too deep for the path of a Unix socket.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True))
        cluster = kind(Path(folder), stack)
        accounting_port = free_port() if accounting else None
        cluster._configure(accounting_port, min_job_age, shards or {}, gpu_types or {}, gres or {}, settings)
        cluster._start_munge()
        if accounting:
            cluster._start_accounting(accounting_port)
        cluster._start("slurmctld", "slurmctld", "-D")
        for node in GPUS:
            cluster._start(f"slurmd-{node}", "slurmd", "-D", "-N", node)
        cluster._wait_until(lambda: cluster._idle_nodes() == set(GPUS))
        stack.callback(cluster._cancel_jobs)
        yield cluster


@pytest.fixture(scope="session")
def slurm():
    """The session's cluster, with accounting. SLURM_CONF names it, for this process and its children."""
    with slurm_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(cluster.conf))
        yield cluster
