"""The test cluster with the rules of a real site.

- A `job_submit.lua` renames every job, replaces its comment and prints a banner. `plugin` swaps its rules.
- Users see only their own jobs. Root sees all, so `AS_COLLEAGUE` runs a command as an ordinary user.
- Jobs of the partition `urgent` (all nodes) preempt the others, which get their `--signal` and are requeued.
- The partition `short` allows ten minutes and one node. `qos` makes a quality of service with limits.
- A prolog checks the node before each job, and `failing_prolog` makes it fail.
- n1 and n2 have 40G of the resource `gpumem`.
"""

import itertools
from contextlib import contextmanager

import pytest

from tests.support.processes import eventually
from tests.support.slurm import ACCOUNTS, Cluster, slurm_cluster

COLLEAGUE = "nobody"
AS_COLLEAGUE = ["setpriv", f"--reuid={COLLEAGUE}", "--regid=nogroup", "--clear-groups"]
HOUSE_RULES = """
job.name = "site-job"
job.comment = "checked by the site"
slurm.log_user("Welcome. 2024 jobs ran today; if yours is slow, try again tomorrow.")
"""

# Slurm notices a changed plug-in only by the second, so this one reads its rules at each call.
_PLUGIN = """
local function obey(file, job) return assert(loadfile("{folder}/" .. file))(job) or slurm.SUCCESS end
function slurm_job_submit(job) return obey("submit.lua", job) end
function slurm_job_modify(change) return obey("modify.lua", change) end
"""
_SETTINGS = {
    "JobSubmitPlugins": "lua",
    "PrivateData": "jobs,usage,users,accounts",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 100,
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "SlurmctldParameters": "preempt_send_user_signal",
}
_numbers = itertools.count(1)


class StrictCluster(Cluster):
    """A cluster whose rules a test can change while it runs."""

    @contextmanager
    def plugin(self, submit=HOUSE_RULES, modify=""):
        """Lua that is run on each `job` that is submitted or changed. It refuses by returning an error."""
        self._set_rules(submit, modify)
        try:
            yield
        finally:
            self._set_rules(HOUSE_RULES, "")

    def qos(self, **limits):
        """The name of a new quality of service, such as `qos(MaxSubmitJobsPerUser=5)`."""
        name = f"qos{next(_numbers)}"
        self.run("sacctmgr", "-i", "add", "qos", name, *(f"{key}={value}" for key, value in limits.items()))
        self.run("sacctmgr", "-i", "modify", "user", "root", "set", f"qos+={name}")
        eventually(lambda: self._takes(f"--qos={name}"))
        return name

    def account(self, parent="root", **limits):
        """The name of a new account, in which root has limits such as `MaxSubmitJobs=5`."""
        name = f"account{next(_numbers)}"
        self.run("sacctmgr", "-i", "add", "account", name, f"parent={parent}")
        settings = (f"{key}={value}" for key, value in limits.items())
        self.run("sacctmgr", "-i", "add", "user", "root", f"account={name}", *settings)
        eventually(lambda: self._takes(f"--account={name}"))
        return name

    def department(self, **limits):
        """The name of a new account, two levels below one that has limits such as `GrpTRES="cpu=1"`."""
        name = f"department{next(_numbers)}"
        self.run("sacctmgr", "-i", "add", "account", name, *(f"{k}={v}" for k, v in limits.items()))
        return self.account(self.account(name))

    def preempt(self, node):
        """Take a node for a moment from the jobs that run there, and return the id of the job that does."""
        whole_node = [f"--nodelist={node}", "--cpus-per-task=8", "--output=/dev/null"]
        return self.run("sbatch", "--parsable", "--partition=urgent", *whole_node, "--wrap=true").strip()

    @contextmanager
    def failing_prolog(self, node):
        """Slurm drains the node at its next job, and holds that job as "launch failed requeued held"."""
        (self.folder / f"broken-{node}").touch()
        try:
            yield
        finally:
            (self.folder / f"broken-{node}").unlink()
            self.run("scontrol", "update", f"node={node}", "state=RESUME", check=False)

    def _takes(self, option):
        return "Invalid" not in self.run("sh", "-c", f"sbatch --test-only {option} --wrap=true 2>&1 || true")

    def _set_rules(self, submit, modify):
        for name, rules in (("submit.lua", submit), ("modify.lua", modify)):
            (self.folder / "draft.lua").write_text(f"local job = ...\n{rules}\n")
            (self.folder / "draft.lua").replace(self.folder / name)

    def _configure(self, *arguments):
        super()._configure(*arguments)
        self.folder.chmod(0o755)
        (self.folder / "job_submit.lua").write_text(_PLUGIN.format(folder=self.folder))
        self._set_rules(HOUSE_RULES, "")
        (self.folder / "prolog").write_text(f"#!/bin/sh\n[ ! -e {self.folder}/broken-$SLURMD_NODENAME ]\n")
        (self.folder / "prolog").chmod(0o755)
        with self.conf.open("a") as conf:
            conf.write(f"Prolog={self.folder}/prolog\n")
            conf.write("PartitionName=urgent Nodes=n[1-3] PriorityTier=9 PreemptMode=OFF\n")
            conf.write("PartitionName=short Nodes=n[1-3] MaxTime=10 MaxNodes=1\n")

    def _start_accounting(self, port):
        super()._start_accounting(port)
        self.run("sacctmgr", "--immediate", "add", "user", COLLEAGUE, f"account={ACCOUNTS}")

    def _shared_settings(self):
        return {**super()._shared_settings(), "PrivateData": _SETTINGS["PrivateData"]}


def strict_cluster(**settings):
    """As `slurm_cluster`."""
    return slurm_cluster(**{"kind": StrictCluster, "gres": {"gpumem": "40G"}, **_SETTINGS, **settings})


@pytest.fixture(scope="session")
def strict_site():
    with strict_cluster() as cluster:
        yield cluster


@pytest.fixture
def strict(strict_site, monkeypatch):
    """The session's strict cluster, which SLURM_CONF names for this test. It is left with an empty queue."""
    monkeypatch.setenv("SLURM_CONF", str(strict_site.conf))
    yield strict_site
    strict_site._cancel_jobs()
