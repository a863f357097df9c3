"""The temporary server's process. It is run by its path, so that it imports nothing but Prefect's server."""

import os
import signal
import socket
import sys
import threading
import time

# Enough to finish a migration of the database, which is better not cut short.
_SECONDS_TO_END = 60


def _end_with_the_command() -> None:
    """The command holds the other end of our input, which the kernel closes however that process dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_END)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=True, final=True)
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # A thread of the database's would keep a server that has failed alive, and the command waiting for it.
    os._exit(1)
