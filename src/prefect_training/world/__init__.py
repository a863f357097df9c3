"""Where this process stands among the ranks of a training job, whichever launcher started it.

This package runs inside jobs. It needs Python 3.9 and the standard library; only `init` imports torch.
"""

from prefect_training.world.detection import detect
from prefect_training.world.group import ActiveWorld, init
from prefect_training.world.model import RendezvousError, World, WorldError

__all__ = ["ActiveWorld", "RendezvousError", "World", "WorldError", "detect", "init"]
