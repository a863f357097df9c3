"""What a run's results mean: who is slow, and what got worse."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from prefect_training.benchmarks.baseline import MISSING, REGRESSED, changes
from prefect_training.benchmarks.peers import FEWEST_PEERS, Slow, can_judge, find_slow
from prefect_training.benchmarks.reading import listed
from prefect_training.benchmarks.table import NODE, groups, matrices, natural_order, tidy
from prefect_training.benchmarks.units import number_label, size_label
from prefect_training.errors import InvalidInput, TrainingError

FORMAT_VERSION = 1
THRESHOLD = 0.1


@dataclass(frozen=True, eq=False)
class Verdict:
    """`changes` has a row for each value of the baseline, and is None where there was no baseline."""

    slow: Sequence[Slow]
    changes: pd.DataFrame | None
    baseline: str
    threshold: float
    peers_judged: bool

    @property
    def exclude_nodes(self) -> list[str]:
        """The slow nodes, for `Resources(exclude_nodes=...)`. GPUs and ranks are not nodes."""
        return natural_order(s.name for s in self.slow if s.destination is None and s.kind == NODE)

    @property
    def slow_links(self) -> list[tuple[str, str]]:
        """The source and destination of slow links between otherwise healthy ends."""
        return list(dict.fromkeys((s.name, s.destination) for s in self.slow if s.destination is not None))

    @property
    def regressions(self) -> pd.DataFrame:
        """The rows of `changes` that got worse by more than both the threshold and the noise, worst first."""
        if self.changes is None:
            return pd.DataFrame()
        rows = self.changes[self.changes["status"] == REGRESSED]
        return rows.sort_values("change", key=abs, ascending=False)

    @property
    def compared(self) -> int:
        """How many values this run and the baseline both have."""
        return 0 if self.changes is None else int((self.changes["status"] != MISSING).sum())

    def conclusions(self) -> list[str]:
        """The verdict in short paragraphs."""
        nodes = self.exclude_nodes
        advice = [f"Leave out of training jobs: exclude_nodes={json.dumps(nodes)}"] if nodes else []
        if any(node.isdecimal() for node in nodes):
            advice.append("The files only number the nodes. For names that Slurm knows, give --node-names.")
        return [listed(self.about_peers()), *advice, *filter(None, [listed(self.about_baseline())])]

    def about_peers(self) -> list[str]:
        if not self.peers_judged:
            return [f"Slow nodes were not looked for: that takes links among at least {FEWEST_PEERS} peers."]
        first: dict[str, Slow] = {}
        for finding in self.slow:
            first.setdefault(finding.subject, finding)
        findings = sorted(first.values(), key=lambda finding: finding.destination is not None)
        return [str(finding) for finding in findings] or ["No node or link is slower than its peers."]

    def about_baseline(self) -> list[str]:
        if self.changes is None:
            return []
        compared, missing = self.compared, len(self.changes) - self.compared
        if not compared:
            return [f"Nothing could be compared: {self.baseline} has other benchmarks, sizes or nodes."]
        return [
            f"{len(self.regressions) or 'None'} of {compared} values regressed against {self.baseline}, "
            f"by more than {self.threshold * 100:g}% and more than the noise.",
            *([f"{missing} values of the baseline were not measured this time."] if missing else []),
            *_worst_of_each(self.regressions),
        ]

    def raise_on_regression(self) -> None:
        """Raise `BenchmarkRegression` if a value regressed. A check that compared nothing has not passed."""
        if self.changes is not None and not self.compared:
            raise InvalidInput(f"{self.about_baseline()[0]} Name a baseline of the same benchmarks.")
        if len(self.regressions):
            advice = "Look at the report. If the change is meant, make this run the baseline."
            raise BenchmarkRegression("\n".join([*self.about_baseline()[:20], advice]))

    def to_json(self) -> dict[str, Any]:
        regressions = self.regressions.astype(object)
        return {
            "format_version": FORMAT_VERSION,
            "exclude_nodes": self.exclude_nodes,
            "slow": [asdict(finding) for finding in self.slow],
            "baseline": None if self.changes is None else self.baseline,
            "threshold": self.threshold,
            "regressions": regressions.where(regressions.notna(), None).to_dict("records"),
        }


class BenchmarkRegression(TrainingError):
    """Results got worse than the baseline."""


def judge(
    table: pd.DataFrame,
    baseline: pd.DataFrame | None = None,
    *,
    threshold: float = THRESHOLD,
    baseline_name: str = "the baseline",
    earlier: Sequence[pd.DataFrame] = (),
) -> Verdict:
    """Name the nodes and links that are slow against their peers, and the values that regressed.

    Args:
        table: Results, as `read` gives them.
        baseline: Results to compare with.
        threshold: How much worse counts, as a share: 0.1 is 10% less bandwidth or 10% more latency.
        baseline_name: What messages call the baseline.
        earlier: Earlier runs, oldest first. Four or more show how much each value moves by itself.
    """
    check_threshold(threshold)
    table = tidy(table)
    among_peers = [matrix for matrix in matrices(table) if can_judge(matrix)]
    slow = [finding for matrix in among_peers for finding in find_slow(matrix, threshold)]
    changed = (
        None if baseline is None else changes(table, tidy(baseline), threshold, list(map(tidy, earlier)))
    )
    return Verdict(slow, changed, baseline_name, threshold, bool(among_peers))


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold < 1:
        raise InvalidInput(
            f"The threshold is a share from 0 to below 1, not {threshold:g}. For 10%, give 0.1."
        )


def place(row: "pd.Series[Any]") -> str:
    """Where a value was measured, like `from 0 to 1 at 1 GiB`."""
    ends = [
        f"{word} {row[end]}"
        for word, end in (("from", "source"), ("to", "destination"))
        if pd.notna(row[end])
    ]
    return " ".join(
        [*ends, *([f"at {size_label(int(row['size_bytes']))}"] if pd.notna(row["size_bytes"]) else [])]
    )


def _worst_of_each(regressions: pd.DataFrame) -> Iterator[str]:
    for rows in groups(regressions, "benchmark", "metric"):
        worst = rows.iloc[0]
        name = f"{worst['benchmark']}: {worst['metric']} {place(worst)}".strip()
        values = f"from {number_label(worst['baseline'])} to {number_label(worst['value'])} {worst['unit']}"
        others = f", the worst of {len(rows)}" if len(rows) > 1 else ""
        yield f"{name} went {values} ({worst['change']:+.0%}{others})."
