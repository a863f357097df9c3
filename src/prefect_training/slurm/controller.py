"""What all back ends of a process share about one Slurm installation."""

import os

from prefect_training.slurm.client import Client
from prefect_training.slurm.poller import Poller
from prefect_training.slurm.ssh import Connection


class Controller:
    """A client, and one poller for each cluster behind it."""

    def __init__(self, connection: Connection | None) -> None:
        self.client = Client(connection)
        self._pollers: dict[str, Poller] = {}

    def poller(self, cluster: str) -> Poller:
        return self._pollers.get(cluster) or self._pollers.setdefault(cluster, Poller(self.client, cluster))

    def expect_news(self) -> None:
        for poller in list(self._pollers.values()):
            poller.expect_news()


_controllers: dict[object, Controller] = {}


def controller_behind(connection: Connection | None) -> Controller:
    return _controllers.setdefault(connection or os.environ.get("SLURM_CONF"), Controller(connection))
