"""A command's own Prefect server, for when none is set.

Prefect would start one too, but that one sends telemetry, outlives a killed command, and is only begun
after the command has imported the whole server itself.
"""

import atexit
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings, temporary_settings

from prefect_training.blocks.choice import load_compute
from prefect_training.blocks.compute import Compute
from prefect_training.errors import TrainingError

_SECONDS_TO_STOP = 10


def needs_temporary_server() -> bool:
    settings = get_current_settings()
    return not settings.api.url and settings.server.ephemeral.enabled


@contextmanager
def temporary_server(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Does nothing if a server is set. `meanwhile` is called while the temporary one starts."""
    if not needs_temporary_server():
        yield
        return
    settings = get_current_settings()
    log = settings.home / "training" / "temporary-server.log"
    url = _start(log)
    meanwhile()
    try:
        patience = settings.server.ephemeral.startup_timeout_seconds
        httpx.get(f"{url}/health", timeout=patience, trust_env=False).raise_for_status()
    except httpx.HTTPError:
        _start.cache_clear()
        raise TrainingError(
            f"Prefect's temporary server did not start. See the end of {log}, "
            "or set PREFECT_API_URL to use another server."
        ) from None
    # It has no UI for a run to link to.
    with temporary_settings({"api.url": url, "ui_url": ""}):
        yield


@cache
def _start(log: Path) -> str:
    """It serves until this process exits, which is when Prefect sends its last logs and events."""
    log.parent.mkdir(parents=True, exist_ok=True)
    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    no_telemetry = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
    # Listening before the server does: no other process can take the port, and a request simply waits.
    with socket.create_server(("127.0.0.1", 0)) as listener, open(log, "ab") as output:
        server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("server_process.py"), str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            env=os.environ | settings | no_telemetry,
            # After Ctrl-C it must still be there to hear how the run ended.
            start_new_session=True,
        )
        atexit.register(_stop, server)
        return f"http://127.0.0.1:{listener.getsockname()[1]}/api"


def _stop(server: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        server.communicate(timeout=_SECONDS_TO_STOP)


def read_compute(choice: str | None, field: str = "compute") -> Compute:
    """As `load_compute`, but it starts no server."""
    if not needs_temporary_server():
        return load_compute(choice, field=field)
    # Prefect would start one just to tell it that a block was loaded. With a key and no URL, it tells nobody.
    with temporary_settings({"api.key": "unused"}):
        return load_compute(choice, _Database(), field=field)


class _Database:
    """Stands in for a client, and reads a saved block where the temporary server would."""

    async def read_block_document_by_name(self, name: str, block_type_slug: str) -> BlockDocument:
        from prefect.server.database import provide_database_interface
        from prefect.server.models.block_documents import read_block_document_by_name
        from sqlalchemy.exc import DBAPIError

        database = provide_database_interface()

        async def read() -> Any:
            async with database.session_context() as session:
                return await read_block_document_by_name(session, name, block_type_slug, include_secrets=True)

        try:
            found = await read()
        except DBAPIError:
            # It is new, or an older Prefect's.
            await database.create_db()
            found = await read()
        finally:
            await (await database.engine()).dispose()
        if found is None:
            raise ObjectNotFound(LookupError(name))
        return BlockDocument.model_validate(found.model_dump(mode="json", context={"include_secrets": True}))
