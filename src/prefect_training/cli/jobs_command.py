"""`prefect-training jobs`: works from the records on the compute, so it also finds jobs whose run is gone."""

import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from cyclopts import App, Parameter

from prefect_training.cli.command_line import explained_server_errors, run_command, table
from prefect_training.cli.temporary_server import read_compute, temporary_server
from prefect_training.errors import InvalidInput
from prefect_training.jobs import stopping
from prefect_training.jobs.backend import Backend
from prefect_training.jobs.records import Attempt, all_latest_attempts
from prefect_training.jobs.run import Run
from prefect_training.jobs.states import JobStatus
from prefect_training.tasks.cancelling import cancel_run

_ENDED_JOBS_SHOWN = 20
_RUN_ID = re.compile(r"[0-9a-f-]{36}")

Flag = Annotated[bool, Parameter(negative=())]
app = App(name="prefect-training jobs", help="List jobs, read their logs or cancel them.", version_flags=[])


@app.command(name="list")
def list_jobs(
    *,
    compute: str | None = None,
    key: str | None = None,
    everything: Annotated[Flag, Parameter(name="--all")] = False,
    as_json: Annotated[Flag, Parameter(name="--json")] = False,
) -> None:
    """Show the jobs that are under way, and the last that ended.

    Args:
        compute: A saved block, as slug/name. This machine if unset.
        key: Only the jobs with this key or flow run id.
        everything: Also older jobs.
        as_json: Print every job, as JSON.
    """
    backend = read_compute(compute).routed()
    statuses = _statuses(backend, _in_scope(backend, key))
    ended = [attempt for attempt, status in statuses.items() if _has_ended(status)]
    hidden = set() if everything or as_json else set(ended[:-_ENDED_JOBS_SHOWN])
    rows = [_row(attempt, status) for attempt, status in statuses.items() if attempt not in hidden]
    if as_json:
        print(json.dumps(rows, indent=1))
    elif rows:
        print(_table(rows) + (f"\n--all shows {len(hidden)} older jobs." if hidden else ""))
    else:
        print(f"There are no jobs in {backend.files.root}.")


@app.command
def logs(job: str, /, *, compute: str | None = None, key: str | None = None, follow: Flag = False) -> None:
    """Print a job's log.

    Args:
        job: Its name or id. Of several with one name, the newest is meant, and all are listed.
        compute: A saved block, as slug/name. This machine if unset.
        key: Look only among the jobs with this key or flow run id.
        follow: Go on until the job ends.
    """
    backend = read_compute(compute).routed()
    found = _find(backend, _in_scope(backend, key), job)
    attempt = found[-1]
    if len(found) > 1:
        print(
            f"{len(found)} jobs match {job!r}. This is the log of the newest, {attempt.job_name}. "
            f"For another, give its full name.\n{_table(_rows(_statuses(backend, found)))}",
            file=sys.stderr,
        )
    label, _, number = job.rpartition("-")
    if attempt.folder.endswith(f"/{label}") and number.isdecimal() and 0 < int(number) < attempt.number:
        attempt = Attempt.read(backend.files, [f"{attempt.folder}/{int(number)}.attempt.json"])[0] or attempt
    cursor, printed = None, False
    with suppress(BrokenPipeError):
        while True:
            last_round = not follow or _has_ended(backend.poll([attempt])[0])
            piece, cursor = backend.read_log(attempt, cursor)
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
            printed |= bool(piece)
            if not piece and last_round:
                break
            time.sleep(0 if piece else max(backend.poll_interval, 0.2))
    if not printed:
        print(f"Nothing is in {backend.log_location(attempt)}.", file=sys.stderr)


