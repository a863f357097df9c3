"""Joins the ranks into torch.distributed's default process group."""

# torch.distributed does not declare the stores that it exports.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from prefect_training.errors import TrainingError
from prefect_training.world import mpi
from prefect_training.world.detection import detect
from prefect_training.world.model import RendezvousError, World, WorldError, host_name
from prefect_training.world.network import interface_variables, reachable, rendezvous_advice

if TYPE_CHECKING:
    import torch
    from torch._C._distributed_c10d import Store

T = TypeVar("T")

RENDEZVOUS_SECONDS = 900.0
# These can give each rank GPUs of its own. Under the others, a node's ranks all see the same ones.
BINDING_LAUNCHERS = ("slurm", *mpi.LAUNCHERS)
# One for each block so far. They stay open, as a quick rank reaches the next block before rank 0 leaves this.
_STORES: list[Store] = []


class PeerFailed(TrainingError):
    """Another rank failed, and has the traceback."""


class ActiveWorld(World):
    """A World whose ranks have met, with this rank's device."""

    device: torch.device
    backend: str
    _store: Store
    _steps = 0

    def once_per_node(self, step: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `step` on each node's first rank, while the others wait for as long as it takes.

        Every rank must make this call. Each gets the result of its node, which must be picklable.
        If the step fails on any node, the call raises on all ranks.
        """
        import pickle

        import torch.distributed as dist

        if self.size == 1:
            return step(*args, **kwargs)
        # The store has no time limit to outlast, as a collective has.
        self._steps += 1
        store = dist.PrefixStore(f"once-{self._steps}", self._store)
        if self.local_rank == 0:
            try:
                result = step(*args, **kwargs)
                store.set(f"node-{self.node_rank}", pickle.dumps(result).hex())
            except BaseException as error:
                store.set("failure", f"rank {self.rank} on {self.host}: {error!r}")
                raise
        while not store.check([f"node-{node}" for node in range(self.nodes)]):
            if store.check(["failure"]):
                raise PeerFailed(f"A once-per-node step failed in {store.get('failure').decode()}")
            time.sleep(0.1)
        if self.local_rank != 0:
            result = pickle.loads(bytes.fromhex(store.get(f"node-{self.node_rank}").decode()))
        dist.barrier()  # Rank 0 serves the store, so it may not leave before all have read.
        return result


def choose(world: World, gpus: int, backend: str | None = None, device: str | None = None) -> tuple[str, str]:
    """The backend and device of a rank that sees `gpus` GPUs, unless the caller has named them."""
    if device in (None, "cuda") and gpus:
        if world.local_size > gpus and world.launcher not in BINDING_LAUNCHERS and backend != "gloo":
            raise WorldError(
                f"{world.local_size} ranks on {world.host} see {gpus} GPU(s), and nccl needs one for each. "
                "Start fewer ranks, ask for more GPUs, or share them with world.init(backend='gloo')."
            )
        device = f"cuda:{world.local_rank % gpus}"
    device = device or "cpu"
    on_gpu = device.startswith("cuda")
    if (on_gpu and not gpus) or (not on_gpu and backend in ("nccl", "smddp")):
        raise WorldError(
            f"{backend or device} needs a GPU, but rank {world.rank} on {world.host} has none to use. "
            "Ask for GPUs, and check CUDA_VISIBLE_DEVICES and that torch was built for CUDA."
        )
    return backend or ("gloo" if not on_gpu else "smddp" if world.smddp else "nccl"), device


@contextmanager
def init(
    backend: str | None = None, *, device: str | None = None, timeout: float = RENDEZVOUS_SECONDS
) -> Iterator[ActiveWorld]:
    """Set up torch.distributed for the length of the block, even for a lone process.

    `timeout` is how many seconds to wait for the other ranks to arrive.

        with world.init() as w:
            model = DistributedDataParallel(Net().to(w.device))
    """
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        raise WorldError(
            "torch.distributed is already set up. Drop either world.init() or init_process_group()."
        )
    world = reachable(detect())
    backend, device = choose(
        world, torch.cuda.device_count() if torch.cuda.is_available() else 0, backend, device
    )
    if backend == "smddp":
        _register_smddp()
    if device.startswith("cuda"):
        torch.cuda.set_device(device)

    with _exported({**world.variables(), **interface_variables(world)}):
        store = _meet(world, timeout)
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        _STORES.append(store)
        own_store = dist.PrefixStore(f"world-{restart}-{len(_STORES)}", store)
        if world.launcher in mpi.LAUNCHERS and world.nodes > 1:
            world = _with_counted_nodes(world, own_store)
            os.environ.update(world.variables())
        active = ActiveWorld(*world)
        active.device, active.backend, active._store = torch.device(device), backend, own_store
        group_store = dist.PrefixStore("group", own_store)
        dist.init_process_group(backend, store=group_store, rank=world.rank, world_size=world.size)
        can_close = True
        try:
            yield active
        except Exception:
            # Closing a GPU group waits for the other ranks, which are waiting for this one.
            can_close = backend == "gloo" or world.size == 1
            raise
        finally:
            if can_close and dist.is_initialized():
                dist.destroy_process_group()


def _meet(world: World, timeout: float) -> Store:
    from datetime import timedelta

    import torch.distributed as dist

    store: Store = dist.HashStore()
    if world.size == 1:
        return store
    try:
        store, _, _ = next(
            dist.rendezvous("env://", world.rank, world.size, timeout=timedelta(seconds=timeout))
        )
    except (RuntimeError, OSError) as error:
        raise RendezvousError(
            f"Rank {world.rank} of {world.size} on {world.host} could not meet the others at "
            f"{world.master_addr}:{world.master_port} (waiting up to {timeout:g} s): "
            f"{str(error).partition(chr(10))[0]}\n{rendezvous_advice(world)}"
        ) from None
    return store


def _with_counted_nodes(world: World, store: Store) -> World:
    store.set(f"host-{world.rank}", host_name())
    if world.is_main:
        names = (store.get(f"host-{rank}").decode() for rank in range(world.size))
        store.set("hosts", " ".join(dict.fromkeys(names)))
    hosts = tuple(store.get("hosts").decode().split())
    if len(hosts) == 1:
        return world  # Containers that share one name cannot be told apart.
    return world._replace(hosts=hosts, nodes=len(hosts), node_rank=hosts.index(host_name()))


def _register_smddp() -> None:
    from importlib import import_module

    try:
        import_module("smdistributed.dataparallel.torch.torch_smddp")
    except ImportError as error:
        raise WorldError(
            f"SageMaker's data-parallel library cannot be imported ({error}). "
            "Use an image that has it, or world.init(backend='nccl')."
        ) from None


@contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
