"""What lies behind a failed job's exit status: a hang, or a node's hardware, and then which node's."""

import re
from dataclasses import dataclass, field, replace

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.causes import last_error
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.jobs.tracked import Tracked
from prefect_training.jobs.units import format_duration
from prefect_training.world.endings import HUNG_STATUS

# Only what no script can bring about. "No CUDA GPUs are available" may be a job that asked for none, and
# "illegal memory access" or "unspecified launch failure" a kernel's own bug. An image can bring
# a library that does not match the driver.
_BROKEN_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|(cudaError|CUDA_ERROR_)(ECC|NVLINK)_?Uncorrectable"
    r"|GPU (has fallen off the bus|is lost|requires reset)|Unable to determine the device handle for GPU"
    r"|Xid \(PCI:[^)]*\): (48|63|64|74|79|92|94|95|119|120)\b"
    r"|CUDA(_| )error:? ?(802|system.not.(yet initialized|ready))"
    r"|Error 802: system not yet initialized",
    re.IGNORECASE,
)
_FIRST_TO_FAIL = re.compile(
    r"^(?:Rank \d+ on (\S+) (?:failed|was killed)|\(The above is from rank \d+ on (\S+)\.\))", re.M
)


@dataclass
class AvoidedNodes:
    """The nodes that a supervisor's new attempts keep off."""

    run: Run
    bad: set[str] = field(default_factory=set)
    # Only until it is known whether they or the script are at fault.
    suspect: set[str] = field(default_factory=set)

    def exclude(self, node: str, evidence: str) -> None:
        if node not in self.bad:
            self.bad.add(node)
            self.run.log.warning(
                f"The node {node} is broken: {evidence}. It is left out from now on. Tell the admins."
            )


def diagnose(backend: Backend, nodes: AvoidedNodes, job: Tracked, status: JobStatus) -> JobStatus:
    """The status of an ended attempt as it truly is. Notes the node that the next is to leave."""
    program = job.work.program
    if status.state is JobState.NODE_FAILED:
        job.leaves = node_at_fault(status, b"")
    if status.state is not JobState.FAILED or job.is_cancelled:
        return status
    if program.retry.silence and status.exit_code == HUNG_STATUS:
        reason = f"no output and no new checkpoint for {format_duration(program.retry.silence)}"
        return replace(status, state=JobState.HUNG, reason=reason)
    if backend.keeps_its_nodes and not status.node:
        return status
    tail = backend.log_tail(job.attempt)
    if not hardware_fault(error := last_error(tail, program.env)):
        return status
    if node := node_at_fault(status, tail):
        if not backend.can_avoid(job.work, {node, *nodes.bad}):
            return status
        job.leaves = node
        nodes.exclude(node, f"{job.title(backend.label)} ended there with {error!r}")
    return replace(status, state=JobState.NODE_FAILED, reason=error)


def hardware_fault(last_error: str) -> bool:
    """Only the error that ended the job counts: a script may warn of such things and then trip by itself."""
    return bool(_BROKEN_HARDWARE.search(last_error))


def node_at_fault(status: JobStatus, log_tail: bytes) -> str:
    """Empty if the job had several nodes and nothing says which."""
    if not re.search(r"[\[,]", status.node):
        return status.node
    named = _FIRST_TO_FAIL.findall(log_tail.decode(errors="replace"))
    return "".join(named[-1]) if named else ""
