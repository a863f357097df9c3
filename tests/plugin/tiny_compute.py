"""The block of another package, which counts as installed when this folder is on the path."""

from tiny_backend import TinyBackend

from prefect_training.blocks.compute import ShellCompute
from prefect_training.jobs.disk import DiskFiles


class Tiny(ShellCompute):
    """Runs each job at once, in a shell of its own."""

    _block_type_slug = "tiny"

    folder: str

    def backend(self):
        return TinyBackend(DiskFiles(self.folder), self.python, self.setup)