@app.command
def cancel(*jobs: str, compute: str | None = None, key: str | None = None, run: str | None = None) -> None:
    """Stop jobs. A later run with the same key starts them again.

    Args:
        jobs: Their names or ids.
        compute: A saved block, as slug/name. This machine if unset.
        key: Without jobs named: every job with this key or flow run id.
        run: A flow run's id: every job of that run, whatever its key and its compute.
    """
    if run is not None:
        if jobs or key:
            raise InvalidInput("--run stops every job of the run. Give it without job names and --key.")
        computes = [read_compute(compute)] if compute else []
        with temporary_server(), explained_server_errors("give --key and --compute in place of --run"):
            names = cancel_run(run, *computes)
        print("\n".join(f"Cancelled {name}." for name in names) or "No job of this run is under way.")
        return
    if not (jobs or key):
        raise InvalidInput(
            "Name the jobs to cancel, or give --key or --run. See `prefect-training jobs list`."
        )
    backend = read_compute(compute).routed()
    known = _in_scope(backend, key)
    alive: dict[Attempt, JobStatus | None] = {}
    for job in jobs or [""]:
        statuses = _statuses(backend, _find(backend, known, job) if jobs else known)
        found = {attempt: status for attempt, status in statuses.items() if not _has_ended(status)}
        if len({attempt.scope for attempt in found}) > 1:
            raise InvalidInput(
                f"Several runs have a job {job!r}. Give its full name or id, or --key.\n"
                + _table(_rows(found))
            )
        if not found:
            print(f"{job or f'Every job with the key {key!r}'} has already ended.")
        alive |= found
    stopping.cancel(backend, Run(key or ""), list(alive))
    for attempt in alive:
        print(f"Cancelled {attempt.job_name}.")
    if not jobs:
        backend.release()


def _has_ended(status: JobStatus | None) -> bool:
    return bool(status and status.state.ended)


def _in_scope(backend: Backend, key: str | None) -> list[Attempt]:
    of_run = stopping.recorded_jobs(backend.files, key) if key and _RUN_ID.fullmatch(key) else {}
    attempts = [
        at for at in all_latest_attempts(backend.files) if key in (None, at.scope) or at.folder in of_run
    ]
    if key is not None and not attempts:
        raise InvalidInput(f"No job in {backend.files.root} has the key {key!r}. Check it, and --compute.")
    return attempts


def _statuses(backend: Backend, attempts: Sequence[Attempt]) -> dict[Attempt, JobStatus | None]:
    return dict(zip(attempts, backend.poll_afresh(attempts, time.sleep), strict=True))


def _find(backend: Backend, attempts: Sequence[Attempt], job: str) -> list[Attempt]:
    """By the name in the scheduler, with any attempt number or none; else by id; else by the user's name."""
    job = job.strip()
    found = [a for a in attempts if a.folder.rpartition("/")[2] in (job, job.rpartition("-")[0])]
    if not found:
        statuses = zip(attempts, backend.poll(attempts) if attempts else [], strict=True)
        # An array's id stands for all its elements.
        found = [
            a for a, status in statuses if status and job in (status.job_id, status.job_id.split("_")[0])
        ]
    if found := found or [attempt for attempt in attempts if attempt.name == job]:
        return found
    raise InvalidInput(
        f"There is no job {job!r} in {backend.files.root}. "
        "See `prefect-training jobs list`, and give --compute if it runs elsewhere."
    )


def _rows(statuses: dict[Attempt, JobStatus | None]) -> list[dict[str, str]]:
    return [_row(attempt, status) for attempt, status in statuses.items()]


def _row(attempt: Attempt, status: JobStatus | None) -> dict[str, str]:
    exit_code = f"exit status {status.exit_code}" if status and status.exit_code else ""
    return {
        "name": attempt.job_name,
        "id": status.job_id if status else "",
        "state": status.state if status else "not submitted",
        "created": attempt.created.astimezone().isoformat(timespec="minutes"),
        "key": attempt.scope,
        "detail": (status.reason or exit_code or status.node) if status else "",
    }


def _table(rows: Sequence[dict[str, str]]) -> str:
    # An id that only repeats the name would double the table's width.
    shows_id = any(row["id"] not in ("", row["name"]) for row in rows)
    return table(rows, [column for column in rows[0] if shows_id or column != "id"])


def main(argv: list[str] | None = None) -> None:
    run_command("jobs", app, argv)
