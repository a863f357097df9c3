"""Links the launchers of a job's nodes, so that all learn of a failure at once and end with one status.

They meet on the master port, which the first node then frees for torch. It relays all messages.
"""

from __future__ import annotations

import json
import socket
import time
from contextlib import suppress
from typing import Any

from prefect_training.world.model import RendezvousError, World
from prefect_training.world.network import rendezvous_advice

GREETING_SECONDS = 10


class Link:
    """JSON messages, one a line, to and from the launcher of another node."""

    def __init__(self, connection: socket.socket, node: int = 0) -> None:
        self.connection = connection
        self.node = node
        self._pending = b""

    def send(self, message: Any) -> None:
        with suppress(OSError):  # The next read tells of a link that has gone.
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """The messages that one read completes, or None once the other side has gone."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError:
            return None
        *lines, self._pending = (self._pending + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None

    def greeting(self, timeout: float) -> Any:
        """Read one message and no further, since what follows must still wake a selector."""
        self.connection.settimeout(max(timeout, 0.01))
        with self.connection.makefile("rb", buffering=0) as stream:
            line = stream.readline(1 << 20)
        self.connection.settimeout(None)
        return json.loads(line)


def meet(node: World, processes: int, job: str, timeout: float) -> tuple[list[int], list[Link]]:
    """Wait for every node. Returns the number of ranks on each, and this node's links."""
    deadline = time.monotonic() + timeout
    try:
        return (_gather if node.node_rank == 0 else _join)(node, processes, job, deadline)
    except (OSError, ValueError) as error:
        raise RendezvousError(
            f"Node {node.node_rank} of {node.nodes} ({node.host}) could not meet the others at "
            f"{node.master_addr}:{node.master_port} (waiting up to {timeout:g} s): {error}.\n"
            f"{rendezvous_advice(node)}"
        ) from None


def _gather(node: World, processes: int, job: str, deadline: float) -> tuple[list[int], list[Link]]:
    counts, links = {0: processes}, []
    with _listen(node) as server:
        while len(counts) < node.nodes:
            server.settimeout(max(deadline - time.monotonic(), 0.01))
            try:
                link = Link(server.accept()[0])
            except socket.timeout:
                absent = [
                    node.hosts[n] if node.hosts else str(n) for n in range(node.nodes) if n not in counts
                ]
                raise TimeoutError(f"node {', '.join(absent)} did not arrive") from None
            with suppress(OSError, ValueError, TypeError):
                their_job, link.node, count = link.greeting(GREETING_SECONDS)
                if their_job == job and link.node in range(node.nodes) and link.node not in counts:
                    counts[link.node] = int(count)
                    links.append(link)
                    continue
            link.connection.close()  # A port scanner, or another job.
    layout = [counts[n] for n in range(node.nodes)]
    for link in links:
        link.send(layout)
    return layout, links


def _listen(node: World) -> socket.socket:
    if node.master_addr.startswith("127."):  # Not localhost, which Kubeflow says to the first node alone.
        return socket.create_server((node.master_addr, node.master_port), backlog=node.nodes)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", node.master_port), family=family, dualstack_ipv6=both, backlog=node.nodes
    )


def _join(node: World, processes: int, job: str, deadline: float) -> tuple[list[int], list[Link]]:
    while True:
        try:
            link = Link(socket.create_connection((node.master_addr, node.master_port), GREETING_SECONDS))
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    link.send([job, node.node_rank, processes])
    try:
        return link.greeting(deadline - time.monotonic()), [link]
    except ValueError:
        raise ConnectionError("the first node gave up, or the port belongs to something else") from None
