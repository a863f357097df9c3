"""A real Prefect server on loopback."""

import os
from contextlib import contextmanager

import httpx

from tests.support.processes import BIN, eventually, running


@contextmanager
def prefect_server_on(port, home):
    def healthy():
        assert server.poll() is None, (home / "server.log").read_text()
        try:
            return httpx.get(f"http://127.0.0.1:{port}/api/health").is_success
        except httpx.TransportError:
            return False

    url = f"http://127.0.0.1:{port}/api"
    command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    env = {**os.environ, "PREFECT_HOME": str(home), "PREFECT_API_URL": url}
    with running(command, home / "server.log", env=env) as server:
        eventually(healthy, timeout=300)
        yield url
