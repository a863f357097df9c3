"""Slurm's commands, run here or on a login node, with their failures sorted into passing and lasting."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from prefect_training.errors import InvalidInput, TrainingError, TransientError
from prefect_training.slurm import agent, replies
from prefect_training.slurm.replies import Gpus, JobRow
from prefect_training.slurm.ssh import Connection

# sbatch itself retries some errors for two minutes.
_SBATCH_SECONDS = 180
_SECONDS = 60
_IDS_IN_A_CALL = 500

_SUBMIT_LIMIT = re.compile(r"MaxSubmit|GrpSubmit|MaxJobCount|job queue (is )?full", re.IGNORECASE)
_PASSING = re.compile(
    r"timed out|Zero Bytes|(send|receive|connect|shutdown) failure|Unable to contact|standby|Rate limit"
    r"|temporarily|try again|Communication connection|Connection (refused|reset)|Unexpected message"
    r"|authentication error|persistent connection|Unable to create job record",
    re.IGNORECASE,
)
_DENIED = re.compile(r"denied|Invalid user", re.IGNORECASE)


class SubmitLimit(TransientError):
    """The site allows no more queued jobs for now."""


class SbatchRefused(Exception):
    """sbatch will never take this request. Holds its own words."""


Refused = SbatchRefused  # Its released name.


def _words(stdout: str, stderr: str) -> str:
    lines = [re.sub(r"^\w+: (error: )?", "", line).strip(" .") for line in (stderr or stdout).splitlines()]
    return "; ".join(dict.fromkeys(filter(None, lines[-4:]))) or "it gave no reason"


def _on(cluster: str) -> list[str]:
    return ["-M", cluster] if cluster else []


class Client:
    """`cluster` is empty, unless sbatch said that it sent a job to another."""

    def __init__(self, connection: Connection | None) -> None:
        self._connection = connection
        self._largest_arrays: dict[str, int] = {}
        # Who submitted the jobs that are being followed, since colleagues may share a work folder and a key.
        self.submitters: set[str] = set()

    @cached_property
    def user(self) -> str:
        return self._run(["id", "-u"])[1].strip()

    def submit(self, arguments: Sequence[str], script: str) -> tuple[str, str]:
        """The new job's id and cluster. After a `TransientError` the job may or may not exist."""
        status, stdout, stderr = self._run(["sbatch", *arguments], script)
        if status == 0 and (job := replies.submitted_job(stdout, stderr)):
            return job
        words = _words(stdout, stderr)
        if status == 0:
            raise TransientError("sbatch did not clearly name the new job, so it will be looked up by name.")
        if _SUBMIT_LIMIT.search(stderr):
            raise SubmitLimit(
                f"Slurm takes no more jobs for now ({words}). Each slot of a training counts as a job."
            )
        if status < 0 or _PASSING.search(words):
            raise TransientError(f"sbatch did not get through: {words}.")
        raise SbatchRefused(words)

    def queue(self, cluster: str) -> dict[str, JobRow]:
        """All our jobs that the controller remembers."""
        others = self.submitters - {"", self.user}
        whose = f"--user={','.join(sorted({self.user, *others}))}" if others else "--me"
        options = [whose, "--all", "--states=all", "--noheader", f"--format={replies.SQUEUE_FORMAT}"]
        status, stdout, stderr = self._run(["squeue", *_on(cluster), *options])
        if status:
            raise TransientError(f"Slurm's controller does not answer: {_words(stdout, stderr)}.")
        return replies.parse_squeue(stdout)

    def history(self, cluster: str, ids: Iterable[str]) -> dict[str, JobRow] | None:
        """What accounting knows: nothing where there is none, and None while it does not answer."""
        jobs = sorted(set(map(replies.base_id, ids)))
        rows: dict[str, JobRow] = {}
        options = ["--allocations", "--noheader", "--parsable2", f"--format={replies.SACCT_FORMAT}"]
        for first in range(0, len(jobs), _IDS_IN_A_CALL):
            wanted = ",".join(jobs[first : first + _IDS_IN_A_CALL])
            status, stdout, stderr = self._run(["sacct", *_on(cluster), *options, f"--jobs={wanted}"])
            if status and (status < 0 or _PASSING.search(stderr)):
                return None
            rows |= replies.parse_sacct(stdout)
        return rows

    def release(self, cluster: str, ids: Iterable[str]) -> None:
        for job in replies.compact_ids(ids):
            command = ["scontrol", *_on(cluster), "release"]
            self._change(command, cluster, [job], undone=lambda row: row.reason == "JobHeldUser")

    def cancel(self, cluster: str, ids: Iterable[str]) -> None:
        jobs = replies.compact_ids(ids)
        for first in range(0, len(jobs), _IDS_IN_A_CALL):
            command, some = ["scancel", *_on(cluster)], jobs[first : first + _IDS_IN_A_CALL]
            self._change(command, cluster, some, undone=lambda row: row.word in ("PENDING", "RUNNING"))

    def largest_array(self, cluster: str) -> int:
        """How many elements, counted from 1, an array may have."""
        if cluster not in self._largest_arrays:
            status, stdout, stderr = self._run(["scontrol", *_on(cluster), "show", "config"])
            if status and (status < 0 or _PASSING.search(stderr)):
                raise TransientError(f"Slurm's controller does not answer: {_words(stdout, stderr)}.")
            size = re.search(r"^MaxArraySize\s*=\s*(\d+)", stdout, re.MULTILINE)
            limits = [
                int(size[1]) - 1 if size else 1000,
                *map(int, re.findall(r"max_array_tasks=(\d+)", stdout)),
            ]
            self._largest_arrays[cluster] = max(1, min(limits))
        return self._largest_arrays[cluster]

    def gpus(self, cluster: str) -> list[Gpus]:
        status, stdout, stderr = self._run(
            ["sinfo", *_on(cluster), "--all", "--noheader", f"--format={replies.SINFO_FORMAT}"]
        )
        if status and (status < 0 or _PASSING.search(stderr)):
            raise TransientError(f"Slurm's controller does not answer: {_words(stdout, stderr)}.")
        if status:
            raise InvalidInput(
                f"resources.gpus: sinfo does not say how many shards a GPU has ({_words(stdout, stderr)}). "
                "Ask for a whole GPU, or give the number in resources.options, as gres: shard:2."
            )
        found = replies.parse_sinfo(stdout)
        # A site's variable outranks the controller's default.
        if default := self._run(["printenv", "SBATCH_PARTITION"])[1].strip():
            return [replace(gpus, is_default=gpus.partition in default.split(",")) for gpus in found]
        return found

    def _change(
        self, verb: list[str], cluster: str, jobs: list[str], undone: Callable[[JobRow], bool]
    ) -> None:
        status, stdout, stderr = self._run(command := [*verb, *jobs])
        if not status:
            return
        if status > 0 and not _PASSING.search(stderr):
            if _DENIED.search(stdout + stderr):
                raise TrainingError(
                    f"`{' '.join(command)}` failed: {_words(stdout, stderr)}. Try it by hand."
                )
            # The error may only say that the job has ended, or that it was released but cannot start.
            queue = self.queue(cluster)
            if not any(undone(queue[id]) for job in jobs for id in replies.expand_ids(job) if id in queue):
                return
        raise TransientError(f"{verb[0]} did not get through: {_words(stdout, stderr)}.")

    def _run(self, command: list[str], stdin: str = "") -> tuple[int, str, str]:
        submits = command[0] == "sbatch"
        arguments = (command, stdin, _SBATCH_SECONDS if submits else _SECONDS)
        if self._connection:
            status, stdout, stderr = self._connection.call("run", *arguments, repeatable=not submits)
        else:
            status, stdout, stderr = agent.run(*arguments)
        if status == agent.NOT_FOUND and command[0] != "sacct":
            raise InvalidInput(
                f"host: there is no {command[0]} on the PATH of a login shell on {self._connection.host}."
                if self._connection
                else f"This machine has no {command[0]} on its PATH. Set the block's host to a login node."
            )
        return status, stdout, stderr
