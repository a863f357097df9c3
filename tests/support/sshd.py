"""A real sshd on loopback, as the login node of a test cluster."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import eventually, free_port, running, skip_unless_required
from tests.support.slurm import SEARCH_PATH


class LoginNode:
    """`fields` are the block's fields that reach it. It cannot see into `worker_only`, if that is set."""

    def __init__(self, folder, cluster):
        self.folder = folder
        self.port = free_port()
        self._stack = ExitStack()
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        (folder / "home").mkdir()
        (folder / "home/.profile").write_text("echo 'Welcome! 2024 jobs ran today.'; printf 17\n")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
            f"SetEnv SLURM_CONF={cluster.conf} HOME={folder}/home GLOO_SOCKET_IFNAME=lo\n"
        )
        (folder / "ssh_config").write_text(
            f"Port {self.port}\nIdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\n"
        )
        self.fields = {"host": "127.0.0.1", "ssh_options": ["-F", str(folder / "ssh_config")]}
        can_hide = subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
        self.worker_only = folder / "worker-only" if can_hide else None

    def start(self):
        os.makedirs("/run/sshd", exist_ok=True)
        command = [shutil.which("sshd", path=SEARCH_PATH), "-D", "-e", "-f", self.folder / "sshd_config"]
        if self.worker_only:
            self.worker_only.mkdir(exist_ok=True)
            hide = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", hide, self.worker_only, *command]
        self._sshd = self._stack.enter_context(running(command, self.folder / "sshd.log"))
        eventually(self._listens)

    def drop_connections(self):
        for session in psutil.Process(self._sshd.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if session.name().startswith("sshd"):
                    session.kill()

    def stop(self):
        if self._sshd.poll() is None:
            # Paused first, or a client could log in again and keep a session that outlives the listener.
            listener = psutil.Process(self._sshd.pid)
            listener.suspend()
            eventually(lambda: listener.status() == psutil.STATUS_STOPPED)
            self.drop_connections()
            listener.kill()
        self._stack.close()

    def _listens(self):
        assert self._sshd.poll() is None, (self.folder / "sshd.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def login_node_of(cluster):
    if not all(shutil.which(program, path=SEARCH_PATH) for program in ("ssh", "sshd")):
        skip_unless_required(
            "REQUIRE_SLURM", "a real login node needs `apt-get install openssh-server openssh-client`"
        )
    with tempfile.TemporaryDirectory(prefix="sshd-") as folder:
        node = LoginNode(Path(folder), cluster)
        node.start()
        try:
            yield node
        finally:
            node.stop()


@pytest.fixture(scope="session")
def login_node(slurm):
    """Use as `SlurmCluster(work_dir=..., **login_node.fields)`."""
    with login_node_of(slurm) as node:
        yield node
