"""The tables of earlier runs, in a folder: `runs/NUMBER-TIME-SCOPE.csv` and `baselines/NAME.csv`."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from prefect_training.benchmarks.reading import load
from prefect_training.benchmarks.table import save, tidy
from prefect_training.benchmarks.verdict import Verdict, judge
from prefect_training.errors import InvalidInput

RUNS_FOR_NOISE = 10
_TIME = "%Y%m%dT%H%M%SZ"
_RUN = re.compile(r"(\d+)-(\d{8}T\d{6}Z)-(\w+)\.csv")


@dataclass(frozen=True)
class KeptRun:
    """An earlier run's table."""

    name: str
    table: pd.DataFrame


@dataclass(frozen=True)
class RunHistory:
    """Keeps runs and baselines, and finds those to compare with."""

    folder: Path

    def check_outside(self, results: Iterable[str]) -> None:
        for path in results:
            if self.folder.resolve().is_relative_to(Path(path).expanduser().resolve()):
                raise InvalidInput(
                    f"The history {self.folder} is inside {path}, so old runs would be read as new results. "
                    "Give another history folder."
                )

    def keep(self, table: pd.DataFrame, scope: str) -> Path:
        """A retry replaces its own table, so that it is never compared with itself."""
        runs = self._runs()
        number = int(runs[-1].name.partition("-")[0]) + 1 if runs else 1
        new = self.folder / "runs" / f"{number:05}-{datetime.now(UTC):{_TIME}}-{_tag(scope)}.csv"
        return self._save(table, next((path for path in runs if path.stem.endswith(_tag(scope))), new))

    def before(self, scope: str, warn: Callable[[str], None]) -> list[KeptRun]:
        """The last runs before this one, oldest first."""
        paths = self._runs()
        own = [place for place, path in enumerate(paths) if path.stem.endswith(_tag(scope))]
        runs = []
        for path in paths[: own[0] if own else None][-RUNS_FOR_NOISE:]:
            when = datetime.strptime(path.name.split("-")[1], _TIME)
            try:
                runs.append(KeptRun(f"the run of {when:%Y-%m-%d %H:%M} UTC", load(path, strict=True)))
            except InvalidInput as error:
                warn(f"An earlier run is left out of the comparison. {error}")
        return runs

    def save_baseline(self, table: pd.DataFrame, name: str) -> Path:
        return self._save(table, self.folder / "baselines" / f"{check_name(name)}.csv")

    def baselines(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted(self.folder.glob("baselines/*.csv"))}

    def _runs(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("runs/*.csv") if _RUN.fullmatch(path.name))

    def _save(self, table: pd.DataFrame, path: Path) -> Path:
        try:
            return save(tidy(table), path)
        except OSError as error:
            raise InvalidInput(
                f"Cannot write {path} ({error.strerror}). Choose another history folder."
            ) from None


History = RunHistory  # Its released name.


def judge_against_previous(table: pd.DataFrame, earlier: list[KeptRun], threshold: float) -> Verdict:
    """Compare with the latest earlier run that measured some of the same things, if there is one."""
    tables = [run.table for run in earlier]
    for run in reversed(earlier):
        verdict = judge(table, run.table, threshold=threshold, baseline_name=run.name, earlier=tables)
        if verdict.compared:
            return verdict
    return judge(table, threshold=threshold)


def find_baseline(baseline: str | Path, history: RunHistory | None) -> Path:
    """A saved baseline by its name, or else results by their path."""
    saved = history.baselines() if history else {}
    path = saved.get(str(baseline)) or Path(baseline).expanduser()
    if not path.exists():
        known = f"Saved baselines: {', '.join(saved)}." if saved else "Save a run as one with --save-as NAME."
        raise InvalidInput(f"The baseline {str(baseline)!r} is neither a saved name nor a path. {known}")
    return path


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,79}", name):
        raise InvalidInput(
            f"{name!r} cannot be a file's name. Use letters, digits, spaces, '.', '_' and '-'."
        )
    return name


def _tag(scope: str) -> str:
    return hashlib.sha256(scope.encode()).hexdigest()[:16]
