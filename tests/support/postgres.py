"""A real PostgreSQL on loopback, from Debian's package."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import eventually, free_port, running, skip_unless_required

# PostgreSQL refuses to run as root.
USER = "postgres"


def find_programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found or os.geteuid() != 0:
        skip_unless_required(
            "REQUIRE_POSTGRES", "a real PostgreSQL needs root, after `apt-get install postgresql`"
        )
    return found[-1].parent


@contextmanager
def postgres(log):
    """Yields the URL of an empty database, as a Prefect server takes it."""
    programs, port = find_programs(), free_port()
    address = ["-h", "127.0.0.1", "-p", str(port)]

    def is_ready():
        assert server.poll() is None, log.read_text()
        return subprocess.run([programs / "pg_isready", "--quiet", *address], check=False).returncode == 0

    # Other users cannot enter pytest's own folders.
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        shutil.chown(folder, USER)
        as_user = {"user": USER, "cwd": folder}
        create = [programs / "initdb", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync", folder]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **as_user)
        start = [programs / "postgres", "-D", folder, "-k", "", "-c", "fsync=off", *address]
        with running(start, log, **as_user) as server:
            eventually(is_ready, interval=0.2)
            try:
                yield f"postgresql+asyncpg://{USER}@127.0.0.1:{port}/postgres"
            finally:
                # On SIGTERM it would wait for its clients to leave.
                server.send_signal(signal.SIGINT)
