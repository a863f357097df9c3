"""Weighing what Slurm says about an attempt against what its job wrote down."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from prefect_training.jobs.states import JobState, JobStatus
from prefect_training.slurm.ledger import Claim, Event
from prefect_training.slurm.poller import Snapshot
from prefect_training.slurm.replies import PROLOG_ERROR, WAITING_FOR_A_PERSON, JobRow, base_id

_NEXT_SLOT_FOLLOWS = (JobState.TIMED_OUT, JobState.NODE_FAILED, JobState.PREEMPTED)
_MEANINGS = {
    "Priority": "other jobs are ahead",
    "Resources": "waiting for free nodes",
    "Dependency": "waiting for another job",
    "JobArrayTaskLimit": "waiting for its turn",
    "PartitionConfig": "it asks for more than its partition has",
    "PartitionNodeLimit": "it asks for a number of nodes that its partition does not allow",
    "PartitionTimeLimit": "it asks for more time than its partition allows",
    "DependencyNeverSatisfied": "a job that it waits for did not complete",
    "BeginTime": "it may not start yet",
    "REVOKED": "another cluster of the federation has started it",
}
# Limits on the job alone, which no other job's end lifts.
_FOR_EVER = re.compile(r"(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin|PartitionTimeLimit|(Account|QOS)NotAllowed")


def current_part(claim: Claim, events: Sequence[Event]) -> str:
    return events[-1].part if events else claim.parts[0]


def from_events(claim: Claim, events: Sequence[Event]) -> JobStatus:
    """All that can be said without Slurm. Only success is final: a job that died may have been requeued."""
    if not events:
        return JobStatus(claim.job_id, JobState.PENDING, claim.notice)
    by_part = {event.part: event.seconds for event in events}
    status = JobStatus(claim.job_id, JobState.RUNNING, node=events[-1].node, seconds=sum(by_part.values()))
    if any(event.kind == "completed" for event in events):
        return replace(status, state=JobState.COMPLETED, exit_code=0)
    return replace(
        status, reason=f"slot {len(by_part)} of {claim.slots}" if len(by_part) > 1 else claim.notice
    )


def judge(claim: Claim, events: Sequence[Event], snapshot: Snapshot) -> JobStatus:
    """`snapshot` is newer than the last event and was asked about `current_part`. LOST means only that
    nothing is known now."""
    known, part = from_events(claim, events), current_part(claim, events)
    rows = {id: row for id in claim.parts if (row := _row(snapshot, id, claim))}
    last = events[-1] if events else None
    if last and last.kind == "unmet":
        return JobStatus(claim.job_id, JobState.CANCELLED, _explained("DependencyNeverSatisfied"))
    if not rows and claim.user in snapshot.hidden_users and not (last and last.kind == "failed"):
        whose = f"it belongs to user {claim.user} and is not visible to you (PrivateData)"
        return replace(known, reason=f"{whose}; only what the job and that user's runs write down is seen")
    active = [row for row in rows.values() if not row.state.ended and not row.failed_to_launch]
    if not events and (reason := _why_it_cannot_start(claim, active)):
        return JobStatus(claim.job_id, JobState.FAILED, f"{reason}; check {claim.demands or 'its resources'}")
    if (row := rows.get(part)) and not row.state.ended and not row.failed_to_launch:
        return _active(known, row)
    if not events and active:
        return _active(known, active[0])

    state = row.state if row else _state_without_slurm(claim, events, snapshot)
    started = {event.part for event in events}
    unlaunched = {
        id: slot
        for id in _from(part, claim)
        if (slot := rows.get(id))
        and (slot.failed_to_launch or (slot.reason == PROLOG_ERROR and id not in started))
    }
    if part in unlaunched:
        state = JobState.NODE_FAILED
    elif last and last.kind == "preempted" and state is not JobState.CANCELLED:
        state = JobState.PREEMPTED
    elif last and last.kind == "paused" and state not in (JobState.CANCELLED, *_NEXT_SLOT_FOLLOWS):
        state = JobState.TIMED_OUT
    if active and state in (*_NEXT_SLOT_FOLLOWS, JobState.LOST):
        waiting = _active(known, min(active, key=lambda row: row.state is JobState.PENDING))
        return replace(
            waiting, reason=f"after slot {len(started)} of {claim.slots}; {waiting.reason}".rstrip("; ")
        )

    if unlaunched and state in (*_NEXT_SLOT_FOLLOWS, JobState.LOST):
        row = [*unlaunched.values()][-1]
        reason = f"the node could not start it ({row.reason})"
        return replace(known, state=JobState.NODE_FAILED, reason=reason, node=row.node)

    reason = ""
    if state is JobState.TIMED_OUT and claim.slots + claim.slots_owed > 1:
        if part != claim.parts[-1] and len(started) < claim.slots:
            state, reason = JobState.CANCELLED, "its remaining slots were taken out of the queue"
        elif claim.slots_owed:
            reason = f"its queued slots are used up, and it has {claim.slots_owed} more to come"
            known = replace(known, goes_on=True)
        else:
            reason = f"all {claim.slots} slots are used up (raise resources.slots for more)"
    elif row and row.word in ("DEADLINE", "BOOT_FAIL"):
        reason = f"Slurm says {row.word}"
    elif row and state is JobState.FAILED and not events:
        reason = "its script never started; check that the nodes see work_dir and any --output folder"
    elif row and state is JobState.CANCELLED and not events:
        reason = _explained(row.reason) if row.reason.startswith("Dependency") else "it had not started"
    elif state is JobState.LOST:
        reason = "neither squeue nor sacct knows it"
    code = next((event.exit_code for event in events[:-3:-1] if event.exit_code), row and row.exit_code)
    return replace(
        known,
        state=state,
        reason=reason,
        exit_code=0 if state is JobState.COMPLETED else code or None,
        node=(row and row.node) or known.node,
        seconds=max(known.seconds or 0, row.seconds or 0) if row and events else known.seconds,
    )


def with_sruns_account(failure: JobStatus, log_tail: str) -> JobStatus:
    """For Slurm a job whose step ran out of memory has merely failed, and srun exits with the status of the
    ranks that it killed rather than of the one at fault."""
    if re.search(r"^srun: error: .*: Out Of Memory$", log_tail, re.MULTILINE):
        return replace(failure, state=JobState.OUT_OF_MEMORY)
    first = re.search(
        r"^srun: error: (\S+): tasks? (\S+): Exited with exit code (\d+)$", log_tail, re.MULTILINE
    )
    if first and failure.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
        return replace(
            failure, node=first[1], exit_code=int(first[3]), reason=f"rank {first[2]} failed first"
        )
    return failure


def _row(snapshot: Snapshot, job_id: str, claim: Claim) -> JobRow | None:
    """The queue outranks accounting, which lags: it is believed only about the end of a forgotten job."""
    if (row := snapshot.queue.get(job_id)) and claim.owns(row):
        return row
    row = snapshot.history.get(job_id)
    return row if row and claim.owns(row) and row.state.ended else None


def _from(part: str, claim: Claim) -> list[str]:
    return list(dropwhile(part.__ne__, claim.parts))


def _why_it_cannot_start(claim: Claim, active: Sequence[JobRow]) -> str:
    """What the look before the release did not foresee. Of several partitions, a reason may be about one."""
    for row in active:
        if row.held and row.reason == "BadConstraints":
            return "no node has what it asks for (BadConstraints)"
        if claim.has_least_time and re.search("Time|Wall", row.reason):
            continue
        if _FOR_EVER.match(row.reason) and claim.partition and "," not in claim.partition:
            return f"Slurm will never start it ({row.reason})"
    return ""


def _state_without_slurm(claim: Claim, events: Sequence[Event], snapshot: Snapshot) -> JobState:
    if not events:
        # An element that is cancelled while it waits drops out of its array without a trace.
        others = snapshot.living_arrays.get(base_id(claim.job_id), [])
        return JobState.CANCELLED if any(map(claim.owns, others)) else JobState.LOST
    last = events[-1]
    if last.kind == "stopped":
        warned = any(event.kind == "warned" and event.part == last.part for event in events)
        return JobState.TIMED_OUT if warned else JobState.CANCELLED
    return JobState.FAILED if last.kind == "failed" else JobState.LOST


def _active(known: JobStatus, row: JobRow) -> JobStatus:
    if row.state is JobState.RUNNING:
        ordinary = row.word in ("RUNNING", "COMPLETING")
        reason = known.reason if ordinary else row.word
        return replace(known, state=JobState.RUNNING, reason=reason, node=known.node or row.node)
    if row.word == "REVOKED":
        return replace(known, reason=_explained(row.word))
    reason = _explained(row.reason)
    if row.held or row.word in WAITING_FOR_A_PERSON:
        reason = f"{row.reason or row.word} (it waits for `scontrol release {known.job_id}`)"
    return JobStatus(known.job_id, JobState.PENDING, reason)


def _explained(reason: str) -> str:
    return f"{reason} ({_MEANINGS[reason]})" if reason in _MEANINGS else reason
