import numpy as np
import pandas as pd
import pytest

from prefect_training import benchmarks
from prefect_training.benchmarks.history import RunHistory, judge_against_previous
from prefect_training.errors import InvalidInput
from tests.benchmarks.samples import links, noisy_rates


def sweep(values, unit="GB/s", **columns):
    sizes = [2**power for power in range(len(values))]
    names = {"benchmark": "all-reduce", "metric": "result", "unit": unit}
    return pd.DataFrame({**names, "size_bytes": sizes, "value": values, **columns})


@pytest.mark.parametrize(("nodes", "noise"), [(3, 0.02), (4, 0.04), (16, 0.08), (128, 0.08)])
def test_a_node_30_percent_slow_is_named_and_noise_names_nobody(nodes, noise):
    for seed in range(1 if nodes > 16 else 6):
        baseline = links(noisy_rates(nodes, seed + 100, noise))
        quiet = benchmarks.judge(links(noisy_rates(nodes, seed, noise)), baseline)
        assert not quiet.slow
        assert quiet.regressions.empty
        slow = benchmarks.judge(links(noisy_rates(nodes, seed, noise, slow_node=1)), baseline)
        assert (slow.exclude_nodes, slow.slow_links) == (["elm1"], [])
        worse = slow.regressions
        assert len(worse) > nodes
        assert ((worse["source"] == "elm1") | (worse["destination"] == "elm1")).all()


@pytest.mark.parametrize("nodes", [3, 16])
@pytest.mark.parametrize("share", [0.6, 0])
def test_a_slow_or_dead_link_does_not_condemn_its_nodes(nodes, share):
    rates = noisy_rates(nodes, noise=0.01)
    rates[0, 2] *= share
    rates[2, 0] *= share
    verdict = benchmarks.judge(links(rates))
    assert (verdict.exclude_nodes, verdict.slow_links) == ([], [("elm0", "elm2"), ("elm2", "elm0")])


def test_a_node_may_be_slow_one_way():
    rates = noisy_rates(8)
    rates[:, 5] *= 0.7
    assert [(slow.name, slow.when) for slow in benchmarks.judge(links(rates)).slow] == [
        ("elm5", "to receive")
    ]


def test_racks_are_not_faults_and_do_not_hide_one():
    rack = np.arange(16) < 11
    distance = np.where(rack[:, None] == rack, 1, 0.5)
    assert not benchmarks.judge(links(noisy_rates(16, noise=0.02) * distance)).slow
    rates = noisy_rates(16, noise=0.02, slow_node=3) * distance
    assert benchmarks.judge(links(rates)).exclude_nodes == ["elm3"]


def test_one_lucky_link_does_not_make_everyone_else_slow():
    latencies = np.array([[np.nan, 1900, 1950], [1930, np.nan, 1910], [1960, 1920, np.nan]])
    latencies[0, 2] = 40
    assert not benchmarks.judge(links(latencies, "us")).exclude_nodes


def test_gpus_are_named_but_not_excluded_and_two_nodes_are_not_judged():
    gpus = benchmarks.judge(links(noisy_rates(8, slow_node=2), source_kind="GPU", destination_kind="GPU"))
    assert ([slow.subject for slow in gpus.slow], gpus.exclude_nodes) == (["GPU elm2"], [])
    assert "not looked for" in benchmarks.judge(links(noisy_rates(2))).conclusions()[0]


def test_for_latency_lower_is_better():
    quick, slow = links(noisy_rates(8, slow_node=2), "us"), links(1 / noisy_rates(8, slow_node=2), "us")
    assert benchmarks.judge(slow).exclude_nodes == ["elm2"]
    assert not benchmarks.judge(quick).slow
    changes = benchmarks.judge(sweep([7, 13, 10.5], "us"), sweep([10, 10, 10, 10], "us")).changes
    assert changes["status"].tolist() == ["improved", "regressed", "steady", "missing"]


def test_a_regression_must_pass_the_threshold_and_the_noise():
    def regressed(now, before, **options):
        return len(benchmarks.judge(now, before, **options).regressions)

    assert regressed(sweep([8], noise=0.1), sweep([10])) == 1
    assert regressed(sweep([8], noise=1), sweep([10])) == 0
    assert regressed(sweep([8]), sweep([10]), threshold=0.25) == 0
    assert regressed(sweep([8]), sweep([10]), earlier=[sweep([v]) for v in (10, 8, 11, 9)]) == 0
    assert regressed(sweep([8]), sweep([10]), earlier=[sweep([v]) for v in (10, 10.1, 9.9, 10)]) == 1
    assert regressed(sweep([10] * 8 + [8, 7, 6, 5]), sweep([10] * 12)) == 4
    assert regressed(links(noisy_rates(16, 1, 0.05) * 0.8), links(noisy_rates(16, 2, 0.05))) > 200


def test_units_are_converted_before_they_are_compared():
    changes = benchmarks.judge(sweep([100], "GB/s"), sweep([100], "GiB/s")).changes
    assert changes["baseline"].item() == pytest.approx(107.3741824)


def test_a_check_that_compared_nothing_does_not_pass():
    with pytest.raises(InvalidInput, match="Nothing could be compared"):
        benchmarks.judge(sweep([1]), links(noisy_rates(3))).raise_on_regression()
    with pytest.raises(InvalidInput, match=r"give 0\.1"):
        benchmarks.judge(sweep([1]), threshold=10)


def test_history_gives_the_runs_before_this_one_even_to_a_retry(tmp_path):
    history, warnings = RunHistory(tmp_path), []
    history.keep(sweep([1]), "sunday").write_text("damaged")
    history.keep(sweep([10]), "monday")
    history.keep(links(noisy_rates(3)), "tuesday")
    for scope in ("wednesday", "thursday", "wednesday"):
        history.keep(sweep([5]), scope)
    assert len(list(tmp_path.glob("runs/*"))) == 5
    verdict = judge_against_previous(sweep([5]), history.before("wednesday", warnings.append), 0.1)
    assert verdict.regressions["baseline"].tolist() == [10]
    assert "00001-" in warnings[0]
