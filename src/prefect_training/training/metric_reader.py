"""Following a training's metrics from the worker."""

from prefect_training.jobs.backend import Backend
from prefect_training.jobs.logs import LogReader
from prefect_training.jobs.records import Attempt
from prefect_training.jobs.states import JobState
from prefect_training.training.description import Training
from prefect_training.training.metrics import Metrics, names_seen


class MetricReader:
    """The metrics of one attempt, and of those that it continues from their checkpoint."""

    def __init__(self, training: Training, backend: Backend, attempt: Attempt) -> None:
        self.attempt = attempt
        self._backend = backend
        self._sources = training.metric_sources
        self._metrics = Metrics(dict.fromkeys(self._sources) | training.metric_patterns)
        self._log = LogReader(backend, attempt)
        # Every value of each metric, in order.
        self.history = self._metrics.history
        for earlier in attempt.continued:
            self._read(LogReader(backend, earlier), attempt.retried[earlier.number - attempt.number])

    def read(self, state: JobState) -> None:
        """Take in what is new, the attempt being in this state."""
        self._read(self._log, state)

    @property
    def values(self) -> dict[str, float]:
        """The value that counts, of each metric that has any."""
        seen = filter(self.history.get, self.history)
        return {name: self._metrics.value(name, self._sources[name].take) for name in seen}

    def names_seen(self) -> str:
        return names_seen(LogReader(self._backend, self.attempt).new_lines(ended=True))

    def _read(self, log: LogReader, state: JobState) -> None:
        completed = state is JobState.COMPLETED
        for piece in log.new_pieces(ended=state.ended, cut_short=not completed):
            self._metrics.feed(piece.decode(errors="replace"))
        if completed:
            self._metrics.end()
