"""Work that is written alike is one job, wherever each checkout's relative paths lead."""

from typing import TypeVar

from prefect_training.files.location import Resolved
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.identity import canonical, digest, identify
from prefect_training.jobs.records import Record
from prefect_training.jobs.run import Run
from prefect_training.jobs.work import Work

AnyWork = TypeVar("AnyWork", bound=Work)


class _First(Record):
    """The identity of the first work that was written so."""

    identity: str
    execution: str


def as_first_begun(work: AnyWork, run: Run, backend: Backend, *, claim: bool = True) -> AnyWork:
    """This work, under the identity that it has from whichever checkout came first.

    The identity is looked up and not hashed anew, so that jobs which hashed their resolved paths are found.
    """
    written = described = canonical(work.as_written())
    for location in work.program.input_locations().values():
        if isinstance(location, Resolved):
            written = written.replace(canonical(location), canonical(location.written))
    if written == described:
        return work
    files, own = backend.files, identify(work, run.scope, backend.place)
    at = f"{files.root}/identities/{digest([run.scope, backend.place, written.decode()])}.json"
    ours = _First(identity=own, execution=run.execution)
    (first,) = _First.publish(files, {at: ours}) if claim else _First.read(files, [at])
    # One execution that goes through several folders means each folder's data.
    if first is None or first.identity == own or first.execution == run.execution:
        return work
    # Two checkouts that already have a job each keep them.
    begun = (name for kind in ("jobs", "studies") for name in files.names(f"{files.root}/{kind}"))
    return work if any(name.endswith(own[:12]) for name in begun) else work.known_as(first.identity)
