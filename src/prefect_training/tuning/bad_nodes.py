"""Telling a node's failures from the script's, by how trials fare elsewhere."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from prefect_training.jobs.causes import last_error, likeness
from prefect_training.jobs.nodes import node_at_fault
from prefect_training.jobs.states import JobState
from prefect_training.jobs.supervisor import Supervisor
from prefect_training.tuning.ledger import Ledger
from prefect_training.tuning.trials import LiveTrial
from prefect_training.world.hostlist import expand_hosts

# So many failures in a row make a node a suspect: one more if it has been seen to work.
_FAILURES_TO_SUSPECT = 2
# So many of its trials that pass elsewhere exclude it. One could be the script's own luck.
_PASSES_TO_EXCLUDE = 2
# For an error that other nodes have had too: a script may fail by chance, or only until it has a checkpoint.
_PASSES_FOR_A_COMMON_ERROR = 6


class _Failure(NamedTuple):
    """Where a trial failed, and how far it had come."""

    node: str
    steps: float


class BadNodes:
    """Holds a failed trial back until its node is seen to work or to be bad.

    New trials keep off a suspect node. Once any trial has worked elsewhere, one of those held is run again
    elsewhere. If it fails there too, the fault is the script's; if it passes, the others follow.
    """

    def __init__(self, supervisor: Supervisor, ledger: Ledger) -> None:
        self._supervisor, self._ledger, self._nodes = supervisor, ledger, supervisor.nodes
        self._held: dict[LiveTrial, _Failure] = {}
        self._moved: dict[LiveTrial, _Failure] = {}
        # Held no longer: their failures are their own.
        self.released: list[LiveTrial] = []
        self._passed_elsewhere: dict[str, set[str]] = defaultdict(set)
        self._working: set[str] = set()
        self._scripts_own: set[str] = set()
        self._errors_on: dict[str, set[str]] = defaultdict(set)
        self._saved: set[str] = set()
        self._has_worked = False

    def resume(self, has_worked: bool) -> None:
        self._has_worked = has_worked
        for mark in self._ledger.marks("elsewhere"):
            number, _, node = mark.partition("-")
            self._passed_elsewhere[node].add(number)
        self._saved = set(self._ledger.marks("excluded"))
        for node in self._saved:
            self._nodes.exclude(node, "this search found so earlier")

    def save(self) -> None:
        for node in self._nodes.bad - self._saved:
            self._ledger.mark("excluded", node)
            self._saved.add(node)

    @property
    def held(self) -> list[LiveTrial]:
        return [*self._held, *self.released]

    @property
    def telling(self) -> list[LiveTrial]:
        """The held failures that speak against the script, since no single node has had them all."""
        doubted = {trial: node for trial, (node, _) in self._held.items() if node not in self._nodes.bad}
        return list(doubted) if len(set(doubted.values())) > 1 else []

    def meet(self, trial: LiveTrial) -> None:
        """An earlier run may have moved it."""
        if node := trial.job.attempt.moved_from:
            self._moved[trial] = _Failure(node, float("inf"))
            self._nodes.suspect.add(node)

    def holds(self, trial: LiveTrial) -> bool:
        """Take note of a trial that has ended or is pruned. True if its failure is not final yet."""
        job, before = trial.job, self._moved.get(trial)
        state, nodes = job.result.state if job.result else None, job.status.node if job.status else ""
        if state in (JobState.COMPLETED, None):
            if before and (state or len(trial.history) > before.steps):
                self._note_pass_elsewhere(trial, before.node)
            self._note_working(expand_hosts(nodes) if nodes else [])
        elif state is JobState.FAILED and job.status and nodes:
            tail = self._supervisor.backend.log_tail(job.attempt)
            node, kind = node_at_fault(job.status, tail), likeness(last_error(tail, job.work.program.env))
            self._errors_on[node].add(kind)
            # A node that has never been seen to work may be a second broken one.
            if before and before.node not in self._nodes.bad and node in {*self._working, ""}:
                self._scripts_own.add(kind)
                self._acquit(before.node)
            elif node and kind not in self._scripts_own and self._supervisor.can_move(job, node):
                self._hold(trial, node)
        self._moved.pop(trial, None)
        self._nodes.suspect &= {node for node, _ in (*self._held.values(), *self._moved.values())}
        return trial in self._held

    def run_again(self, room: int, *, is_idle: bool) -> Iterator[LiveTrial]:
        """Start at most `room` of the held trials on other nodes. A search that `is_idle` has no other trial
        left from which to learn whether a node works at all."""
        for trial, failure in list(self._held.items()):
            node = failure.node
            is_proven = node in self._nodes.bad or self._passed_elsewhere[node]
            is_being_tested = any(node == left for left, _ in self._moved.values())
            is_suspect = node in self._nodes.suspect or (is_idle and node not in self._working)
            is_due_a_test = is_suspect and self._has_worked and not is_being_tested
            if room > 0 and (is_proven or is_due_a_test):
                self._supervisor.move(trial.job, node)
                self._moved[trial] = self._held.pop(trial)
                room -= 1
                yield trial

    def release_all(self) -> None:
        """No more will be learned."""
        for node in {node for node, _ in self._held.values()}:
            self._acquit(node)

    def _hold(self, trial: LiveTrial, node: str) -> None:
        self._held[trial] = _Failure(node, len(trial.history))
        failures = sum(at == node for at, _ in self._held.values())
        is_new = node not in self._nodes.suspect | self._nodes.bad
        if is_new and failures >= _FAILURES_TO_SUSPECT + (node in self._working):
            self._nodes.suspect.add(node)
            self._supervisor.run.log.info(
                f"{failures} trials in a row failed on {node}. The next ones go elsewhere, "
                "to tell whether the node or the script is at fault."
            )

    def _note_pass_elsewhere(self, trial: LiveTrial, node: str) -> None:
        self._ledger.mark("elsewhere", f"{trial.number}-{node}")
        self._passed_elsewhere[node].add(str(trial.number))
        passed = sorted(self._passed_elsewhere[node], key=int)
        if len(passed) >= (
            _PASSES_FOR_A_COMMON_ERROR if self._has_only_common_errors(node) else _PASSES_TO_EXCLUDE
        ):
            numbers = f"{', '.join(passed[:-1])} and {passed[-1]}"
            self._nodes.exclude(node, f"trials {numbers} failed there and passed elsewhere")

    def _has_only_common_errors(self, node: str) -> bool:
        """Two nodes that have never worked may well be broken in the same way."""
        own, others = self._errors_on[node], self._errors_on.keys() - self._nodes.bad - {node}
        others = others if node in self._working else others & self._working
        return bool(own) and own <= {kind for other in others for kind in self._errors_on[other]}

    def _note_working(self, nodes: list[str]) -> None:
        self._working.update(nodes)
        # A long trial may outlast whatever broke its node, so a suspect is cleared only by a test.
        for node in set(nodes) - self._nodes.suspect - self._nodes.bad:
            self._has_worked = True
            self._acquit(node)

    def _acquit(self, node: str) -> None:
        self._nodes.suspect.discard(node)
        self._passed_elsewhere.pop(node, None)
        for trial in [trial for trial, failure in self._held.items() if failure.node == node]:
            del self._held[trial]
            self.released.append(trial)
