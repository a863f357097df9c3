"""A launcher that is started before its batch is known, so that a series of jobs does not wait for Python."""

import socket
import subprocess
import sys
import weakref
from contextlib import suppress

_LAUNCH = "import sys; sys.path[:] = sys.argv[1:]; import prefect_training.local.launcher as it; it.main()"


class Standby:
    """It ends by itself when this object or this process is gone."""

    def __init__(self, package_folder: str) -> None:
        self._line, its_end = socket.socketpair()
        with its_end:
            self._process = subprocess.Popen(
                # From the staged copy, which an upgrade cannot change under a long queue.
                [sys.executable, "-S", "-c", _LAUNCH, package_folder, *filter(None, sys.path)],
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self._end = weakref.finalize(self, _hang_up, self._line, self._process)

    @property
    def is_waiting(self) -> bool:
        return self._process.poll() is None

    def launch(self, batch_descriptor: int) -> str | None:
        """Hand over the open batch file. Returns the launcher's last words if it failed."""
        with suppress(OSError):
            socket.send_fds(self._line, [b"."], [batch_descriptor])
        complaint = self._end() or b""
        return (
            complaint.decode(errors="replace").rstrip().rpartition("\n")[2]
            if self._process.returncode
            else None
        )


def _hang_up(line: socket.socket, process: subprocess.Popen[bytes]) -> bytes:
    with line, suppress(OSError):
        # Closing is not enough where a forked process holds a copy.
        line.shutdown(socket.SHUT_WR)
    return process.communicate()[1]
